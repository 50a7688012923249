//! The checks of LoRA's products, and addends for those of the matmuls.

use half::bf16;

use super::kernel_test::{Case, KernelTest};
use super::products::{Dealt, Layout, sum_tolerance};
use super::samples::Sample;
use crate::cuda::{self, Addends, Masked, Matrices, Result, Update};
use crate::{Dropout, Dtype, Grouping, Matrix, reference};

/// What dropout keeps is multiplied by four, which no path has to round.
const PROBABILITY: f32 = 0.75;
const MODULE_KEY: u64 = 0x9e37_79b9_7f4a_7c15;

/// The row keys of a dropout, if there is one.
struct Mask(Option<Sample<u64>>);

impl Mask {
    fn on_device(&self) -> Option<cuda::Dropout<'_>> {
        let row_keys = self.0.as_ref()?.view();
        Some(cuda::Dropout { probability: PROBABILITY, module_key: MODULE_KEY, row_keys })
    }

    fn apply(&self, values: &[f32]) -> Vec<f32> {
        let Some(keys) = &self.0 else { return values.to_vec() };
        let dropout = Dropout { probability: PROBABILITY, module_key: MODULE_KEY, row_keys: &keys.host };
        let mut masked = vec![0.0; values.len()];
        reference::dropout(dropout, values, &mut masked);
        masked
    }
}

/// All the addends that a product of its layout can have.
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
    pub(super) fn on_device(&self) -> Addends<'_> {
        let update = Update { narrow: self.narrow.view(), factor: self.factor.view(), dropout: self.mask.on_device() };
        let [residual, bias] = [&self.residual, &self.bias].map(|sample| sample.as_ref().map(Sample::view));
        Addends { residual, bias, update: Some(update) }
    }

    pub(super) fn add_to(&self, dealt: &Dealt, dtype: Dtype, out: &mut [f32]) {
        let factors = self.factor.host.chunks(self.rank * self.width).map(|matrix| Matrix::dense(matrix, self.width));
        let grouping = Grouping { gather: None, ..dealt.on_host() };
        let mut update = vec![0.0; out.len()];
        reference::matmul(&self.narrow.host, &Vec::from_iter(factors), grouping, dtype, &mut update);
        let update = self.mask.apply(&update);
        for term in [&self.residual, &self.bias].into_iter().flatten().map(|sample| &sample.host).chain([&update]) {
            out.iter_mut().zip(term.iter().cycle()).for_each(|(out, term)| *out += term);
        }
    }
}

impl KernelTest<'_> {
    /// A residual only comes with an output in `f32`.
    pub(super) fn addends(&mut self, rank: usize, width: usize, layout: Layout) -> Result<SampleAddends> {
        let [_, rows, outputs] = layout.rows();
        Ok(SampleAddends {
            residual: (self.storage == Dtype::F32).then(|| self.sample(outputs * width, 1.0)).transpose()?,
            bias: matches!(layout, Layout::Plain(_)).then(|| self.sample(width, 1.0)).transpose()?,
            narrow: self.sample(rows * rank, 1.0)?,
            factor: self.sample(layout.count() * rank * width, 1.0)?,
            mask: self.mask(layout)?,
            rank,
            width,
        })
    }

    /// Experts have none.
    fn mask(&mut self, layout: Layout) -> Result<Mask> {
        let Layout::Plain(rows @ 1..) = layout else { return Ok(Mask(None)) };
        Ok(Mask(Some(Sample::new(self.gpu, self.random.keys(rows))?)))
    }

    /// The products that read a wide input. Only bf16 storage has a `fast` path.
    pub(in crate::cuda) fn lora(&mut self, rank: usize, width: usize, layout: Layout, fast: bool) -> Result<()> {
        let [inputs, rows, _] = layout.rows();
        let dealt = layout.deal(self.gpu)?;
        let dtype = self.storage;
        let x = self.activations(inputs * width, 1.0)?;
        let mask = self.mask(layout)?;
        let on_host = mask.apply(&x.host);
        let on_device = Masked { x: x.view(), dropout: mask.on_device() };
        let case = |kernel: &str, terms: usize| {
            let kernel = if fast { kernel } else { &format!("cublas_{dtype:?}").to_lowercase() };
            let case = Case::adding(kernel, &layout.describe(width, rank));
            Case { fast, tolerance: sum_tolerance(terms), wide_outputs: 1, ..case }
        };

        let factor = self.sample(layout.count() * rank * width, 1.0)?;
        let factors = Matrices::dense(factor.view(), layout.count(), width);
        self.check(
            case("lora_down", width),
            [rows * rank],
            |[out]| {
                let factors =
                    Vec::from_iter(factor.host.chunks(rank * width).map(|matrix| Matrix::dense(matrix, width).t()));
                reference::matmul(&on_host, &factors, Grouping { scatter: None, ..dealt.on_host() }, dtype, out);
                out.iter_mut().for_each(|value| *value *= 0.3);
            },
            |gpu, [out]| gpu.lora_down(on_device, factors, 0.3, dealt.on_device(), dtype, out),
        )?;

        let narrow = self.random.values(rows * rank, 1.0).into_iter().map(|value| bf16::from_f32(value).to_f32());
        let narrow = Sample::new(self.gpu, narrow.collect())?;
        self.check(
            case("lora_outer", inputs),
            [layout.count() * rank * width],
            |[out]| reference::outer_products(&narrow.host, rank, &on_host, dealt.on_host(), out),
            |gpu, [out]| gpu.lora_outer(narrow.view(), rank, on_device, dealt.on_device(), out),
        )
    }

    /// The addends on their own. The `layout` does not scatter.
    pub(in crate::cuda) fn lora_up(&mut self, rank: usize, width: usize, layout: Layout) -> Result<()> {
        let addends = self.addends(rank, width, layout)?;
        let dealt = layout.deal(self.gpu)?;
        let case = Case::adding("lora_up", &layout.describe(rank, width));
        self.check(
            Case { fast: true, tolerance: sum_tolerance(rank), ..case },
            [layout.rows()[1] * width],
            |[out]| addends.add_to(&dealt, Dtype::Bf16, out),
            |gpu, [mut out]| gpu.add_addends(addends.on_device(), dealt.on_device(), width, Dtype::Bf16, &mut out),
        )
    }
}
