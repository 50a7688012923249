//! One instruction set's kernels against their references, on odd shapes that fit the cache.

use std::time::{Duration, Instant};

use half::{bf16, f16};
use vlft_data::random;
use vlft_kernels::format::{Sample, nf4};
use vlft_kernels::{
    Activation, AdamW, Attention, AttentionGradients, AttentionInputs, Cpu, DeltaHeads, DeltaInputs, DeltaNet, Dropout,
    Dtype, Elements, Grouping, Matrix, Norm, Rotation, Segment, reference,
};

use super::{Kernel, TestedDevice};

const ROWS: usize = 99;
const WIDTH: usize = 202;
const LEN: usize = ROWS * WIDTH;
/// Each kernel is repeated for this long.
const TIMED: Duration = Duration::from_millis(5);

struct KernelTest {
    cpu: Cpu,
    kernels: Vec<Kernel>,
}

/// The work of one call: its FLOPs, or else the values that it reads and writes.
#[derive(Clone, Copy)]
enum Work {
    Flops(usize),
    Values(usize),
}

pub(super) fn examine(cpu: Cpu) -> TestedDevice {
    let mut test = KernelTest { cpu, kernels: Vec::new() };
    test.products();
    test.attention();
    test.delta_net();
    test.rowwise();
    test.training();
    TestedDevice { name: format!("cpu ({})", cpu.name()), kernels: test.kernels, modules: Default::default() }
}

fn noise(len: usize, key: u64) -> Vec<f32> {
    (0..len).map(|index| random::uniform(key, index)).collect()
}

/// Relative to the largest expected value, and infinite if either side has a NaN.
fn relative_error(got: &[f32], want: &[f32]) -> f64 {
    let distances = got.iter().zip(want).map(|(got, want)| (got - want).abs());
    let worst = distances.map(|apart| if apart.is_nan() { f32::INFINITY } else { apart }).fold(0.0, f32::max);
    f64::from(worst / want.iter().fold(f32::MIN_POSITIVE, |largest, value| value.abs().max(largest)))
}

fn thirds(all: &mut [f32]) -> [&mut [f32]; 3] {
    let (first, rest) = all.split_at_mut(all.len() / 3);
    let (second, third) = rest.split_at_mut(first.len());
    [first, second, third]
}

/// Checks a kernel whose reference has its name and arguments. `$out` names the output among them.
macro_rules! check {
    ($test:ident, $name:expr, $len:expr, $work:expr, |$out:ident| $kernel:ident($($argument:expr),*)) => {{
        let cpu = $test.cpu;
        let plain = |$out: &mut [f32]| reference::$kernel($($argument),*);
        $test.check($name, 1e-5, $len, $work, plain, |$out| cpu.$kernel($($argument),*))
    }};
}

impl KernelTest {
    /// Both sides start from `len` zeros.
    fn check(
        &mut self,
        name: &str,
        tolerance: f64,
        len: usize,
        work: Work,
        plain: impl Fn(&mut [f32]),
        tuned: impl Fn(&mut [f32]),
    ) {
        let mut want = vec![0.0; len];
        let mut got = vec![0.0; len];
        plain(&mut want);
        tuned(&mut got);
        let error = relative_error(&got, &want);
        let start = Instant::now();
        let mut calls = 0;
        while calls == 0 || start.elapsed() < TIMED {
            tuned(&mut got);
            calls += 1;
        }
        let rate = |count: usize| Some((count * calls) as f64 / start.elapsed().as_secs_f64());
        let (flops_per_second, bytes_per_second) = match work {
            Work::Flops(flops) => (rate(flops), None),
            Work::Values(values) => (None, rate(values * size_of::<f32>())),
        };
        let fault = (error > tolerance).then(|| format!("its error is {error:.1e}, above {tolerance:.1e}"));
        let name = name.to_owned();
        let shape = Some(format!("{ROWS} rows"));
        let share_of_cublas = None;
        self.kernels.push(Kernel {
            name,
            error,
            tolerance,
            fault,
            shape,
            flops_per_second,
            bytes_per_second,
            share_of_cublas,
        });
    }

