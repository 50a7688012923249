//! Every kernel, on every instruction set that this CPU has, against its reference, on odd shapes.

use half::{bf16, f16};

use crate::format::affine::Coding;
use crate::format::{Sample, nf4};
use crate::*;

const DTYPES: [Dtype; 2] = [Dtype::F32, Dtype::Bf16];

/// Uniform in [-1, 1).
fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(|_| next()).collect()
}

fn scaled(values: Vec<f32>, by: f32) -> Vec<f32> {
    values.into_iter().map(|value| value * by).collect()
}

/// The error is relative to the largest expected value. A NaN on either side fails.
#[track_caller]
fn assert_close(got: &[f32], want: &[f32], tolerance: f32, case: &str) {
    assert_eq!(got.len(), want.len(), "{case}");
    let size = want.iter().fold(0f32, |size, value| size.max(value.abs()));
    assert!(size > 0.0, "{case}: nothing to compare");
    for (i, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= tolerance * size, "{case}: [{i}] is {got}, not {want}");
    }
}

/// Starts both sides from the same non-zero output, so that adding and overwriting cannot be confused.
#[track_caller]
fn compare(len: usize, tolerance: f32, case: &str, plain: impl Fn(&mut [f32]), tuned: impl Fn(Cpu, &mut [f32])) {
    let mut want = random(len, 99);
    plain(&mut want);
    for cpu in Cpu::available() {
        let mut got = random(len, 99);
        tuned(cpu, &mut got);
        assert_close(&got, &want, tolerance, &format!("{case} on {cpu:?}"));
    }
}

fn with_each_format(rows: usize, cols: usize, mut test: impl FnMut(&str, Matrix)) {
    let values = random(rows * cols, 1);
    let brain: Vec<_> = values.iter().map(|&value| bf16::from_f32(value)).collect();
    let half: Vec<_> = values.iter().map(|&value| f16::from_f32(value)).collect();
    let fp8: Vec<_> =
        values.iter().map(|value| ((value.abs() * 127.0) as u8).min(126) | u8::from(*value < 0.0) << 7).collect();
    let fp8_scales = scaled(random(rows.div_ceil(7) * cols.div_ceil(48), 2), 0.01);
    let blocks = values.len().div_ceil(nf4::BLOCK);
    let (mut codes, mut scales) = (vec![0; blocks * nf4::BLOCK_BYTES], vec![0.0; blocks]);
    Cpu::fastest().quantize_nf4(&values, &mut codes, &mut scales);
    for (name, elements) in [
        ("f32", Elements::F32(&values)),
        ("bf16", Elements::Bf16(&brain)),
        ("f16", Elements::F16(&half)),
        ("fp8", Elements::Fp8 { codes: &fp8, scales: &fp8_scales, block: [7, 48] }),
        ("nf4", Elements::Nf4 { codes: &codes, scales: &scales }),
    ] {
        test(name, Matrix::new(elements, rows, cols));
    }
    for (name, sample) in Sample::of_each_kind(32, [rows, cols], 5) {
        test(name, Matrix::new(sample.elements(), rows, cols));
    }
}

#[test]
fn any_window_of_a_grouped_layout_unpacks_exactly() {
    let shape @ [rows, cols] = [5, 1104];
    let mut samples = vec![Sample::fp4(shape)];
    for coding in [Coding::ZeroPoint, Coding::Bf16Bias, Coding::F16Bias, Coding::WideZeroPoint, Coding::WideBias] {
        for (bits, group) in [4, 8].into_iter().flat_map(|bits| [8, 16, 32, 48, 128, cols].map(|group| (bits, group))) {
            samples
                .extend([Sample::affine(bits, group, coding, shape), Sample::shuffled(bits, group, coding, shape, 2)]);
        }
    }
    for (index, sample) in samples.iter().enumerate() {
        for window in [0..cols, 3..9, 5..300, 144..160, 1090..cols] {
            let (matrix, len) = (Matrix::new(sample.elements(), rows, cols).slice_cols(window.clone()), window.len());
            let want: Vec<_> = (0..rows * len).map(|at| matrix.get(at / len, at % len)).collect();
            for cpu in Cpu::available() {
                let mut got = vec![f32::NAN; want.len()];
                cpu.unpack(matrix, &mut got);
                assert_close(&got, &want, 0.0, &format!("sample {index}, columns {window:?} on {cpu:?}"));
            }
        }
    }
}

