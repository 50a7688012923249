//! A kernel's output.

use std::cell::Cell;
use std::ops::Deref;

use crate::Tensor;

/// A tensor that kernels add to.
///
/// On a GPU a new one is *blank*: it holds anything, and the first kernel takes it for zeros. Clearing it first would
/// triple its traffic. So a kernel must be given a new sum before anything reads it.
pub(crate) struct Accumulator {
    tensor: Tensor,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    blank: Cell<bool>,
}

impl Accumulator {
    pub(crate) fn onto(tensor: Tensor) -> Self {
        Self { tensor, blank: Cell::new(false) }
    }

    pub(crate) fn into_tensor(self) -> Tensor {
        self.tensor
    }
}

#[cfg(feature = "cuda")]
impl Accumulator {
    pub(super) fn blank(tensor: Tensor) -> Self {
        Self { tensor, blank: Cell::new(true) }
    }

    /// Whether the kernel that is about to run is the first.
    pub(super) fn take_blank(&self) -> bool {
        self.blank.take()
    }
}

impl Deref for Accumulator {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}