    fn products(&mut self) {
        const SIDE: usize = 192;
        let x = noise(ROWS * SIDE, 1);
        let values = noise(SIDE * SIDE, 2);
        let scales = noise(SIDE * SIDE / nf4::BLOCK, 3);
        let brain: Vec<_> = values.iter().map(|&value| bf16::from_f32(value)).collect();
        let half: Vec<_> = values.iter().map(|&value| f16::from_f32(value)).collect();
        // Any byte but FP8's two NaNs.
        let codes: Vec<_> =
            values.iter().map(|value| (value.abs() * 126.0) as u8 | u8::from(*value < 0.0) << 7).collect();
        let formats = [
            ("f32", Elements::F32(&values)),
            ("bf16", Elements::Bf16(&brain)),
            ("f16", Elements::F16(&half)),
            ("fp8", Elements::Fp8 { codes: &codes, scales: &scales[..4], block: [128, 128] }),
            ("nf4", Elements::Nf4 { codes: &codes[..codes.len() / 2], scales: &scales }),
        ];
        let plain = Grouping::default();
        let work = Work::Flops(2 * ROWS * SIDE * SIDE);
        let grouped = Sample::of_each_kind(32, [SIDE, SIDE], SIDE / 2);
        let grouped = grouped.iter().map(|(name, sample)| (*name, sample.elements()));
        for (format, elements) in formats.into_iter().chain(grouped) {
            let stored = Matrix::new(elements, SIDE, SIDE);
            for (dtype, type_name) in [(Dtype::F32, "f32"), (Dtype::Bf16, "bf16")] {
                for (matrix, side) in [(stored, 'n'), (stored.t(), 't')] {
                    let name = format!("matmul_{format}_{side} in {type_name}");
                    check!(self, &name, ROWS * SIDE, work, |out| matmul(&x, &[matrix], plain, dtype, out));
                }
            }
        }
        let narrow = noise(ROWS * 16, 4);
        let work = Work::Flops(2 * ROWS * 16 * SIDE);
        check!(self, "outer_products", 16 * SIDE, work, |out| outer_products(&narrow, 16, &x, plain, out));
    }

    fn attention(&mut self) {
        let cpu = self.cpu;
        let heads = 2;
        let head_dim = 72;
        let segments = vec![Segment::whole(ROWS)];
        let problem = Attention { heads, kv_heads: heads, head_dim, causal: true, segments };
        let len = ROWS * heads * head_dim;
        let [q, k, v, d_out] = [1, 2, 3, 4].map(|key| noise(len, key));
        let inputs = AttentionInputs { q: &q, k: &k, v: &v };
        let products = |count| Work::Flops(count * ROWS * len);
        let mut out = vec![0.0; len];
        let mut logsumexp = vec![0.0; ROWS * heads];
        reference::attention(&problem, inputs, &mut out, &mut logsumexp);
        for (dtype, type_name, tolerance) in [(Dtype::F32, "f32", 1e-5), (Dtype::Bf16, "bf16", 1e-2)] {
            let plain = |want: &mut [f32]| want.copy_from_slice(&out);
            self.check(&format!("attention in {type_name}"), tolerance, len, products(2), plain, |out| {
                cpu.attention(&problem, inputs, dtype, out, &mut vec![0.0; ROWS * heads]);
            });
            let plain = |all: &mut [f32]| {
                let [q, k, v] = thirds(all);
                reference::attention_backward(&problem, inputs, &d_out, AttentionGradients { q, k, v });
            };
            self.check(&format!("attention_backward in {type_name}"), tolerance, 3 * len, products(5), plain, |all| {
                let [q, k, v] = thirds(all);
                let saved = [&out[..], &logsumexp, &d_out];
                cpu.attention_backward(&problem, inputs, dtype, saved, AttentionGradients { q, k, v });
            });
        }
    }

    fn delta_net(&mut self) {
        let cpu = self.cpu;
        let heads = DeltaHeads { key_heads: 1, value_heads: 2, key_dim: 20, value_dim: 18, taps: 4 };
        let problem = DeltaNet { heads, lengths: vec![ROWS] };
        let len = ROWS * heads.channels();
        let outputs = ROWS * heads.outputs();
        let values = DeltaInputs {
            qkv: noise(len, 1),
            steps: noise(2 * ROWS, 2),
            strengths: noise(2 * ROWS, 3),
            filters: noise(heads.channels() * heads.taps, 4),
            log_rates: vec![-4.0, 0.0],
            step_biases: noise(2, 5),
        };
        let inputs = values.map(Vec::as_slice);
        let d_out = noise(outputs, 6);
        let work = |passes: usize| Work::Flops(passes * 6 * outputs * heads.key_dim);
        check!(self, "delta_net", outputs, work(1), |out| delta_net(&problem, inputs, None, out));
        fn gradients(all: &mut [f32]) -> [&mut [f32]; 3] {
            let (qkv, gates) = all.split_at_mut(all.len() - 4 * ROWS);
            let (steps, strengths) = gates.split_at_mut(2 * ROWS);
            [qkv, steps, strengths]
        }
        let plain = |all: &mut [f32]| reference::delta_net_backward(&problem, inputs, &d_out, gradients(all));
        self.check("delta_net_backward", 1e-5, len + 4 * ROWS, work(2), plain, |all| {
            cpu.delta_net_backward(&problem, inputs, &d_out, gradients(all));
        });
    }

