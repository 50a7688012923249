//! The checks of the kernels that take a row or a value at a time.

use super::kernel_test::{Case, KernelTest};
use super::samples::{Routing, Sample};
use crate::cuda::{self, Gpu, Parameter, Result, ViewMut};
use crate::{Activation, AdamW, Dropout, Dtype, Norm, Rotation, reference};

/// `rows` x `width` values, and as many for a gradient or a second input.
struct Rows {
    rows: usize,
    width: usize,
    shape: String,
    x: Sample,
    dy: Sample,
}

/// Integers pass through a check as the floats that have their bits.
fn as_integers(out: ViewMut) -> ViewMut<u32> {
    ViewMut::new(out.address, out.len)
}

fn write_integers(integers: &[u32], out: &mut [f32]) {
    out.copy_from_slice(bytemuck::cast_slice(integers));
}

/// Writes to `out` what `kernel` adds to a total that starts at one.
fn added_to_total(gpu: &Gpu, out: ViewMut, kernel: impl FnOnce(ViewMut<f64>) -> Result<()>) -> Result<()> {
    let mut total = gpu.upload(&[1.0])?;
    kernel(total.view_mut())?;
    gpu.copy(gpu.upload(&[(gpu.download(total.view())?[0] - 1.0) as f32])?.view(), out)
}