#[track_caller]
fn compare_matmul(x: &[f32], matrices: &[Matrix], grouping: Grouping, out_rows: usize, case: &str) {
    for dtype in DTYPES {
        compare(
            out_rows * matrices[0].cols(),
            2e-6,
            &format!("{case} in {dtype:?}"),
            |out| reference::matmul(x, matrices, grouping, dtype, out),
            |cpu, out| cpu.matmul(x, matrices, grouping, dtype, out),
        );
    }
}

#[test]
fn matmul_in_every_format_and_orientation() {
    for (rows, stored_rows, stored_cols) in
        [(1, 1, 1), (7, 17, 3), (13, 65, 128), (5, 277, 803), (3, 277, 803), (200, 33, 49)]
    {
        with_each_format(stored_rows, stored_cols, |format, stored| {
            for matrix in [stored, stored.t()] {
                let case = format!("{format} {rows} x {} x {}", matrix.rows(), matrix.cols());
                compare_matmul(&random(rows * matrix.rows(), 3), &[matrix], Grouping::default(), rows, &case);
            }
        });
    }
}

const OFFSETS: [usize; 5] = [0, 9, 9, 10, 29];

fn token_of_each_row() -> Vec<u32> {
    (0..29).map(|row| row * 7 % 19).collect()
}

#[test]
fn grouped_matmul_gathers_and_scatters() {
    let tokens = token_of_each_row();
    let gathering = Grouping { offsets: Some(&OFFSETS), gather: Some(&tokens), scatter: None };
    with_each_format(4 * 35, 131, |format, stack| {
        let forward: Vec<_> = (0..4).map(|expert| stack.slice_rows(expert * 35..(expert + 1) * 35).t()).collect();
        let backward: Vec<_> = forward.iter().map(|matrix| matrix.t()).collect();
        compare_matmul(&random(19 * 131, 3), &forward, gathering, 29, format);
        compare_matmul(&random(29 * 35, 4), &backward, gathering.reversed(), 19, format);
    });
}

#[test]
fn matmul_does_not_depend_on_the_thread_count() {
    let (x, weights) = (random(401 * 900, 1), random(900 * 333, 2));
    let product = |threads| {
        let mut out = vec![0.0; 401 * 333];
        let matrices = [Matrix::dense(&weights, 900).t()];
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| Cpu::fastest().matmul(&x, &matrices, Grouping::default(), Dtype::F32, &mut out));
        out
    };
    assert!(product(1) == product(7));
}

#[test]
fn outer_products() {
    let tokens = token_of_each_row();
    let grouped = Grouping { offsets: Some(&OFFSETS), gather: Some(&tokens), scatter: None };
    for (grouping, groups, rows, wide_rows) in [(Grouping::default(), 1, 431, 431), (grouped, 4, 29, 19)] {
        let (narrow, wide) = (random(rows * 5, 1), random(wide_rows * 301, 2));
        compare(
            groups * 5 * 301,
            2e-6,
            "outer products",
            |out| reference::outer_products(&narrow, 5, &wide, grouping, out),
            |cpu, out| cpu.outer_products(&narrow, 5, &wide, grouping, out),
        );
    }
}

#[test]
fn unpack_gives_the_exact_values() {
    with_each_format(71, 203, |format, stored| {
        for matrix in [stored, stored.t(), stored.slice_rows(3..40).slice_cols(50..199)] {
            let cols = matrix.cols();
            let plain = |out: &mut [f32]| (0..out.len()).for_each(|at| out[at] = matrix.get(at / cols, at % cols));
            compare(matrix.rows() * cols, 0.0, format, plain, |cpu, out| cpu.unpack(matrix, out));
        }
    });
}

