//! The cases of the kernels that take a row or a value at a time, for the CPU and a GPU alike.

use super::harness::{Case, KernelTest, check, on_host};
use super::samples::Sample;
#[cfg(feature = "cuda")]
use super::upload::{OnGpu, added_to_total};
#[cfg(feature = "cuda")]
use crate::cuda::{self, HeadsBackward, HeadsForward, Parameter};
use crate::{Activation, AdamW, Clipping, Cost, Dropout, Dtype, Heads, Norm};

pub(super) const ACTIVATIONS: [(Activation, &str); 7] = [
    (Activation::ClampedSilu(1.5), "clamped_silu"),
    (Activation::Clamp { min: -1.5, max: 2.0 }, "clamp"),
    (Activation::Gelu, "gelu"),
    (Activation::GeluTanh, "gelu_tanh"),
    (Activation::Sigmoid, "sigmoid"),
    (Activation::Silu, "silu"),
    (Activation::SoftCap(3.0), "soft_cap"),
];

/// An input `x` and the gradient `dy` of an output, both [count, width].
pub(super) struct Rows {
    count: usize,
    width: usize,
    shape: String,
    pub(super) x: Sample,
    dy: Sample,
}

/// Every kernel here, on `count` rows of `width` values.
pub(super) fn check_all(test: &mut impl KernelTest, count: usize, width: usize) {
    let rows = Rows::new(test, count, width, 4.0);
    rows.moves(test, (0..count as u32).rev().step_by(2).collect());
    rows.norms(test, 1e-2);
    let up = test.activations(count * width, 1.0);
    for (kind, name) in ACTIVATIONS {
        rows.activation(test, kind, name);
        rows.glu(test, kind, &up);
    }
    for kind in [Activation::Silu, Activation::GeluTanh, Activation::ClampedSilu(1.5)] {
        rows.weighted_glu(test, kind);
    }
    // Up to 16 heads, which are normalized and rotated in part, then only rotated, in full, and then in sections.
    let head_dim = width >> width.trailing_zeros().min(4);
    rows.heads(test, head_dim, [1, head_dim.div_ceil(4)], true);
    rows.heads(test, head_dim, [1, head_dim / 2], false);
    if head_dim >= 4 {
        rows.heads(test, head_dim, [2, head_dim / 4], true);
    }
    rows.dropout(test);
    if test.storage() == Dtype::F32 {
        random_cross_entropy(test, count, width);
        rows.optimizer(test);
    }
}

/// The cost of reading or writing `len` values `passes` times.
fn traffic(passes: usize, len: usize) -> Cost {
    Cost::once(0, passes * len * size_of::<f32>())
}

impl Rows {
    /// `x` is uniform in [-`range`, `range`).
    pub(super) fn new(test: &mut impl KernelTest, count: usize, width: usize, range: f32) -> Self {
        let x = test.activations(count * width, range);
        Self { count, width, shape: format!("{count} x {width}"), x, dy: test.activations(count * width, 1.0) }
    }

    /// Adding, gathering and scattering. Only on the CPU may `index` name a row twice.
    pub(super) fn moves(&self, test: &mut impl KernelTest, index: Vec<u32>) {
        let Self { width, ref shape, ref x, .. } = *self;
        let exact = |kernel, len| Case::adding(kernel, shape).on_cpu(kernel, 0.0, traffic(3, len));
        check!(test, exact("add_scaled", x.len()), [x.len()], |[out]| add_scaled(x, 0.3, out));
        let index = &Sample::new(index);
        let part = &Sample::stored_as(x.storage, x[..index.len() * width].to_vec());
        check!(test, exact("gather_rows", part.len()), [part.len()], |[out]| gather_rows(x, index, width, out));
        check!(test, exact("scatter_rows", part.len()), [x.len()], |[out]| scatter_rows(part, index, width, out));
    }