    fn rowwise(&mut self) {
        let cpu = self.cpu;
        let [x, dy] = [1, 2].map(|key| noise(LEN, key));
        let [gain, bias] = [3, 4].map(|key| noise(WIDTH, key));
        let forward = Work::Values(2 * LEN);
        let backward = Work::Values(4 * LEN);
        for (name, bias) in [("rms_norm", None), ("layer_norm", Some(&bias[..]))] {
            let kind = Norm { gain: &gain, bias, eps: 1e-6 };
            check!(self, name, LEN, forward, |out| norm(kind, &x, out));
            check!(self, &format!("{name}_backward"), LEN, backward, |dx| norm_backward(kind, &x, &dy, dx));
        }
        for (name, kind) in
            [("silu", Activation::Silu), ("gelu", Activation::Gelu), ("gelu_tanh", Activation::GeluTanh)]
        {
            check!(self, name, LEN, forward, |out| activate(kind, &x, out));
            check!(self, &format!("{name}_backward"), LEN, backward, |dx| activate_backward(kind, &x, &dy, dx));
        }
        let times = |out: &mut [f32], factors: &[f32]| out.iter_mut().zip(factors).for_each(|(out, by)| *out *= by);
        let plain = |out: &mut [f32]| {
            reference::activate(Activation::Silu, &x, out);
            times(out, &dy);
        };
        self.check("glu", 1e-5, LEN, backward, plain, |out| cpu.glu(Activation::Silu, &x, &dy, out));
        let plain = |out: &mut [f32]| {
            reference::activate_backward(Activation::Silu, &x, &dy, out);
            times(out, &dy);
        };
        self.check("glu_backward", 1e-5, LEN, backward, plain, |out| {
            cpu.glu_gate_backward(Activation::Silu, &x, &dy, &dy, out)
        });

        let weights = &gain[..ROWS];
        let half = &dy[..LEN / 2];
        check!(self, "weighted_swiglu", LEN / 2, forward, |out| weighted_swiglu(&x, weights, out));
        let plain = |all: &mut [f32]| {
            let (dx, dw) = all.split_at_mut(LEN);
            reference::weighted_swiglu_backward(&x, weights, half, dx, dw);
        };
        self.check("weighted_swiglu_backward", 1e-5, LEN + ROWS, backward, plain, |all| {
            let (dx, dw) = all.split_at_mut(LEN);
            cpu.weighted_swiglu_backward(&x, weights, half, dx, dw);
        });
        let rotation = Rotation { cos: half, sin: &dy[LEN / 2..], pairs: WIDTH / 2, head_dim: WIDTH, inverse: false };
        check!(self, "rotate", LEN, backward, |out| rotate(rotation, &x, out));
        let mask = Dropout { probability: 0.3, module_key: 5, row_keys: &Vec::from_iter(0..ROWS as u64) };
        check!(self, "dropout", LEN, forward, |out| dropout(mask, &x, out));
    }

    fn training(&mut self) {
        const TOP_K: usize = 8;
        let cpu = self.cpu;
        let x = noise(LEN, 1);
        let work = Work::Values(2 * LEN);
        let (choices, weights) = reference::route(&x, WIDTH, TOP_K);
        let spread = |(choices, weights): (Vec<u32>, Vec<f32>), out: &mut [f32]| {
            (0..choices.len()).for_each(|at| out[at / TOP_K * WIDTH + choices[at] as usize] = weights[at]);
        };
        let plain = |out: &mut [f32]| spread((choices.clone(), weights.clone()), out);
        self.check("route", 1e-5, LEN, work, plain, |out| spread(cpu.route(&x, WIDTH, TOP_K), out));
        let d_weights = &x[..weights.len()];
        check!(self, "route_backward", LEN, work, |out| route_backward(&choices, &weights, d_weights, TOP_K, out));

        // The gradient, and then the mean loss.
        let with_loss = |out: &mut [f32], kernel: &dyn Fn(&mut [f32], &[u32]) -> f64| {
            out[..LEN].copy_from_slice(&x);
            out[LEN] = kernel(&mut out[..LEN], &choices[..ROWS]) as f32 / ROWS as f32;
        };
        let plain = |out: &mut [f32]| with_loss(out, &reference::cross_entropy);
        self.check("cross_entropy", 1e-5, LEN + 1, work, plain, |out| {
            with_loss(out, &|logits, labels| cpu.cross_entropy(logits, labels));
        });
        let update = AdamW { learning_rate: 0.5, weight_decay: 0.1, step: 3, gradient_scale: 0.7 };
        let plain = |all: &mut [f32]| {
            let [weights, first, second] = thirds(all);
            reference::adamw(update, &x, weights, [first, second]);
        };
        self.check("adamw", 1e-5, 3 * LEN, Work::Values(7 * LEN), plain, |all| {
            let [weights, first, second] = thirds(all);
            cpu.adamw(update, &x, weights, [first, second]);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_value_or_a_nan_is_a_fault() {
        let mut test = KernelTest { cpu: Cpu::fastest(), kernels: Vec::new() };
        for value in [1.0, 1.001, f32::NAN] {
            test.check(
                "fill",
                1e-5,
                3,
                Work::Values(3),
                |out| out.fill(1.0),
                |out| out.copy_from_slice(&[1.0, value, 1.0]),
            );
        }
        assert_eq!(Vec::from_iter(test.kernels.iter().map(|kernel| kernel.fault.is_some())), [false, true, true]);
    }
}
