//! Turns a case's inputs into the arguments of a GPU's kernel.

use bytemuck::{Pod, cast_slice};
use half::bf16;

use super::samples::Sample;
use crate::cuda::{Buffer, Gpu, Result, View, ViewMut};
use crate::{Activation, Dtype, Heads};

pub(super) trait OnGpu {
    type Argument;

    fn on(self, gpu: &Gpu) -> Result<Self::Argument>;
}

impl<'a, T: Pod> OnGpu for &'a Sample<T> {
    type Argument = View<'a, T>;

    /// Only the first call uploads, so that later runs of a kernel can be timed.
    fn on(self, gpu: &Gpu) -> Result<View<'a, T>> {
        let buffer = match self.uploaded.get() {
            Some(buffer) => buffer,
            None => {
                upload_as(gpu, self.storage, cast_slice(self)).map(|buffer| self.uploaded.get_or_init(|| buffer))?
            }
        };
        let mut view = View::new(buffer.address(), self.len());
        view.in_bf16 = self.storage == Dtype::Bf16;
        Ok(view)
    }
}

impl<'a> OnGpu for Heads<&'a Sample> {
    type Argument = Heads<View<'a>>;

    fn on(self, gpu: &Gpu) -> Result<Self::Argument> {
        self.norm_weight.iter().chain(self.angles.iter().flatten()).try_for_each(|sample| sample.on(gpu).map(drop))?;
        Ok(self.map(|&sample| sample.on(gpu).expect("a sample is uploaded only once")))
    }
}

macro_rules! passed_unchanged {
    ($($type:ty),*) => {$(
        impl OnGpu for $type {
            type Argument = Self;

            fn on(self, _: &Gpu) -> Result<Self> {
                Ok(self)
            }
        }
    )*};
}

passed_unchanged!(f32, usize, Activation, ViewMut<'_>);

pub(super) fn upload_as(gpu: &Gpu, storage: Dtype, values: &[f32]) -> Result<Buffer> {
    if storage == Dtype::F32 {
        return gpu.upload(values);
    }
    let buffer = gpu.allocate_in(storage, values.len())?;
    let rounded: Vec<_> = values.iter().copied().map(bf16::from_f32).collect();
    gpu.write(&rounded, ViewMut::new(buffer.address(), rounded.len()))?;
    Ok(buffer)
}

/// A case's outputs are floats, so integers are compared as the floats that have their bits.
pub(super) fn as_integers(out: ViewMut) -> ViewMut<u32> {
    ViewMut::new(out.address, out.len)
}

/// Writes to `out` what `kernel` adds to an `f64` total that starts at one.
pub(super) fn added_to_total(gpu: &Gpu, out: ViewMut, kernel: impl FnOnce(ViewMut<f64>) -> Result<()>) -> Result<()> {
    let mut total = gpu.upload(&[1.0])?;
    kernel(total.view_mut())?;
    gpu.copy(gpu.upload(&[(gpu.download(total.view())?[0] - 1.0) as f32])?.view(), out)
}
