//! The cases of LoRA's products, and the addends that the matmuls' cases take.

use super::gpu_test::GpuTest;
use super::layout::{Layout, sum_tolerance};
use crate::cuda::{self, Addends, Gpu, LoraDown, LoraOuter, Masked, Matrices, Result, Update};
use crate::format::Format;
use crate::self_test::harness::{Case, KernelTest};
use crate::self_test::samples::{Sample, rounded_to_bf16};
use crate::self_test::upload::OnGpu;
use crate::{Dropout, Dtype, Grouping, Matrix, reference};

/// Dropout then multiplies the values that it keeps by four, which is exact in bf16.
const PROBABILITY: f32 = 0.75;
const MODULE_KEY: u64 = 0x9e37_79b9_7f4a_7c15;

/// The row keys of a dropout mask, or `None` for no dropout.
struct Mask(Option<Sample<u64>>);

impl Mask {
    fn on(&self, gpu: &Gpu) -> Result<Option<cuda::Dropout<'_>>> {
        let Some(keys) = &self.0 else { return Ok(None) };
        Ok(Some(cuda::Dropout { probability: PROBABILITY, module_key: MODULE_KEY, row_keys: keys.on(gpu)? }))
    }

    fn apply(&self, values: &[f32]) -> Vec<f32> {
        let Some(row_keys) = &self.0 else { return values.to_vec() };
        let mut masked = vec![0.0; values.len()];
        reference::dropout(Dropout { probability: PROBABILITY, module_key: MODULE_KEY, row_keys }, values, &mut masked);
        masked
    }
}

/// Random values for each of the [`Addends`] that a product's layout allows.
pub(super) struct SampleAddends {
    residual: Option<Sample>,
    bias: Option<Sample>,
    narrow: Sample,
    factor: Sample,
    mask: Mask,
    rank: usize,
    width: usize,
}

impl SampleAddends {
    pub(super) fn only_update(self) -> Self {
        Self { residual: None, bias: None, ..self }
    }

    pub(super) fn on(&self, gpu: &Gpu) -> Result<Addends<'_>> {
        let update = Update { narrow: self.narrow.on(gpu)?, factor: self.factor.on(gpu)?, dropout: self.mask.on(gpu)? };
        let [residual, bias] = [&self.residual, &self.bias].map(|term| term.as_ref().map(|term| term.on(gpu)));
        Ok(Addends { residual: residual.transpose()?, bias: bias.transpose()?, update: Some(update) })
    }

    pub(super) fn add_to(&self, layout: Layout, dtype: Dtype, out: &mut [f32]) {
        let factors = self.factor.chunks(self.rank * self.width).map(|matrix| Matrix::dense(matrix, self.width));
        let grouping = Grouping { gather: None, ..layout.on_host() };
        let mut update = vec![0.0; out.len()];
        reference::matmul(&self.narrow, &Vec::from_iter(factors), grouping, dtype, &mut update);
        [&self.residual, &self.bias].into_iter().flatten().for_each(|term| reference::add_bias(term, out));
        reference::add_scaled(&self.mask.apply(&update), 1.0, out);
    }
}

impl GpuTest<'_> {
    /// Only an output in `f32` has a residual, and only a plain product has a bias.
    pub(super) fn addends(&mut self, rank: usize, width: usize, layout: Layout) -> SampleAddends {
        SampleAddends {
            residual: (self.storage == Dtype::F32).then(|| self.sample(layout.output_rows() * width, 1.0)),
            bias: matches!(layout, Layout::Plain(_)).then(|| self.sample(width, 1.0)),
            narrow: self.sample(layout.product_rows() * rank, 1.0),
            factor: self.sample(layout.matrices() * rank * width, 1.0),
            mask: self.mask(layout),
            rank,
            width,
        }
    }

    /// The bias and the residual as a pass of their own, as the conservative path adds them.
    pub(super) fn bias_and_residual(&mut self, rows: usize, width: usize) {
        let [bias, residual] = [width, rows * width].map(|len| self.sample(len, 1.0));
        self.check(
            Case::adding("add_bias", &format!("{rows} x {width}")),
            [rows * width],
            |_, [out]| [&bias, &residual].into_iter().for_each(|term| reference::add_bias(term, out)),
            |gpu, [out]| gpu.add_bias(Some(bias.on(gpu)?), Some(residual.on(gpu)?), width, out),
        );
    }

    /// Experts have no dropout.
    fn mask(&mut self, layout: Layout) -> Mask {
        let Layout::Plain(rows @ 1..) = layout else { return Mask(None) };
        Mask(Some(Sample::new(self.random.keys(rows))))
    }

    /// The down projection and a factor's gradient. They have a `fast` path only where activations are stored in bf16.
    ///
    /// Each call has a second job, with a narrower input and a mask of its own.
    pub(super) fn lora(&mut self, rank: usize, width: usize, layout: Layout, fast: bool) {
        let dtype = self.storage;
        let widths = [width, width.min(24)];
        let inputs = widths.map(|width| self.activations(layout.input_rows() * width, 1.0));
        let masks = widths.map(|_| self.mask(layout));
        let on_host = [0, 1].map(|job| masks[job].apply(&inputs[job]));
        let on_gpu =
            |gpu: &Gpu, job: usize| Result::Ok(Masked { x: inputs[job].on(gpu)?, dropout: masks[job].on(gpu)? });
        let case = |kernel: &str, terms: usize| {
            let kernel = if fast { kernel } else { &format!("cublas_{}", Format::of(dtype).name()) };
            let case = Case::adding(kernel, &layout.describe(width, rank));
            Case { fast, tolerance: sum_tolerance(terms), f32_outputs: 2, ..case }
        };

        let factors = widths.map(|width| self.sample(layout.matrices() * rank * width, 1.0));
        self.check(
            case("lora_down", width),
            [layout.product_rows() * rank; 2],
            |_, outs| {
                for (job, out) in outs.into_iter().enumerate() {
                    let matrices =
                        factors[job].chunks(rank * widths[job]).map(|factor| Matrix::dense(factor, widths[job]).t());
                    let grouping = Grouping { scatter: None, ..layout.on_host() };
                    reference::matmul(&on_host[job], &Vec::from_iter(matrices), grouping, dtype, out);
                    out.iter_mut().for_each(|value| *value *= 0.3);
                }
            },
            |gpu, outs| {
                let jobs = outs.into_iter().enumerate().map(|(job, out)| {
                    let factor = Matrices::dense(factors[job].on(gpu)?, layout.matrices(), widths[job]);
                    Ok(LoraDown { wide: on_gpu(gpu, job)?, factor, scale: 0.3, out })
                });
                gpu.lora_down(jobs.collect::<Result<_>>()?, layout.on(gpu)?, dtype)
            },
        );

        let narrow =
            widths.map(|_| Sample::new(rounded_to_bf16(self.random.values(layout.product_rows() * rank, 1.0))));
        self.check(
            case("lora_outer", layout.input_rows()),
            factors.each_ref().map(|factor| factor.len()),
            |_, outs| {
                for (job, out) in outs.into_iter().enumerate() {
                    reference::outer_products(&narrow[job], rank, &on_host[job], layout.on_host(), out);
                }
            },
            |gpu, outs| {
                let jobs = outs.into_iter().enumerate().map(|(job, out)| {
                    Ok(LoraOuter {
                        narrow: narrow[job].on(gpu)?,
                        rank,
                        wide: on_gpu(gpu, job)?,
                        grouping: layout.on(gpu)?,
                        out,
                    })
                });
                gpu.lora_outer(jobs.collect::<Result<_>>()?)
            },
        );
    }
}