#[test]
fn nf4_picks_the_nearest_level() {
    let values = random(64 * 5 + 9, 1);
    for cpu in Cpu::available() {
        let (mut codes, mut scales) = (vec![0; 6 * nf4::BLOCK_BYTES], vec![0.0; 6]);
        cpu.quantize_nf4(&values, &mut codes, &mut scales);
        for (at, value) in values.iter().enumerate() {
            let scale = values.chunks(64).nth(at / 64).unwrap().iter().fold(0f32, |a, b| a.max(b.abs()));
            let levels = nf4::LEVELS.map(|level| level * scale);
            let nearest = levels.into_iter().min_by(|a, b| (a - value).abs().total_cmp(&(b - value).abs()));
            assert_eq!(Some(nf4::value(&codes, &scales, at)), nearest, "{cpu:?}");
        }
    }
}

#[test]
fn cached_attention() {
    let spans = [40, 131, 0, 1, 3, 33];
    for (heads, kv_heads, head_dim) in [(6, 2, 9), (2, 2, 72)] {
        let (problem, q) =
            (CachedAttention { heads, kv_heads, head_dim }, scaled(random(3 * heads * head_dim, 1), 3.0));
        let [k, v] = [2, 3].map(|seed| random(180 * kv_heads * head_dim, seed));
        let inputs = AttentionInputs { q: &q, k: &k, v: &v };
        let plain = |out: &mut [f32]| reference::cached_attention(problem, &spans, inputs, out);
        compare(q.len(), 2e-6, "cached", plain, |cpu, out| cpu.cached_attention(problem, &spans, inputs, out));
    }
}

#[test]
fn attention_forward_and_backward() {
    let ragged = vec![Segment::whole(1), Segment { queries: 101, keys: 131 }, Segment::whole(7)];
    let long = vec![Segment { queries: 9, keys: 803 }];
    for (heads, kv_heads, head_dim, segments) in [(6, 2, 9, &ragged), (2, 2, 72, &ragged), (2, 1, 128, &long)] {
        for causal in [false, true] {
            let problem = Attention { heads, kv_heads, head_dim, causal, segments: segments.clone() };
            let queries = heads * segments.iter().map(|segment| segment.queries).sum::<usize>();
            let keys = kv_heads * segments.iter().map(|segment| segment.keys).sum::<usize>();
            let (q_len, k_len) = (queries * head_dim, keys * head_dim);
            let (q, k, v, d_out) =
                (scaled(random(q_len, 1), 4.0), random(k_len, 2), random(k_len, 3), random(q_len, 4));
            let inputs = AttentionInputs { q: &q, k: &k, v: &v };
            fn split(all: &mut [f32], q_len: usize) -> AttentionGradients<'_> {
                let (q, rest) = all.split_at_mut(q_len);
                let (k, v) = rest.split_at_mut(rest.len() / 2);
                AttentionGradients { q, k, v }
            }
            let (mut out, mut log_sums) = (vec![0.0; q_len], vec![0.0; queries]);
            reference::attention(&problem, inputs, &mut out, &mut log_sums);
            for (dtype, tolerance) in [(Dtype::F32, 1e-5), (Dtype::Bf16, 1e-2)] {
                let case = format!("{problem:?} in {dtype:?}");
                for cpu in Cpu::available() {
                    let (mut got, mut got_sums) = (vec![f32::NAN; q_len], vec![f32::NAN; queries]);
                    cpu.attention(&problem, inputs, dtype, &mut got, &mut got_sums);
                    assert_close(&got, &out, tolerance, &case);
                    assert_close(&got_sums, &log_sums, tolerance, &case);
                }
                compare(
                    q_len + 2 * k_len,
                    tolerance,
                    &case,
                    |all| reference::attention_backward(&problem, inputs, &d_out, split(all, q_len)),
                    |cpu, all| {
                        cpu.attention_backward(&problem, inputs, dtype, [&out, &log_sums, &d_out], split(all, q_len))
                    },
                );
            }
        }
    }
}

#[test]
fn norms() {
    for width in [3, 37, 1153] {
        let (gain, bias, dy) = (random(width, 1), random(width, 2), random(41 * width, 3));
        let x: Vec<_> = random(41 * width, 4).iter().map(|x| 3.0 * x + 1.0).collect();
        for bias in [None, Some(&bias[..])] {
            let norm = Norm { gain: &gain, bias, eps: 1e-3 };
            compare(x.len(), 1e-5, "norm", |out| reference::norm(norm, &x, out), |cpu, out| cpu.norm(norm, &x, out));
            let plain = |dx: &mut [f32]| reference::norm_backward(norm, &x, &dy, dx);
            compare(x.len(), 1e-5, "norm backward", plain, |cpu, dx| cpu.norm_backward(norm, &x, &dy, dx));
        }
    }
}

