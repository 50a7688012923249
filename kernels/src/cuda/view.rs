//! Borrowed slices of device memory: the device's `&[T]` and `&mut [T]`.
//!
//! A view of `f32` may be stored in bf16, which halves its traffic. Only activations and their gradients are.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

use crate::Dtype;

/// Values on the device, to be read.
pub struct View<'a, T = f32> {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) in_bf16: bool,
    borrow: PhantomData<&'a [T]>,
}

/// Values on the device, to be written.
pub struct ViewMut<'a, T = f32> {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) in_bf16: bool,
    pub(super) blank: bool,
    borrow: PhantomData<&'a mut [T]>,
}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}

impl<T> View<'_, T> {
    pub(crate) fn new(address: u64, len: usize) -> Self {
        Self { address, len, in_bf16: false, borrow: PhantomData }
    }

    fn size_of_value(self) -> usize {
        if self.in_bf16 { 2 } else { size_of::<T>() }
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { address: self.address + (range.start * self.size_of_value()) as u64, len: range.len(), ..self }
    }

    pub(super) fn bytes(self) -> usize {
        self.len * self.size_of_value()
    }

    /// The number of rows of `width` values in the view, which must be a whole number.
    pub(super) fn rows(self, width: usize) -> usize {
        assert!(self.len.is_multiple_of(width), "{} values are not rows of {width}", self.len);
        self.len.checked_div(width).unwrap_or(0)
    }

    /// The width of each of `rows` rows.
    pub(super) fn width(self, rows: usize) -> usize {
        self.rows(rows)
    }
}

impl<'a> View<'a> {
    pub(super) fn stored_as(self) -> Dtype {
        if self.in_bf16 { Dtype::Bf16 } else { Dtype::F32 }
    }

    /// For a kernel that takes nothing but bf16.
    pub(super) fn bf16_bits(self) -> View<'a, u16> {
        assert!(self.in_bf16);
        View::new(self.address, self.len)
    }
}

impl<'a> View<'a, i64> {
    /// Reinterprets the bits. Tensors have no `u64` type, so dropout's keys arrive as `i64`.
    pub fn cast_unsigned(self) -> View<'a, u64> {
        View::new(self.address, self.len)
    }
}

impl<T> ViewMut<'_, T> {
    /// A view of memory that the caller owns: `len` values of `T`, or of bf16.
    ///
    /// # Safety
    ///
    /// The memory must stay allocated while the view lives, and be used only on the stream of the [`super::Gpu`] that
    /// is given the view. A dry run touches no memory, and takes any address.
    pub unsafe fn from_raw(address: u64, len: usize, in_bf16: bool) -> Self {
        Self { in_bf16, ..Self::new(address, len) }
    }

    pub(crate) fn new(address: u64, len: usize) -> Self {
        Self { address, len, in_bf16: false, blank: false, borrow: PhantomData }
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        let View { address, len, .. } = self.view().slice(range);
        Self { address, len, ..self }
    }

    /// Marks the output as *blank*: a kernel that would add to it overwrites it instead, without reading it.
    ///
    /// Clearing an output and then adding to it moves three times the bytes, and a GB10 is short of bandwidth.
    pub fn blank(self) -> Self {
        Self { blank: true, ..self }
    }

    pub(super) fn view(&self) -> View<'_, T> {
        View { in_bf16: self.in_bf16, ..View::new(self.address, self.len) }
    }

    /// Borrows the output for one of several kernels that add to it. Only the first borrow can be blank.
    pub(super) fn next_term(&mut self) -> ViewMut<'_, T> {
        let blank = std::mem::take(&mut self.blank);
        ViewMut { blank, ..self.reborrow() }
    }

    /// A second view of the same values, for the jobs of one launch that write to different parts of them.
    pub(crate) fn alias(&self) -> ViewMut<'_, T> {
        ViewMut { borrow: PhantomData, ..*self }
    }

    pub(crate) fn reborrow(&mut self) -> ViewMut<'_, T> {
        ViewMut { borrow: PhantomData, ..*self }
    }
}

impl<'a, T> From<ViewMut<'a, T>> for View<'a, T> {
    fn from(view: ViewMut<'a, T>) -> Self {
        Self { in_bf16: view.in_bf16, ..Self::new(view.address, view.len) }
    }
}
