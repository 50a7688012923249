//! A mutable rectangle of a row-major array, which can be split by rows or by columns for threads to share.
#![allow(unsafe_code)]

use std::marker::PhantomData;

pub(super) struct Block<'a> {
    start: *mut f32,
    rows: usize,
    cols: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a block has sole access to its values, as a `&mut [f32]` has.
unsafe impl Send for Block<'_> {}

impl<'a> Block<'a> {
    pub(super) fn new(values: &'a mut [f32], cols: usize) -> Self {
        assert!(values.len().is_multiple_of(cols));
        Self { start: values.as_mut_ptr(), rows: values.len() / cols, cols, stride: cols, borrow: PhantomData }
    }

    /// A new matrix, whose memory is not cleared first.
    ///
    /// # Safety
    /// `fill` must write every value, and read none before it has written it.
    pub(super) unsafe fn uninitialized(rows: usize, cols: usize, fill: impl FnOnce(Block)) -> Vec<f32> {
        let mut values = Vec::with_capacity(rows * cols);
        fill(Block { start: values.as_mut_ptr(), rows, cols, stride: cols, borrow: PhantomData });
        // SAFETY: the capacity is there, and the caller vouches for the values.
        unsafe { values.set_len(rows * cols) };
        values
    }

    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn cols(&self) -> usize {
        self.cols
    }

    pub(super) fn reborrow(&mut self) -> Block<'_> {
        Block { ..*self }
    }

    pub(super) fn rows_from(&mut self, first: usize) -> Block<'_> {
        let mut rest = self.reborrow();
        rest.take_rows(first);
        rest
    }

    /// Splits off the first `rows` rows.
    pub(super) fn take_rows(&mut self, rows: usize) -> Block<'a> {
        assert!(rows <= self.rows);
        let taken = Block { rows, ..*self };
        self.start = self.start.wrapping_add(rows * self.stride);
        self.rows -= rows;
        taken
    }

    /// Splits off the first `cols` columns.
    pub(super) fn take_cols(&mut self, cols: usize) -> Block<'a> {
        assert!(cols <= self.cols);
        let taken = Block { cols, ..*self };
        self.start = self.start.wrapping_add(cols);
        self.cols -= cols;
        taken
    }

    /// The pointer is valid for `cols` values while the block lives.
    #[inline(always)]
    pub(super) fn row_pointer(&mut self, row: usize) -> *mut f32 {
        assert!(row < self.rows);
        self.start.wrapping_add(row * self.stride)
    }

    /// Unlike [`Block::row`], this may be given a row that is not initialized.
    pub(super) fn write_row(&mut self, row: usize, values: &[f32]) {
        assert_eq!(values.len(), self.cols);
        // SAFETY: the row lies in this block, which nothing else borrows.
        unsafe { self.row_pointer(row).copy_from_nonoverlapping(values.as_ptr(), self.cols) }
    }

    #[inline(always)]
    pub(super) fn row(&mut self, row: usize) -> &mut [f32] {
        // SAFETY: the row lies in this block, which no other block overlaps.
        unsafe { std::slice::from_raw_parts_mut(self.row_pointer(row), self.cols) }
    }
}