#[test]
fn activations() {
    for range in [3.0, 200.0] {
        let (x, dy) = (scaled(random(40_001, 1), range), random(40_001, 2));
        for kind in [Activation::Silu, Activation::Gelu, Activation::GeluTanh] {
            let case = format!("{kind:?}");
            compare(
                x.len(),
                1e-6,
                &case,
                |out| reference::activate(kind, &x, out),
                |cpu, out| cpu.activate(kind, &x, out),
            );
            let plain = |dx: &mut [f32]| reference::activate_backward(kind, &x, &dy, dx);
            compare(x.len(), 2e-6, &case, plain, |cpu, dx| cpu.activate_backward(kind, &x, &dy, dx));
        }
    }
}

#[test]
fn gated_activations() {
    let (gate, up, dy) = (scaled(random(777, 1), 6.0), random(777, 2), random(777, 3));
    let plain = |out: &mut [f32]| {
        let mut silu = vec![0.0; 777];
        reference::activate(Activation::Silu, &gate, &mut silu);
        (0..777).for_each(|i| out[i] += silu[i] * up[i]);
    };
    compare(777, 1e-6, "swiglu", plain, |cpu, out| cpu.swiglu(&gate, &up, out));
    let through_up: Vec<_> = dy.iter().zip(&up).map(|(dy, up)| dy * up).collect();
    let plain = |out: &mut [f32]| reference::activate_backward(Activation::Silu, &gate, &through_up, out);
    compare(777, 1e-6, "swiglu backward", plain, |cpu, out| cpu.swiglu_gate_backward(&gate, &up, &dy, out));

    let (gate_up, weights) = (scaled(random(2 * 777, 4), 4.0), random(21, 5));
    let plain = |out: &mut [f32]| reference::weighted_swiglu(&gate_up, &weights, out);
    compare(777, 1e-6, "weighted", plain, |cpu, out| cpu.weighted_swiglu(&gate_up, &weights, out));
    compare(
        2 * 777 + 21,
        1e-6,
        "weighted backward",
        |all| {
            let (d_gate_up, d_weights) = all.split_at_mut(2 * 777);
            reference::weighted_swiglu_backward(&gate_up, &weights, &dy, d_gate_up, d_weights);
        },
        |cpu, all| {
            let (d_gate_up, d_weights) = all.split_at_mut(2 * 777);
            cpu.weighted_swiglu_backward(&gate_up, &weights, &dy, d_gate_up, d_weights);
        },
    );
}

#[test]
fn rotation() {
    for (pairs, head_dim, inverse) in [(36, 72, false), (5, 10, true), (3, 17, false)] {
        let (cos, sin, x) = (random(11 * pairs, 1), random(11 * pairs, 2), random(11 * 3 * head_dim, 3));
        let turn = Rotation { cos: &cos, sin: &sin, pairs, head_dim, inverse };
        compare(x.len(), 1e-6, "rope", |out| reference::rotate(turn, &x, out), |cpu, out| cpu.rotate(turn, &x, out));
    }
}

#[test]
fn cross_entropy() {
    let (logits, labels) = (scaled(random(3 * 1001, 1), 50.0), [0, 1000, 517]);
    let mut want = logits.clone();
    let loss = reference::cross_entropy(&mut want, &labels);
    for cpu in Cpu::available() {
        let mut got = logits.clone();
        assert!((cpu.cross_entropy(&mut got, &labels) / loss - 1.0).abs() < 1e-6);
        assert_close(&got, &want, 1e-6, "cross-entropy");
    }
}

#[test]
fn a_nan_reaches_the_loss() {
    for cpu in Cpu::available() {
        for dtype in DTYPES {
            let (mut x, weights, mut logits) = (random(70, 1), random(70 * 50, 2), vec![0.0; 50]);
            x[69] = f32::from_bits(u32::MAX);
            cpu.matmul(&x, &[Matrix::dense(&weights, 50)], Grouping::default(), dtype, &mut logits);
            assert!(logits.iter().all(|logit| logit.is_nan()));
        }
        let mut logits = random(50, 3);
        logits[7] = f32::NAN;
        assert!(cpu.cross_entropy(&mut logits, &[0]).is_nan());
    }
}