    pub(super) fn norms(&self, test: &mut impl KernelTest, eps: f32) {
        let Self { width, shape, x, dy, .. } = self;
        let weight = test.sample(*width, 1.0);
        let bias = test.sample(*width, 1.0);
        for (name, bias) in [("layer_norm", Some(&bias)), ("rms_norm", None)] {
            let host = Norm { weight: &weight, bias: bias.map(|bias| &bias[..]), eps };
            #[cfg(feature = "cuda")]
            let device = |gpu: &_| {
                cuda::Result::Ok(cuda::Norm {
                    weight: weight.on(gpu)?,
                    bias: bias.map(|bias| bias.on(gpu)).transpose()?,
                    eps,
                })
            };
            let case = Case::writing("norm_forward", shape).on_cpu(name, 1e-5, traffic(2, x.len()));
            check!(test, case, [x.len()], |[out]| norm(host, x, out), |gpu, [out]| {
                gpu.norm(device(gpu)?, x.on(gpu)?, out)
            });
            let case = Case::writing("norm_add", shape).on_cpu(&format!("add_{name}"), 1e-5, traffic(3, x.len()));
            check!(test, case, [x.len()], |[out]| add_norm(host, x, dy, 0.7, out), |gpu, [out]| {
                gpu.add_norm(device(gpu)?, x.on(gpu)?, dy.on(gpu)?, 0.7, out)
            });
            let case = Case::adding("norm_backward", shape).on_cpu(&backward(name), 1e-5, traffic(4, x.len()));
            check!(test, case, [x.len()], |[dx]| norm_backward(host, x, dy, dx), |gpu, [dx]| {
                gpu.norm_backward(device(gpu)?, x.on(gpu)?, dy.on(gpu)?, dx, None)
            });
        }
    }

    pub(super) fn activation(&self, test: &mut impl KernelTest, kind: Activation, name: &str) {
        let Self { shape, x, dy, .. } = self;
        let case = Case::writing("activate_forward", shape).on_cpu(name, 1e-6, traffic(2, x.len()));
        check!(test, case, [x.len()], |[out]| activate(kind, x, out));
        let case = Case::adding("activate_backward", shape).on_cpu(&backward(name), 2e-6, traffic(4, x.len()));
        check!(test, case, [x.len()], |[dx]| activate_backward(kind, x, dy, dx));
    }

    pub(super) fn glu(&self, test: &mut impl KernelTest, kind: Activation, up: &Sample) {
        let Self { shape, x: gate, dy, .. } = self;
        let case = Case::adding("glu_forward", shape).on_cpu("glu", 1e-6, traffic(4, up.len()));
        check!(test, case, [up.len()], |[out]| glu(kind, gate, up, out));
        let case = Case::adding("glu_gate_backward", shape).on_cpu("glu_backward", 1e-6, traffic(5, up.len()));
        check!(test, case, [up.len()], |[d_gate]| glu_gate_backward(kind, gate, up, dy, d_gate));
    }

    pub(super) fn weighted_glu(&self, test: &mut impl KernelTest, kind: Activation) {
        let Self { count, ref shape, ref dy, .. } = *self;
        let x = &test.activations(2 * dy.len(), 4.0);
        let weights = &test.sample(count, 1.0);
        let case = Case::writing("weighted_glu_forward", shape).on_cpu("weighted_glu", 1e-6, traffic(3, dy.len()));
        check!(test, case, [dy.len()], |[out]| weighted_glu(kind, x, weights, out));
        let name = "weighted_glu_backward";
        let case = Case::adding(name, shape).on_cpu(name, 1e-6, traffic(7, dy.len()));
        check!(test, case, [x.len(), count], |[dx, dw]| weighted_glu_backward(kind, x, weights, dy, dx, dw));
    }

