//! The cases of matmuls that share a launch, and of their epilogues.

use super::gpu_test::GpuTest;
use super::layout::{Layout, sum_tolerance};
use super::lora::SampleAddends;
use super::products::{RANK, sample_weights};
use crate::cuda::matmul::{few_rows_kernel, tensor_core_kernel};
use crate::cuda::{Gpu, Part, Result, Weights};
use crate::format::Format;
use crate::self_test::SampleWeights;
use crate::self_test::harness::{Case, KernelTest};
use crate::self_test::samples::{Routing, Sample, rounded_to_bf16};
use crate::self_test::upload::OnGpu;
use crate::{Activation, Dtype, reference};

/// A random [`Part`].
struct SamplePart<'a> {
    x: Sample,
    weights: SampleWeights,
    placed: Weights,
    transposed: bool,
    addends: SampleAddends,
    layout: Layout<'a>,
    /// The length of the product.
    len: usize,
}

impl SamplePart<'_> {
    fn on(&self, gpu: &Gpu) -> Result<Part<'_>> {
        let matrices = if self.transposed { self.placed.matrices().t() } else { self.placed.matrices() };
        Ok(Part { x: self.x.on(gpu)?, matrices, addends: self.addends.on(gpu)? })
    }

    fn add_to(&self, out: &mut [f32]) {
        self.addends.add_to(self.layout, Dtype::Bf16, out);
        reference::matmul(&self.x, &self.weights.matrices(self.transposed), self.layout.on_host(), Dtype::Bf16, out);
    }

    /// The product as an epilogue reads it.
    fn rounded(&self) -> Vec<f32> {
        let mut product = vec![0.0; self.len];
        self.add_to(&mut product);
        rounded_to_bf16(product)
    }
}

impl GpuTest<'_> {
    fn part<'a>(
        &mut self,
        format: Format,
        [depth, width]: [usize; 2],
        transposed: bool,
        layout: Layout<'a>,
    ) -> Option<SamplePart<'a>> {
        let weights = sample_weights(format, if transposed { [width, depth] } else { [depth, width] }, layout);
        Some(SamplePart {
            x: self.activations(layout.input_rows() * depth, 1.0),
            placed: self.or_fail(self.gpu.place(weights.elements(), weights.shape))?,
            weights,
            transposed,
            addends: self.addends(RANK, width, layout),
            layout,
            len: layout.product_rows() * width,
        })
    }

    /// Three projections of different widths, and on tensor cores the sum of their gradients. Each has its own mask.
    pub(super) fn shared_launches(&mut self, format: Format, rows: usize, has_few_rows: bool) {
        const WIDTHS: [usize; 3] = [144, 16, 48];
        const DEPTH: usize = 32;
        let layout = Layout::Plain(rows);
        let case = |kernel: String, depth: usize| Case {
            fast: true,
            tolerance: sum_tolerance(depth + 3 * RANK),
            ..Case::adding(&kernel, &format!("three parts of {rows} rows"))
        };
        let [Some(q), Some(k), Some(v)] = WIDTHS.map(|width| self.part(format, [DEPTH, width], true, layout)) else {
            return;
        };
        let parts = [q, k, v];
        self.gpu.paths().tiles_only = !has_few_rows;
        self.check(
            case(if has_few_rows { few_rows_kernel } else { tensor_core_kernel }(format, true), DEPTH),
            parts.each_ref().map(|part| part.len),
            |_, outs| parts.iter().zip(outs).for_each(|(part, out)| part.add_to(out)),
            |gpu, outs| gpu.linears(&on_gpu(&parts, gpu)?, layout.on(gpu)?, Dtype::Bf16, outs.into()),
        );
        self.gpu.paths().tiles_only = true;
        if has_few_rows {
            return;
        }

        let [Some(q), Some(k), Some(v)] = WIDTHS.map(|depth| self.part(format, [depth, DEPTH], false, layout)) else {
            return;
        };
        let parts = [q, k, v].map(|part| SamplePart { addends: part.addends.only_update(), ..part });
        self.check(
            case(tensor_core_kernel(format, false), WIDTHS.iter().sum()),
            [rows * DEPTH],
            |_, [out]| parts.iter().for_each(|part| part.add_to(out)),
            |gpu, [out]| gpu.sum_of_linears(&on_gpu(&parts, gpu)?, layout.on(gpu)?, Dtype::Bf16, out),
        );
    }

    /// An activation, and GLU with its backward, after products of this depth. Only bf16 outputs have an epilogue.
    pub(super) fn epilogues(&mut self, format: Format, [depth, width]: [usize; 2], routing: &Routing) {
        if self.storage != Dtype::Bf16 {
            return;
        }
        let case = |transposed, epilogue: &str| Case {
            fast: true,
            tolerance: sum_tolerance(depth + RANK),
            ..Case::writing(&tensor_core_kernel(format, transposed), &format!("{epilogue} of {width} columns"))
        };
        let Some(part) = self.part(format, [depth, width], true, Layout::Plain(37)) else { return };
        self.check(
            case(true, "GELU"),
            [part.len],
            |_, [out]| reference::activate(Activation::GeluTanh, &part.rounded(), out),
            |gpu, [out]| gpu.linear_activated(part.on(gpu)?, Dtype::Bf16, Activation::GeluTanh, out),
        );

        let layout = Layout::Gathering(routing);
        let rows = layout.product_rows();
        let weights = self.sample(rows, 1.0);
        for (transposed, kind) in
            [(false, Activation::Silu), (true, Activation::GeluTanh), (true, Activation::ClampedSilu(0.3))]
        {
            let Some(part) = self.part(format, [depth, 2 * width], transposed, layout) else { return };
            self.check(
                case(transposed, "GLU"),
                [part.len, rows * width],
                |_, [gate_up, hidden]| {
                    gate_up.copy_from_slice(&part.rounded());
                    reference::weighted_glu(kind, gate_up, &weights, hidden);
                },
                |gpu, outs| gpu.linear_glu(part.on(gpu)?, layout.on(gpu)?, Dtype::Bf16, kind, weights.on(gpu)?, outs),
            );

            let Some(part) = self.part(format, [depth, width], transposed, layout) else { return };
            let gate_up = self.activations(2 * part.len, 4.0);
            self.check(
                Case { f32_outputs: 1, ..case(transposed, "GLU's backward") },
                [gate_up.len(), rows],
                |_, [d_gate_up, d_weights]| {
                    reference::weighted_glu_backward(kind, &gate_up, &weights, &part.rounded(), d_gate_up, d_weights);
                },
                |gpu, outs| {
                    let saved = [gate_up.on(gpu)?, weights.on(gpu)?];
                    gpu.linear_glu_backward(part.on(gpu)?, layout.on(gpu)?, Dtype::Bf16, kind, saved, outs)
                },
            );
        }
    }
}

fn on_gpu<'a>(parts: &'a [SamplePart], gpu: &Gpu) -> Result<Vec<Part<'a>>> {
    parts.iter().map(|part| part.on(gpu)).collect()
}
