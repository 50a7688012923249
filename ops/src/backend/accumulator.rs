//! A kernel's output.

use std::cell::Cell;
use std::ops::Deref;

use crate::Tensor;

/// A tensor that kernels add to.
///
/// A new one is *blank*. On a GPU it is uninitialized, and the first kernel overwrites it: clearing it and then adding
/// would triple the memory traffic. So a kernel must write to a new accumulator before anything reads it.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub(crate) struct Accumulator {
    tensor: Tensor,
    pub(super) blank: Cell<bool>,
    /// Where a norm's backward kernel also writes the new sum, in bf16.
    pub(super) rounded: Option<Tensor>,
}

impl Accumulator {
    pub(crate) fn onto(tensor: Tensor) -> Self {
        Self { tensor, blank: Cell::new(false), rounded: None }
    }

    pub(super) fn blank(tensor: Tensor) -> Self {
        Self { blank: Cell::new(true), ..Self::onto(tensor) }
    }

    pub(crate) fn with_rounded_copy(self, rounded: Option<Tensor>) -> Self {
        Self { rounded, ..self }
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