    /// The first head of each row is one job, which only copies. The other heads are another, if there are any.
    pub(super) fn heads(
        &self,
        test: &mut impl KernelTest,
        head_dim: usize,
        [sections, half]: [usize; 2],
        has_norm: bool,
    ) {
        let Self { count: rows, width, ref shape, ref x, .. } = *self;
        let weight = test.sample(head_dim, 1.0);
        let angles = [(); 2].map(|()| test.sample(rows * sections * half, 1.0));
        let copied = Heads {
            rows,
            width,
            first_col: 0,
            count: 1,
            head_dim,
            norm_weight: None,
            eps: 1e-2,
            angles: None,
            sections,
        };
        let first_col = if width > head_dim { head_dim } else { 0 };
        let count = (width - first_col) / head_dim;
        let heads = Heads {
            first_col,
            count,
            norm_weight: has_norm.then_some(&weight),
            angles: Some(angles.each_ref()),
            ..copied
        };
        let [host, host_copied] = [&heads, &copied].map(|heads| heads.map(|sample| &sample[..]));
        let lens = [rows * heads.columns().len(), rows * head_dim];
        let reversed = Sample::new((0..rows as u32).rev().collect());
        test.check(
            Case::writing("prepare_heads_forward", shape).on_cpu("prepare_heads", 1e-5, traffic(2, x.len())),
            lens,
            |cpu, [out, copy]| {
                on_host!(cpu, prepare_heads(host, x, None, out));
                on_host!(cpu, prepare_heads(host_copied, x, Some(&reversed), copy));
            },
            #[cfg(feature = "cuda")]
            |gpu, [out, copy]| {
                gpu.prepare_heads(vec![
                    HeadsForward { heads: heads.on(gpu)?, x: x.on(gpu)?, to: None, out },
                    HeadsForward { heads: copied.on(gpu)?, x: x.on(gpu)?, to: Some(reversed.on(gpu)?), out: copy },
                ])
            },
        );

        let [dy, d_copy] = lens.map(|len| test.activations(len, 1.0));
        let jobs = [(heads, &dy), (copied, &d_copy)];
        let jobs = &jobs[..if first_col > 0 { 2 } else { 1 }];
        let name = "prepare_heads_backward";
        test.check(
            Case::adding(name, shape).on_cpu(name, 1e-5, traffic(4, x.len())),
            [x.len()],
            |cpu, [dx]| {
                for (heads, dy) in jobs {
                    on_host!(cpu, prepare_heads_backward(heads.map(|sample| &sample[..]), Some(x), dy, dx));
                }
            },
            #[cfg(feature = "cuda")]
            |gpu, [dx]| {
                let jobs = jobs.iter().map(|&(heads, dy)| {
                    let x = heads.norm_weight.map(|_| x.on(gpu)).transpose()?;
                    Ok(HeadsBackward { heads: heads.on(gpu)?, x, dy: dy.on(gpu)?, dx: dx.alias() })
                });
                gpu.prepare_heads_backward(jobs.collect::<cuda::Result<_>>()?)
            },
        );
    }

    pub(super) fn dropout(&self, test: &mut impl KernelTest) {
        let Self { count, shape, x, .. } = self;
        let probability = 0.3;
        let module_key = test.random().keys(1)[0];
        let row_keys = Sample::new(test.random().keys(*count));
        let host = Dropout { probability, module_key, row_keys: &row_keys };
        let case = Case::adding("dropout", shape).on_cpu("dropout", 0.0, traffic(3, x.len()));
        check!(test, case, [x.len()], |[out]| dropout(host, x, out), |gpu, [out]| {
            gpu.dropout(cuda::Dropout { probability, module_key, row_keys: row_keys.on(gpu)? }, x.on(gpu)?, out)
        });
    }

