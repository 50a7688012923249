//! The cases of a router behind its norm, and of sorting its choices.

use bytemuck::cast_slice;

use super::gpu_test::GpuTest;
use crate::cuda::{self, Buffer, Gpu, Result, Router, ViewMut};
use crate::self_test::harness::{Case, KernelTest};
use crate::self_test::samples::{Routing, Sample};
use crate::self_test::upload::{OnGpu, as_integers};
use crate::{Cpu, Dtype, Grouping, Matrix, Norm, reference};

impl GpuTest<'_> {
    pub(super) fn routing(&mut self, shape: [usize; 2], experts: usize, top_k: usize) {
        self.router(shape, experts, top_k, None);
        // Biases of two sizes. The larger always wins, and equal ones leave the choice to the logits.
        let biases = self.random.values(experts, 1.0).into_iter().map(|value| f32::from(value > 0.8));
        self.router(shape, experts, top_k, Some(&Sample::new(biases.collect())));
    }

    fn router(&mut self, [tokens, width]: [usize; 2], experts: usize, top_k: usize, biases: Option<&Sample>) {
        let shape = format!("{tokens} tokens, {top_k} of {experts} experts");
        // Rows of ±1, and few distinct factors: every logit is then exact, so both sides choose alike, and some tie.
        let signs = self.random.values(tokens * width, 1.0).into_iter().map(f32::signum);
        let x = Sample::new(signs.collect());
        let [weight, matrix] = [(width, 2.0), (experts * width, 32.0)].map(|(len, divisor)| {
            Sample::new(self.random.values(len, 3.0).into_iter().map(|value| value.round() / divisor).collect())
        });
        let norm = Norm { weight: &weight, bias: None, eps: 3.0 };
        let router = |gpu: &Gpu| {
            let norm = cuda::Norm { weight: weight.on(gpu)?, bias: None, eps: norm.eps };
            let biases = biases.map(|biases| biases.on(gpu)).transpose()?;
            Result::Ok(Router { norm, x: x.on(gpu)?, matrix: matrix.on(gpu)?, top_k, biases })
        };
        let multiply = |x: &[f32], matrix: Matrix, out: &mut [f32]| {
            Cpu::fastest().matmul(x, &[matrix], Grouping::default(), Dtype::F32, out);
        };

        let mut normalized = vec![0.0; x.len()];
        let mut logits = vec![0.0; tokens * experts];
        reference::norm(norm, &x, &mut normalized);
        multiply(&normalized, Matrix::dense(&matrix, width).t(), &mut logits);
        let (choices, weights) = match biases {
            Some(biases) => reference::route_by_sigmoid(&logits, biases, top_k),
            None => reference::route(&logits, experts, top_k),
        };
        let saved_logits = biases.map(|_| Sample::new(logits.clone()));
        let choices = Sample::new(choices);
        let weights = Sample::new(weights);
        self.check(
            Case { f32_outputs: 2, ..Case::writing("route_forward", &shape) },
            [x.len(), choices.len(), choices.len()],
            |_, outputs| {
                let expected = [&normalized[..], cast_slice(&choices), &weights];
                outputs.into_iter().zip(expected).for_each(|(out, values)| out.copy_from_slice(values));
            },
            |gpu, [normalized, choices, weights]| {
                let mut logits = biases.map(|_| gpu.allocate(tokens * experts)).transpose()?;
                gpu.route(router(gpu)?, normalized, logits.as_mut().map(Buffer::blank), as_integers(choices), weights)
            },
        );

        let rows = Routing::sorted(&choices, experts, top_k).rows;
        let d_sorted = self.sample(choices.len(), 30.0);
        let d_normalized = self.activations(x.len(), 1.0);
        let mut d_logits = vec![0.0; logits.len()];
        let d_weights = Vec::from_iter(rows.iter().map(|&row| d_sorted[row as usize]));
        reference::route_backward(&choices, &weights, &d_weights, top_k, saved_logits.as_deref(), &mut d_logits);
        let mut dy = d_normalized.to_vec();
        multiply(&d_logits, Matrix::dense(&matrix, width), &mut dy);
        let backward = |gpu: &Gpu, dx: ViewMut, rounded: Option<ViewMut>| {
            let saved = [weights.on(gpu)?, d_sorted.on(gpu)?, d_normalized.on(gpu)?];
            let logits = saved_logits.as_ref().map(|logits| logits.on(gpu)).transpose()?;
            gpu.route_backward(router(gpu)?, logits, [choices.on(gpu)?, rows.on(gpu)?], saved, dx, rounded)
        };
        self.check(
            Case::adding("route_backward", &shape),
            [x.len()],
            |_, [dx]| reference::norm_backward(norm, &x, &dy, dx),
            |gpu, [dx]| backward(gpu, dx, None),
        );
        // The copy is that of the whole sum, to which `x` is the earlier term.
        self.check(
            Case::writing("route_backward", &shape),
            [x.len()],
            |_, [copy]| {
                copy.copy_from_slice(&x);
                reference::norm_backward(norm, &x, &dy, copy);
            },
            |gpu, [copy]| backward(gpu, gpu.upload(&x)?.view_mut(), Some(copy)),
        );
        if self.storage == Dtype::F32 && biases.is_none() {
            self.sorting(&choices, &weights, [tokens, experts, top_k]);
        }
    }

    fn sorting(&mut self, choices: &Sample<u32>, weights: &Sample, [tokens, experts, top_k]: [usize; 3]) {
        let sorted = Routing::sorted(choices, experts, top_k);
        let case = Case::writing("sort_choices", &format!("{tokens} tokens, {top_k} of {experts} experts"));
        self.check(
            Case { tolerance: 0.0, ..case },
            [experts + 1, choices.len(), choices.len(), choices.len()],
            |_, [offsets, tokens, rows, sorted_weights]| {
                for (out, list) in [(offsets, &sorted.gpu_offsets), (tokens, &sorted.tokens), (rows, &sorted.rows)] {
                    out.copy_from_slice(cast_slice(list));
                }
                reference::scatter_rows(weights, &sorted.rows, 1, sorted_weights);
            },
            |gpu, [offsets, tokens, rows, sorted_weights]| {
                let lists = [offsets, tokens, rows].map(as_integers);
                gpu.sort_choices(choices.on(gpu)?, weights.on(gpu)?, top_k, lists, sorted_weights)
            },
        );
    }
}
