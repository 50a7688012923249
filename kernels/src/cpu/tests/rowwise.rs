//! The kernels that take a row or a value at a time.

use super::*;

#[test]
fn norms() {
    for width in [3, 37, 1153] {
        let gain = random(width, 1);
        let bias = random(width, 2);
        let dy = random(41 * width, 3);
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
        let x = scaled(random(40_001, 1), range);
        let dy = random(40_001, 2);
        for kind in [Activation::Silu, Activation::Gelu, Activation::GeluTanh, Activation::Sigmoid] {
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
    let gate = scaled(random(777, 1), 6.0);
    let up = random(777, 2);
    let dy = random(777, 3);
    let plain = |out: &mut [f32]| {
        let mut silu = vec![0.0; 777];
        reference::activate(Activation::Silu, &gate, &mut silu);
        (0..777).for_each(|i| out[i] += silu[i] * up[i]);
    };
    compare(777, 1e-6, "swiglu", plain, |cpu, out| cpu.glu(Activation::Silu, &gate, &up, out));
    let through_up: Vec<_> = dy.iter().zip(&up).map(|(dy, up)| dy * up).collect();
    let plain = |out: &mut [f32]| reference::activate_backward(Activation::Silu, &gate, &through_up, out);
    compare(777, 1e-6, "swiglu backward", plain, |cpu, out| {
        cpu.glu_gate_backward(Activation::Silu, &gate, &up, &dy, out)
    });

    let gate_up = scaled(random(2 * 777, 4), 4.0);
    let weights = random(21, 5);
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
        let cos = random(11 * pairs, 1);
        let sin = random(11 * pairs, 2);
        let x = random(11 * 3 * head_dim, 3);
        let turn = Rotation { cos: &cos, sin: &sin, pairs, head_dim, inverse };
        compare(x.len(), 1e-6, "rope", |out| reference::rotate(turn, &x, out), |cpu, out| cpu.rotate(turn, &x, out));
    }
}

#[test]
fn cross_entropy() {
    let logits = scaled(random(3 * 1001, 1), 50.0);
    let labels = [0, 1000, 517];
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
            let mut x = random(70, 1);
            let weights = random(70 * 50, 2);
            let mut logits = vec![0.0; 50];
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
    let x = random(29 * 37, 1);
    let index = token_of_each_row();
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
    let mask = Dropout { probability: 0.3, module_key: 5, row_keys: &row_keys };
    let ones = vec![1.0; 301 * 333];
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