impl KernelTest<'_> {
    pub(in crate::cuda) fn rowwise(&mut self, rows: usize, width: usize) -> Result<()> {
        let x = self.activations(rows * width, 4.0)?;
        let dy = self.activations(rows * width, 1.0)?;
        let rows = Rows { rows, width, shape: format!("{rows} x {width}"), x, dy };
        self.moves(&rows)?;
        self.norms(&rows)?;
        self.activation_functions(&rows)?;
        self.weighted_swiglu(&rows)?;
        self.rotation(&rows)?;
        self.dropout(&rows)?;
        if self.storage == Dtype::F32 { self.training(&rows) } else { Ok(()) }
    }

    pub(in crate::cuda) fn routing(&mut self, tokens: usize, experts: usize, top_k: usize) -> Result<()> {
        let shape = format!("{tokens} tokens, {top_k} of {experts} experts");
        let count = tokens * top_k;
        // Coarse values, which tie.
        let logits = self.random.values(tokens * experts, 16.0).into_iter().map(|logit| logit.round() / 4.0).collect();
        let logits = Sample::new(self.gpu, logits)?;
        let d_sorted = self.sample(count, 1.0)?;
        let (choices, weights) = reference::route(&logits.host, experts, top_k);
        let choices = Sample::new(self.gpu, choices)?;
        let weights = Sample::new(self.gpu, weights)?;
        self.check(
            Case::writing("route_forward", &shape),
            [count; 2],
            |[chosen, weighted]| {
                write_integers(&choices.host, chosen);
                weighted.copy_from_slice(&weights.host);
            },
            |gpu, [choices, weights]| gpu.route(logits.view(), experts, top_k, as_integers(choices), weights),
        )?;
        let sorted = Routing::sorted(&choices.host, experts, top_k);
        let rows = self.gpu.upload(&sorted.rows)?;
        let d_weights = Vec::from_iter(sorted.rows.iter().map(|&row| d_sorted.host[row as usize]));
        self.check(
            Case::adding("route_backward", &shape),
            [tokens * experts],
            |[out]| reference::route_backward(&choices.host, &weights.host, &d_weights, top_k, out),
            |gpu, [out]| gpu.route_backward(choices.view(), weights.view(), rows.view(), d_sorted.view(), top_k, out),
        )?;
        self.check(
            Case { tolerance: 0.0, ..Case::writing("sort_choices", &shape) },
            [experts + 1, count, count, count],
            |[offsets, tokens, rows, sorted_weights]| {
                write_integers(&sorted.offsets, offsets);
                write_integers(&sorted.tokens, tokens);
                write_integers(&sorted.rows, rows);
                sorted.rows.iter().zip(&weights.host).for_each(|(&row, &weight)| sorted_weights[row as usize] = weight);
            },
            |gpu, [offsets, tokens, rows, sorted_weights]| {
                let lists = [offsets, tokens, rows].map(as_integers);
                gpu.sort_choices(choices.view(), weights.view(), top_k, lists, sorted_weights)
            },
        )
    }

    fn moves(&mut self, &Rows { rows, width, ref shape, ref x, .. }: &Rows) -> Result<()> {
        let len = rows * width;
        self.check(
            Case::adding("add_scaled", shape),
            [len],
            |[out]| out.iter_mut().zip(&x.host).for_each(|(out, x)| *out = 0.3 * x),
            |gpu, [out]| gpu.add_scaled(x.view(), 0.3, out),
        )?;
        let bias = self.sample(width, 1.0)?;
        let residual = self.sample(len, 1.0)?;
        self.check(
            Case::adding("add_bias", shape),
            [len],
            |[out]| (0..len).for_each(|at| out[at] = bias.host[at % width] + residual.host[at]),
            |gpu, [out]| gpu.add_bias(Some(bias.view()), Some(residual.view()), width, out),
        )?;
        // Every other row, backwards.
        let index = Sample::new(self.gpu, (0..rows as u32).rev().step_by(2).collect())?;
        let named = || index.host.iter().map(|&row| row as usize * width);
        let part = index.host.len() * width;
        self.check(
            Case::adding("gather_rows", shape),
            [part],
            |[out]| {
                out.chunks_mut(width).zip(named()).for_each(|(row, at)| row.copy_from_slice(&x.host[at..][..width]))
            },
            |gpu, [out]| gpu.gather_rows(x.view(), index.view(), width, out),
        )?;
        self.check(
            Case::adding("scatter_rows", shape),
            [len],
            |[out]| x.host.chunks(width).zip(named()).for_each(|(row, at)| out[at..][..width].copy_from_slice(row)),
            |gpu, [out]| gpu.scatter_rows(x.view().slice(0..part), index.view(), width, out),
        )
    }

    fn norms(&mut self, Rows { width, shape, x, dy, .. }: &Rows) -> Result<()> {
        let gain = self.sample(*width, 1.0)?;
        let bias = self.sample(*width, 1.0)?;
        for bias in [Some(&bias), None] {
            let on_host = Norm { gain: &gain.host, bias: bias.map(|bias| &bias.host[..]), eps: 1e-2 };
            let on_device = cuda::Norm { gain: gain.view(), bias: bias.map(Sample::view), eps: on_host.eps };
            self.check(
                Case::writing("norm_forward", shape),
                [x.host.len()],
                |[out]| reference::norm(on_host, &x.host, out),
                |gpu, [out]| gpu.norm(on_device, x.view(), out),
            )?;
            self.check(
                Case::adding("norm_backward", shape),
                [x.host.len()],
                |[dx]| reference::norm_backward(on_host, &x.host, &dy.host, dx),
                |gpu, [dx]| gpu.norm_backward(on_device, x.view(), dy.view(), dx),
            )?;
        }
        Ok(())
    }

    fn activation_functions(&mut self, Rows { shape, x, dy, .. }: &Rows) -> Result<()> {
        let len = x.host.len();
        let up = self.activations(len, 1.0)?;
        let times_up = |out: &mut [f32]| out.iter_mut().zip(&up.host).for_each(|(out, up)| *out *= up);
        for kind in [Activation::Gelu, Activation::GeluTanh, Activation::Sigmoid, Activation::Silu] {
            self.check(
                Case::writing("activate_forward", shape),
                [len],
                |[out]| reference::activate(kind, &x.host, out),
                |gpu, [out]| gpu.activate(kind, x.view(), out),
            )?;
            self.check(
                Case::adding("activate_backward", shape),
                [len],
                |[dx]| reference::activate_backward(kind, &x.host, &dy.host, dx),
                |gpu, [dx]| gpu.activate_backward(kind, x.view(), dy.view(), dx),
            )?;
            self.check(
                Case::adding("glu_forward", shape),
                [len],
                |[out]| {
                    reference::activate(kind, &x.host, out);
                    times_up(out);
                },
                |gpu, [out]| gpu.glu(kind, x.view(), up.view(), out),
            )?;
            self.check(
                Case::adding("glu_gate_backward", shape),
                [len],
                |[d_gate]| {
                    reference::activate_backward(kind, &x.host, &dy.host, d_gate);
                    times_up(d_gate);
                },
                |gpu, [d_gate]| gpu.glu_gate_backward(kind, x.view(), up.view(), dy.view(), d_gate),
            )?;
        }
        Ok(())
    }

    fn weighted_swiglu(&mut self, &Rows { rows, width, ref shape, ref dy, .. }: &Rows) -> Result<()> {
        let gate_up = self.activations(2 * rows * width, 4.0)?;
        let weights = self.sample(rows, 1.0)?;
        self.check(
            Case::writing("weighted_swiglu_forward", shape),
            [rows * width],
            |[out]| reference::weighted_swiglu(&gate_up.host, &weights.host, out),
            |gpu, [out]| gpu.weighted_swiglu(gate_up.view(), weights.view(), out),
        )?;
        self.check(
            Case::adding("weighted_swiglu_backward", shape),
            [2 * rows * width, rows],
            |[dx, dw]| reference::weighted_swiglu_backward(&gate_up.host, &weights.host, &dy.host, dx, dw),
            |gpu, [dx, dw]| gpu.weighted_swiglu_backward(gate_up.view(), weights.view(), dy.view(), dx, dw),
        )
    }

    /// Up to 16 heads, which are turned in part and then in full.
    fn rotation(&mut self, &Rows { rows, width, ref shape, ref x, .. }: &Rows) -> Result<()> {
        let head_dim = width >> width.trailing_zeros().min(4);
        for (pairs, inverse) in [(head_dim.div_ceil(4), true), (head_dim / 2, false)] {
            let cos = self.sample(rows * pairs, 1.0)?;
            let sin = self.sample(rows * pairs, 1.0)?;
            let on_host = Rotation { cos: &cos.host, sin: &sin.host, pairs, head_dim, inverse };
            let on_device = cuda::Rotation { cos: cos.view(), sin: sin.view(), pairs, head_dim, inverse };
            self.check(
                Case::adding("rotate", shape),
                [rows * width],
                |[out]| reference::rotate(on_host, &x.host, out),
                |gpu, [out]| gpu.rotate(on_device, x.view(), out),
            )?;
        }
        Ok(())
    }

    fn dropout(&mut self, Rows { rows, shape, x, .. }: &Rows) -> Result<()> {
        let probability = 0.3;
        let module_key = self.random.keys(1)[0];
        let keys = Sample::new(self.gpu, self.random.keys(*rows))?;
        self.check(
            Case::adding("dropout", shape),
            [x.host.len()],
            |[out]| reference::dropout(Dropout { probability, module_key, row_keys: &keys.host }, &x.host, out),
            |gpu, [out]| gpu.dropout(cuda::Dropout { probability, module_key, row_keys: keys.view() }, x.view(), out),
        )
    }

    /// A download that directly follows a queue of launches must bring what the last of them wrote.
    pub(super) fn download(&mut self, len: usize) -> Result<()> {
        const LAUNCHES: u8 = 8;
        let x = self.activations(len, 1.0)?;
        let storage = self.storage;
        self.check(
            Case::writing("download", &format!("{len} values")),
            [len - 1],
            |[out]| out.iter_mut().zip(&x.host[1..]).for_each(|(out, x)| *out = f32::from(LAUNCHES) * x),
            |gpu, [out]| {
                let mut scaled = gpu.allocate_in(storage, len)?;
                (1..=LAUNCHES).try_for_each(|scale| gpu.add_scaled(x.view(), scale.into(), scaled.blank()))?;
                let arrived = gpu.download_reals(scaled.view().slice(1..len))?;
                gpu.copy(Sample::stored_as(gpu, storage, arrived)?.view(), out)
            },
        )
    }

    pub(super) fn cross_entropy(&mut self, rows: usize, width: usize) -> Result<()> {
        // Far enough apart that the likeliest of many columns have a probability worth comparing.
        let x = self.sample(rows * width, 12.0)?;
        let labels = Sample::new(self.gpu, (0..rows).map(|_| self.random.bits() % width as u32).collect())?;
        self.check(
            Case::writing("cross_entropy", &format!("{rows} x {width}")),
            [rows * width, 1],
            |[logits, loss]| {
                logits.copy_from_slice(&x.host);
                loss[0] = reference::cross_entropy(logits, &labels.host) as f32;
            },
            |gpu, [mut logits, loss]| {
                gpu.copy(x.view(), logits.reborrow())?;
                added_to_total(gpu, loss, |loss| gpu.cross_entropy(logits, labels.view(), loss))
            },
        )
    }

    fn training(&mut self, &Rows { rows, width, ref shape, ref x, ref dy }: &Rows) -> Result<()> {
        self.cross_entropy(rows, width)?;
        // Each row is a tensor of its own.
        let spans = || (0..rows).map(|row| row * width..(row + 1) * width);
        let tensors = Vec::from_iter(spans().map(|span| x.view().slice(span)));
        self.check(
            Case::writing("partial_squares", shape),
            [1],
            |[sum]| sum[0] = x.host.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() as f32,
            |gpu, [sum]| added_to_total(gpu, sum, |total| gpu.sum_of_squares(&tensors, total)),
        )?;

        // A step as large as the weights, so that an error in it is not lost beside them.
        let update =
            |row: usize| AdamW { learning_rate: 0.5, weight_decay: 0.1, step: 3 + row % 4, gradient_scale: 0.7 };
        let second = Sample::new(self.gpu, dy.host.iter().map(|first| 0.01 * first * first + 1e-3).collect())?;
        let start = [&self.sample(rows * width, 1.0)?, dy, &second];
        self.check(
            Case::writing("adamw", shape),
            [rows * width; 3],
            |mut state| {
                state.iter_mut().zip(start).for_each(|(values, start)| values.copy_from_slice(&start.host));
                let [weights, first, second] = state;
                for (row, span) in spans().enumerate() {
                    let moments = [&mut first[span.clone()], &mut second[span.clone()]];
                    reference::adamw(update(row), &x.host[span.clone()], &mut weights[span], moments);
                }
            },
            |gpu, mut state| {
                state
                    .iter_mut()
                    .zip(start)
                    .try_for_each(|(values, start)| gpu.copy(start.view(), values.reborrow()))?;
                let parameters = spans().enumerate().map(|(row, span)| {
                    let [weights, first, second] =
                        state.each_ref().map(|all| ViewMut::new(all.address, all.len).slice(span.clone()));
                    Parameter { update: update(row), gradient: tensors[row], weights, moments: [first, second] }
                });
                gpu.adamw(parameters.collect())
            },
        )
    }
}