#[test]
fn routing() {
    for (experts, top_k) in [(13, 3), (4, 4), (5, 1)] {
        // Coarse logits, so that there are ties.
        let logits: Vec<_> = random(131 * experts, 1).iter().map(|logit| (logit * 8.0).round() / 2.0 + 9.0).collect();
        let (choices, weights) = reference::route(&logits, experts, top_k);
        for cpu in Cpu::available() {
            let got = cpu.route(&logits, experts, top_k);
            assert_eq!(got.0, choices);
            assert_close(&got.1, &weights, 1e-6, "routing weights");
        }
        let dw = random(weights.len(), 2);
        let plain = |out: &mut [f32]| reference::route_backward(&choices, &weights, &dw, top_k, out);
        compare(logits.len(), 1e-6, "routing", plain, |cpu, out| {
            cpu.route_backward(&choices, &weights, &dw, top_k, out)
        });
    }
}

#[test]
fn row_kernels() {
    let (x, index) = (random(29 * 37, 1), token_of_each_row());
    let each = |out: &mut [f32], term: &dyn Fn(usize) -> f32| (0..out.len()).for_each(|at| out[at] += term(at));
    let picked = |at: usize| index[at / 37] as usize * 37 + at % 37;
    compare(x.len(), 0.0, "add", |out| each(out, &|at| 0.5 * x[at]), |cpu, out| cpu.add_scaled(&x, 0.5, out));
    compare(x.len(), 0.0, "bias", |out| each(out, &|at| x[at % 37]), |cpu, out| cpu.add_bias(&x[..37], out));
    compare(
        x.len(),
        0.0,
        "gather",
        |out| each(out, &|at| x[picked(at)]),
        |cpu, out| cpu.gather_rows(&x, &index, 37, out),
    );
    let plain = |out: &mut [f32]| (0..x.len()).for_each(|at| out[picked(at)] += x[at]);
    compare(19 * 37, 0.0, "scatter", plain, |cpu, out| cpu.scatter_rows(&x, &index, 37, out));
}

#[test]
fn dropout_drops_its_share_and_keeps_the_mean() {
    let row_keys: Vec<u64> = (1..=301u64).map(|row| row.wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect();
    let (mask, ones) = (Dropout { probability: 0.3, module_key: 5, row_keys: &row_keys }, vec![1.0; 301 * 333]);
    compare(
        ones.len(),
        0.0,
        "dropout",
        |out| reference::dropout(mask, &ones, out),
        |cpu, out| cpu.dropout(mask, &ones, out),
    );
    let mut out = vec![0.0; ones.len()];
    Cpu::fastest().dropout(mask, &ones, &mut out);
    let dropped = out.iter().filter(|&&value| value == 0.0).count() as f32 / out.len() as f32;
    assert!((dropped - 0.3).abs() < 0.005, "{dropped}");
    assert!((out.iter().map(|&value| f64::from(value)).sum::<f64>() / out.len() as f64 - 1.0).abs() < 0.01);
}

#[test]
fn optimizer_kernels() {
    let gradient = random(40_001, 1);
    let update = AdamW { learning_rate: 0.1, weight_decay: 0.2, step: 3, gradient_scale: 0.7 };
    fn split(all: &mut [f32]) -> (&mut [f32], [&mut [f32]; 2]) {
        let (weights, moments) = all.split_at_mut(40_001);
        let (first, second) = moments.split_at_mut(40_001);
        second.iter_mut().for_each(|value| *value = value.abs() + 0.01);
        (weights, [first, second])
    }
    compare(
        3 * 40_001,
        1e-6,
        "AdamW",
        |all| {
            let (weights, moments) = split(all);
            reference::adamw(update, &gradient, weights, moments);
        },
        |cpu, all| {
            let (weights, moments) = split(all);
            cpu.adamw(update, &gradient, weights, moments);
        },
    );
    let want: f64 = gradient.iter().map(|&value| f64::from(value).powi(2)).sum();
    assert!(Cpu::available().iter().all(|cpu| (cpu.sum_of_squares(&gradient) / want - 1.0).abs() < 1e-7));
}
