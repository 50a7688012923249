//! A kernel's output.

use std::cell::Cell;
use std::ops::Deref;

use crate::Tensor;

/// A tensor that kernels add to.
///
/// A new one is *blank*. On a GPU it is uninitialized, and the first kernel overwrites it: clearing it and then adding
/// would triple the memory traffic. So a kernel must write to a new accumulator before anything reads it.
pub(crate) struct Accumulator {
    tensor: Tensor,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    blank: Cell<bool>,
}

impl Accumulator {
    pub(crate) fn onto(tensor: Tensor) -> Self {
        Self { tensor, blank: Cell::new(false) }
    }

    pub(super) fn blank(tensor: Tensor) -> Self {
        Self { tensor, blank: Cell::new(true) }
    }

    /// Whether the kernel that is about to run is the first to write.
    #[cfg(feature = "cuda")]
    pub(super) fn take_blank(&self) -> bool {
        self.blank.take()
    }

    pub(crate) fn into_tensor(self) -> Tensor {
        self.tensor
    }
}

impl Deref for Accumulator {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}