    /// The gradient's norm and AdamW. Each row of `x` is the gradient of one tensor.
    pub(super) fn optimizer(&self, test: &mut impl KernelTest) {
        let Self { count, width, ref shape, ref x, ref dy } = *self;
        let spans = Vec::from_iter((0..count).map(|row| row * width..(row + 1) * width));
        #[cfg(feature = "cuda")]
        let gradients = |gpu: &_| x.on(gpu).map(|x| Vec::from_iter(spans.iter().map(|span| x.slice(span.clone()))));
        test.check(
            Case::writing("partial_squares", shape).on_cpu("sum_of_squares", 1e-6, traffic(1, x.len())),
            [1],
            |cpu, [sum]| sum[0] = on_host!(cpu, sum_of_squares(x)) as f32,
            #[cfg(feature = "cuda")]
            |gpu, [sum]| added_to_total(gpu, sum, |total| gpu.sum_of_squares(&gradients(gpu)?, total)),
        );

        // The step is as large as the weights, so that an error in the step is not lost beside them.
        let update = |row| AdamW { learning_rate: 0.5, weight_decay: 0.1, step: 3 + row % 4 };
        let clipping = Clipping { squares: 4.0, max_norm: 1.4 };
        let second_moments = Sample::new(dy.iter().map(|first| 0.01 * first * first + 1e-3).collect());
        let start = [&test.sample(x.len(), 1.0), dy, &second_moments];
        test.check(
            Case::writing("adamw", shape).on_cpu("adamw", 1e-6, traffic(7, x.len())),
            [x.len(); 3],
            |cpu, mut state| {
                state.iter_mut().zip(start).for_each(|(values, start)| values.copy_from_slice(start));
                for (row, span) in spans.iter().enumerate() {
                    let [weights, first, second] = state.each_mut().map(|all| &mut all[span.clone()]);
                    on_host!(cpu, adamw(update(row), clipping, &x[span.clone()], weights, [first, second]));
                }
            },
            #[cfg(feature = "cuda")]
            |gpu, mut state| {
                for (values, start) in state.iter_mut().zip(start) {
                    gpu.copy(start.on(gpu)?, values.reborrow())?;
                }
                let parameters = gradients(gpu)?.into_iter().enumerate().map(|(row, gradient)| {
                    let [weights, first, second] = state.each_ref().map(|all| all.alias().slice(spans[row].clone()));
                    Parameter { update: update(row), gradient, weights, moments: [first, second] }
                });
                gpu.adamw(parameters.collect(), gpu.upload(&[clipping.squares])?.view(), clipping.max_norm)
            },
        );
    }
}

fn backward(kernel: &str) -> String {
    format!("{kernel}_backward")
}

pub(super) fn random_cross_entropy(test: &mut impl KernelTest, rows: usize, width: usize) {
    // The logits lie far enough apart that the likeliest of many columns have a probability worth comparing.
    let logits = test.sample(rows * width, 12.0);
    let labels = Sample::new((0..rows).map(|_| test.random().bits() % width as u32).collect());
    cross_entropy(test, &logits, &labels, None);
    cross_entropy(test, &logits, &labels, Some(8.0));

    // Each row's largest logit occurs twice.
    let mut logits = logits.to_vec();
    for (row, &label) in logits.chunks_mut(width).zip(labels.iter()) {
        row[label as usize] = 12.0;
        row[(label as usize + width / 2) % width] = 12.0;
    }
    let logits = &Sample::new(logits);
    let case = Case::writing("most_likely", &format!("{rows} x {width}")).on_cpu(
        "most_likely",
        1e-6,
        traffic(1, logits.len()),
    );
    check!(test, Case { tolerance: 2e-6, ..case }, [rows; 2], |[columns, logprobs]| most_likely(
        logits, columns, logprobs
    ));
}

pub(super) fn cross_entropy(test: &mut impl KernelTest, logits: &Sample, labels: &Sample<u32>, soft_cap: Option<f32>) {
    let shape = format!("{} x {}", labels.len(), logits.len() / labels.len());
    // A capped logit is itself rounded, to about 2e-7 of the cap.
    let (name, tolerance) = soft_cap.map_or(("cross_entropy", 1e-6), |_| ("capped_cross_entropy", 4e-6));
    test.check(
        Case::writing("cross_entropy", &shape).on_cpu(name, tolerance, traffic(2, logits.len())),
        [logits.len(), labels.len()],
        |cpu, [gradient, losses]| {
            gradient.copy_from_slice(logits);
            let exact = on_host!(cpu, cross_entropy(gradient, labels, soft_cap));
            losses.iter_mut().zip(exact).for_each(|(loss, exact)| *loss = exact as f32);
        },
        #[cfg(feature = "cuda")]
        |gpu, [mut gradient, losses]| {
            gpu.copy(logits.on(gpu)?, gradient.reborrow())?;
            let mut exact = gpu.upload(&vec![f64::NAN; labels.len()])?;
            gpu.cross_entropy(gradient, labels.on(gpu)?, soft_cap, exact.view_mut().blank())?;
            let rounded = Vec::from_iter(gpu.download(exact.view())?.into_iter().map(|loss| loss as f32));
            gpu.copy(gpu.upload(&rounded)?.view(), losses)
        },
    );
}
