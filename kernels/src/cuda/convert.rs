//! Converts activations to the type that a kernel takes. Those that already have that type are not copied.

use super::blas::Operand;
use super::launch::{Either, Launch};
use super::{Buffer, Gpu, Result, View, ViewMut};
use crate::Dtype;

/// An input, with its converted copy if it needed one.
pub(super) struct Rows<'a> {
    input: View<'a>,
    copy: Option<Buffer>,
    /// The values in a row, with any padding.
    stride: usize,
}

impl Rows<'_> {
    pub(super) fn view(&self) -> View<'_> {
        self.copy.as_ref().map_or(self.input, Buffer::view)
    }

    pub(super) fn operand(&self) -> Operand<'_> {
        Operand::new(self.view(), self.view().stored_as(), self.stride)
    }
}

impl Gpu {
    /// The rows of `x`, aligned to 16 bytes and padded with zeros to the even length `stride`.
    pub(super) fn rows_in_bf16<'a>(&self, x: View<'a>, width: usize, stride: usize) -> Result<Rows<'a>> {
        assert!(width <= stride && stride.is_multiple_of(2));
        if x.in_bf16 && width == stride && x.address.is_multiple_of(16) {
            return Ok(Rows { input: x, copy: None, stride });
        }
        let rows = x.rows(width);
        let mut copy = self.allocate_in(Dtype::Bf16, rows * stride)?;
        let launch = Launch::per_row("round_rows", rows, stride);
        self.launch(launch, &[&Either(x), &(rows as u64), &width, &stride, &Either(copy.blank())])?;
        Ok(Rows { input: x, copy: Some(copy), stride })
    }

    /// The rows of `x`, rounded to `dtype` and stored in `f32`.
    pub(super) fn rows_in_f32<'a>(&self, x: View<'a>, width: usize, dtype: Dtype) -> Result<Rows<'a>> {
        if !x.in_bf16 && dtype == Dtype::F32 {
            return Ok(Rows { input: x, copy: None, stride: width });
        }
        let mut copy = self.allocate(x.len)?;
        self.launch(Launch::per_value("round_values", x.len), &[&Either(x), &(x.len as u64), &copy.blank()])?;
        Ok(Rows { input: x, copy: Some(copy), stride: width })
    }

    /// Converts `x` to `dtype`. Rows of bf16 are padded to a multiple of 16 bytes, which cuBLAS's fastest kernels need.
    pub(super) fn for_cublas<'a>(&self, x: View<'a>, width: usize, dtype: Dtype) -> Result<Rows<'a>> {
        match dtype {
            Dtype::F32 => self.rows_in_f32(x, width, dtype),
            Dtype::Bf16 => self.rows_in_bf16(x, width, width.next_multiple_of(8)),
        }
    }

    /// Runs a `kernel` that can add only to `f32`. A bf16 output is replaced by a temporary, and added to afterwards.
    pub(super) fn through_f32<const N: usize>(
        &self,
        mut outputs: [ViewMut; N],
        kernel: impl FnOnce([ViewMut; N]) -> Result<()>,
    ) -> Result<()> {
        let temporaries = outputs.iter().map(|out| out.in_bf16.then(|| self.allocate(out.len)).transpose());
        let mut temporaries: Vec<_> = temporaries.collect::<Result<_>>()?;
        let mut each = temporaries.iter_mut();
        kernel(outputs.each_mut().map(|out| match each.next() {
            Some(Some(temporary)) => temporary.blank(),
            _ => out.reborrow(),
        }))?;
        let mut pairs = temporaries.into_iter().zip(outputs);
        pairs.try_for_each(|(sums, out)| sums.map_or(Ok(()), |sums| self.add_scaled(sums.view(), 1.0, out)))
    }
}
