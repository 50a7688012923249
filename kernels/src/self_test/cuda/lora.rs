//! The cases of LoRA's products, and the addends that the matmuls' cases take.

use super::gpu_test::GpuTest;
use super::layout::{Layout, sum_tolerance};
use crate::cuda::{self, Addends, Gpu, Masked, Matrices, Result, Update};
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

    /// Experts have no dropout.
    fn mask(&mut self, layout: Layout) -> Mask {
        let Layout::Plain(rows @ 1..) = layout else { return Mask(None) };
        Mask(Some(Sample::new(self.random.keys(rows))))
    }

    /// The down projection and a factor's gradient. They have a `fast` path only where activations are stored in bf16.
    pub(super) fn lora(&mut self, rank: usize, width: usize, layout: Layout, fast: bool) {
        let dtype = self.storage;
        let x = self.activations(layout.input_rows() * width, 1.0);
        let mask = self.mask(layout);
        let on_host = mask.apply(&x);
        let on_gpu = |gpu: &Gpu| Result::Ok(Masked { x: x.on(gpu)?, dropout: mask.on(gpu)? });
        let case = |kernel: &str, terms: usize| {
            let kernel = if fast { kernel } else { &format!("cublas_{}", Format::of(dtype).name()) };
            let case = Case::adding(kernel, &layout.describe(width, rank));
            Case { fast, tolerance: sum_tolerance(terms), f32_outputs: 1, ..case }
        };

        let factor = self.sample(layout.matrices() * rank * width, 1.0);
        self.check(
            case("lora_down", width),
            [layout.product_rows() * rank],
            |_, [out]| {
                let factors =
                    Vec::from_iter(factor.chunks(rank * width).map(|matrix| Matrix::dense(matrix, width).t()));
                reference::matmul(&on_host, &factors, Grouping { scatter: None, ..layout.on_host() }, dtype, out);
                out.iter_mut().for_each(|value| *value *= 0.3);
            },
            |gpu, [out]| {
                let factors = Matrices::dense(factor.on(gpu)?, layout.matrices(), width);
                gpu.lora_down(on_gpu(gpu)?, factors, 0.3, layout.on(gpu)?, dtype, out)
            },
        );

        let narrow = Sample::new(rounded_to_bf16(self.random.values(layout.product_rows() * rank, 1.0)));
        self.check(
            case("lora_outer", layout.input_rows()),
            [factor.len()],
            |_, [out]| reference::outer_products(&narrow, rank, &on_host, layout.on_host(), out),
            |gpu, [out]| gpu.lora_outer(narrow.on(gpu)?, rank, on_gpu(gpu)?, layout.on(gpu)?, out),
        );
    }

    /// The addends without a frozen product. The `layout` must not scatter.
    pub(super) fn lora_up(&mut self, rank: usize, width: usize, layout: Layout) {
        let addends = self.addends(rank, width, layout);
        self.check(
            Case {
                fast: true,
                tolerance: sum_tolerance(rank),
                ..Case::adding("lora_up", &layout.describe(rank, width))
            },
            [layout.product_rows() * width],
            |_, [out]| addends.add_to(layout, Dtype::Bf16, out),
            |gpu, [mut out]| gpu.add_addends(addends.on(gpu)?, layout.on(gpu)?, width, Dtype::Bf16, &mut out),
        );
    }
}
