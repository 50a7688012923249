//! Every op's backward against central differences of its forward.

use std::sync::Arc;

use anyhow::Result;
use vlft_weights::Frozen;

use crate::*;

fn engine() -> Engine {
    Engine::cpu().with_dtype(Dtype::F32)
}

fn noise(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|i| (((i + 1) as f64 * 12.9898 + seed as f64 * 78.233).sin() * 43758.5453).fract() as f32).collect()
}

fn matrix(rows: usize, cols: usize, seed: usize) -> Tensor {
    engine().tensor(noise(rows * cols, seed), (rows, cols)).unwrap()
}

fn weight(shape: [usize; 3], seed: usize) -> Weight {
    engine().place(Arc::new(Frozen::from_values(noise(shape.iter().product(), seed), shape))).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

/// Compares each input's gradient with central differences of `loss`, one value at a time.
fn check_loss(shapes: &[(usize, usize)], loss: impl Fn(&Tape, &[Var]) -> Result<f64>) {
    let mut points: Vec<_> = shapes.iter().enumerate().map(|(seed, (rows, cols))| noise(rows * cols, seed)).collect();
    let parameters = |points: &[Vec<f32>]| -> Vec<Var> {
        let tensors = points.iter().zip(shapes).map(|(point, &shape)| engine().tensor(point.clone(), shape).unwrap());
        tensors.map(Var::parameter).collect()
    };
    let tape = Tape::training(&engine());
    let inputs = parameters(&points);
    loss(&tape, &inputs).unwrap();
    tape.backward().unwrap();

    for (input, var) in inputs.iter().enumerate() {
        let gradient = values(&var.take_gradient().unwrap().expect("every input gets a gradient"));
        let largest = gradient.iter().fold(0.0, |largest, value| value.abs().max(largest));
        assert!(largest > 1e-3, "input {input} has no effect");
        for (i, &slope) in gradient.iter().enumerate() {
            let centre = points[input][i];
            let step = 2e-3;
            let [above, below] = [step, -step].map(|offset| {
                points[input][i] = centre + offset;
                loss(&Tape::inference(&engine()), &parameters(&points)).unwrap()
            });
            points[input][i] = centre;
            let difference = ((above - below) / f64::from(2.0 * step)) as f32;
            assert!((difference - slope).abs() <= 5e-3 * largest, "input {input}[{i}]: {slope}, not {difference}");
        }
    }
}

/// [`check_loss`] on a random weighted sum of the op's output.
fn check(shapes: &[(usize, usize)], op: impl Fn(&Tape, &[Var]) -> Result<Var>) {
    check_loss(shapes, |tape, inputs| {
        let y = op(tape, inputs)?;
        let weights = matrix(y.rows(), y.width(), 99);
        let sum = values(y.value()).iter().zip(values(&weights)).map(|(&y, w)| f64::from(y) * f64::from(w)).sum();
        if let Some(dy) = y.gradient {
            tape.push(move |engine| dy.add(engine, weights));
        }
        Ok(sum)
    });
}

fn low_rank(a: &Var, b: &Var, dropout: f32) -> LowRank {
    LowRank { a: a.clone(), b: b.clone(), scale: 0.7, dropout, dropout_key: 5 }
}

#[test]
fn linear_with_bias_residual_and_lora() {
    let weight = weight([1, 11, 7], 20);
    let bias = matrix(1, 11, 21);
    for dropout in [0.0, 0.4] {
        check(&[(5, 7), (3, 7), (3, 11), (5, 11)], |tape, inputs| {
            let x = inputs[0].clone().with_row_keys(tape.engine(), 10..15)?;
            let factors = low_rank(&inputs[1], &inputs[2], dropout);
            let residual = Some(&inputs[3]);
            tape.linear(&x, Linear { bias: Some(&bias), low_rank: Some(&factors), residual, ..Linear::new(&weight) })
        });
    }
}

#[test]
fn dropout_follows_a_row_wherever_it_stands() {
    let weight = weight([1, 11, 37], 20);
    let tape = Tape::inference(&engine());
    let factors = low_rank(&Var::constant(matrix(3, 37, 1)), &Var::constant(matrix(3, 11, 2)), 0.5);
    let apply = |x: &Var| tape.linear(x, Linear { low_rank: Some(&factors), ..Linear::new(&weight) }).unwrap();
    // Enough rows on both sides for the same kernel, whose sums then agree to the bit.
    let plain = Var::constant(matrix(9, 37, 3));
    let keyed = plain.clone().with_row_keys(&engine(), 10..19).unwrap();
    let pick = |x: &Var| tape.select_rows(x, &RowIndex::new(&engine(), [4, 1, 8, 0, 6]).unwrap()).unwrap();
    assert_eq!(values(pick(&apply(&keyed)).value()), values(apply(&pick(&keyed)).value()));
    assert_ne!(values(apply(&keyed).value()), values(apply(&plain).value()));
}

#[test]
fn projections_that_share_an_input_have_masks_of_their_own() {
    let weights = [4, 2, 2].map(|width| weight([1, width, 7], 20 + width));
    check(&[(5, 7), (3, 7), (3, 4), (3, 7), (3, 2)], |tape, inputs| {
        let x = inputs[0].clone().with_row_keys(tape.engine(), 10..15)?;
        let first = low_rank(&inputs[1], &inputs[2], 0.4);
        let last = LowRank { dropout_key: 6, ..low_rank(&inputs[3], &inputs[4], 0.4) };
        let adapters = [Some(&first), None, Some(&last)];
        let [q, k, v] =
            tape.linears(&x, [0, 1, 2].map(|at| Linear { low_rank: adapters[at], ..Linear::new(&weights[at]) }))?;
        tape.glu(Activation::Silu, q, tape.concat_columns([&k, &v])?)
    });
}

#[test]
fn a_fused_activation_equals_a_separate_one() {
    let weight = weight([1, 300, 7], 20);
    let bias = matrix(1, 300, 21);
    let linear = Linear { bias: Some(&bias), ..Linear::new(&weight) };
    let tape = Tape::inference(&engine());
    for rows in [1, 13] {
        let x = Var::constant(matrix(rows, 7, 22));
        let separate = tape.activate(&tape.linear(&x, linear).unwrap(), Activation::Gelu).unwrap();
        assert_eq!(
            values(tape.activated_linear(&x, linear, Activation::Gelu).unwrap().value()),
            values(separate.value())
        );
    }
}

#[test]
fn experts_with_router_and_lora() {
    let gate_up = weight([5, 6, 7], 20);
    let down = weight([5, 7, 3], 21);
    let router = matrix(5, 7, 22);
    check(&[(4, 7), (10, 7), (10, 6), (10, 3), (10, 7)], |tape, inputs| {
        let norm = Norm { weight: matrix(1, 7, 23), bias: None, eps: 1e-6, keep_f32: false };
        let (normalized, routing) = tape.route(&inputs[0], norm, &router, None, 2)?;
        let first = low_rank(&inputs[1], &inputs[2], 0.0);
        let second = low_rank(&inputs[3], &inputs[4], 0.0);
        let last = Linear { low_rank: Some(&second), residual: Some(&inputs[0]), ..Linear::new(&down) };
        tape.experts(
            &normalized,
            routing,
            [Linear { low_rank: Some(&first), ..Linear::new(&gate_up) }, last],
            Activation::Silu,
        )
    });
}

#[test]
fn experts_with_scales_and_a_norm_of_their_own() {
    let weights = [weight([5, 6, 7], 20), weight([5, 7, 3], 21)];
    let norm = |seed| Norm { weight: matrix(1, 7, seed), bias: None, eps: 1e-6, keep_f32: false };
    check(&[(4, 7)], |tape, x| {
        let (_, routing) = tape.route(&x[0], norm(23), &matrix(5, 7, 22), None, 2)?;
        let routing = tape.scale_by_expert(routing, &matrix(1, 5, 24))?;
        tape.experts(&tape.norm(&x[0], norm(25))?, routing, weights.each_ref().map(Linear::new), Activation::GeluTanh)
    });
}

#[test]
fn clamped_experts_behind_a_sigmoid_router() {
    let weights = [weight([5, 6, 7], 20), weight([5, 7, 3], 21)];
    check(&[(4, 7)], |tape, x| {
        let norm = Norm { weight: matrix(1, 7, 23), bias: None, eps: 1e-6, keep_f32: false };
        let (normalized, routing) = tape.route(&x[0], norm, &matrix(5, 7, 22), Some(&matrix(1, 5, 24)), 2)?;
        let routing = tape.scale_routing(routing, 2.5)?;
        tape.experts(&normalized, routing, weights.each_ref().map(Linear::new), Activation::ClampedSilu(0.8))
    });
}

#[test]
fn a_sublayer_between_residual_streams() {
    let logits = weight([1, STREAM_WEIGHTS, STREAMS * 3], 20);
    let [scales, biases] = [3, STREAM_WEIGHTS].map(|len| matrix(1, len, len));
    let connections = Connections { scales, biases, norm_eps: 1e-5, eps: 1e-6, iterations: 3 };
    check(&[(2, STREAMS * 3)], |tape, x| {
        let [input, weights] = tape.read_streams(&x[0], &logits, connections.clone())?;
        tape.write_streams(&x[0], tape.activate(&input, Activation::Gelu)?, weights)
    });
    check(&[(2, 3); 2], |tape, x| tape.mean_of_streams(&tape.concat_columns([&x[0], &x[1], &x[0], &x[0]])?));
}

#[test]
fn norms() {
    for bias in [None, Some(matrix(1, 7, 21))] {
        let norm = || Norm { weight: matrix(1, 7, 20), bias: bias.clone(), eps: 1e-6, keep_f32: false };
        check(&[(3, 14)], |tape, x| tape.norm(&x[0], norm()));
        for scale in [1.0, 0.7] {
            check(&[(3, 14); 2], |tape, x| tape.add_norm(&x[0], &x[1], norm(), scale));
        }
    }
}

#[test]
fn activations() {
    let bounded = [Activation::Clamp { min: -0.5, max: 0.25 }, Activation::SoftCap(0.5)];
    for activation in
        [Activation::Silu, Activation::Gelu, Activation::GeluTanh, Activation::Sigmoid].into_iter().chain(bounded)
    {
        check(&[(3, 7)], |tape, x| tape.activate(&x[0], activation));
        check(&[(3, 7), (3, 7)], |tape, x| tape.glu(activation, x[0].clone(), x[1].clone()));
    }
}

#[test]
fn heads_normalized_and_rotated_whole_or_in_part() {
    for (pairs, sections, has_norms) in [(3, 1, false), (2, 1, true), (2, 2, true)] {
        let angles = noise(3 * pairs, 20);
        let rotary =
            RotaryEmbedding::new(&engine(), [3, pairs], sections, |row, pair| angles[row * pairs + pair]).unwrap();
        let norms = [21, 22].map(|seed| Norm { weight: matrix(1, 6, seed), bias: None, eps: 1e-6, keep_f32: false });
        let parts = norms.map(|norm| HeadTransform { norm: has_norms.then_some(norm), rotary: Some(rotary.clone()) });
        let transforms = HeadTransforms { head_dim: 6, parts };
        let mixed = |tape: &Tape, projected| {
            let [q, k, v] = tape.prepare_heads(projected, &transforms)?;
            tape.concat_columns([&tape.glu(Activation::Silu, q, k)?, &v])
        };
        check(&[(3, 12); 3], |tape, x| mixed(tape, Projected::Separate([0, 1, 2].map(|part| x[part].clone()))));
        check(&[(3, 36)], |tape, x| mixed(tape, Projected::Joined(x[0].clone())));
    }
}

#[test]
fn attention_packed_and_grouped() {
    let sliding =
        AttentionMask { causal: true, window: Some(2), bidirectional_spans: vec![0..2, 5..7], selected: None };
    for mask in [AttentionMask::default(), AttentionMask { causal: true, ..AttentionMask::default() }, sliding] {
        let segments = vec![Segment::whole(3), Segment { queries: 2, keys: 4 }];
        let problem = Attention { shape: AttentionHeads::new(4, 2, 3), mask, segments };
        check(&[(5, 12), (7, 6), (7, 6)], |tape, x| tape.attention([0, 1, 2].map(|i| x[i].clone()), problem.clone()));
    }
}

#[test]
fn delta_net_packed_and_grouped() {
    let heads = DeltaHeads { key_heads: 1, value_heads: 2, key_dim: 3, value_dim: 2, taps: 3, decay: Decay::ByHead };
    check(&[(7, heads.channels()), (7, 2), (7, 2)], |tape, x| {
        let weights = DeltaWeights {
            filters: matrix(heads.channels(), 3, 20),
            log_rates: matrix(1, 2, 21),
            step_biases: matrix(1, 2, 22),
        };
        tape.delta_net([0, 1, 2].map(|i| x[i].clone()), weights, DeltaNet { heads, lengths: vec![5, 2] }, None)
    });
}

#[test]
fn row_ops() {
    check(&[(5, 3)], |tape, x| tape.select_rows(&x[0], &RowIndex::new(tape.engine(), [3, 0, 4])?));
    check(&[(6, 3)], |tape, x| tape.activate(&tape.join_rows(&x[0], 3)?, Activation::Silu));
    check(&[(6, 3)], |tape, x| tape.standardize(&tape.pool_rows(&x[0], 3, 0.7)?, &matrix(1, 3, 20), &matrix(1, 3, 21)));
    check(&[(7, 3), (2, 3), (3, 3)], |tape, x| tape.add_rows(&x[0], &[1, 4], &x[1..]));
    check(&[(5, 12)], |tape, x| {
        let [first, second, third] = tape.split(&x[0], 2)?;
        tape.concat_columns([&tape.glu(Activation::Silu, first, second)?, &third])
    });
}

#[test]
fn cross_entropy_over_several_chunks() {
    let head = weight([1, 13, 3], 20);
    let rows = loss::LOGIT_ROWS + 5;
    let labels: Vec<_> = (0..rows as u32).map(|row| row * 7 % 13).collect();
    for soft_cap in [None, Some(0.8)] {
        let head = LmHead { weight: &head, soft_cap };
        check_loss(&[(rows, 3)], |tape, x| {
            Ok(0.25 * engine().read(&[], &[tape.cross_entropy(&x[0], head, &labels, 0.25)?])?.iter().sum::<f64>())
        });
    }
}

#[test]
fn a_recomputed_block_passes_on_the_gradient_of_each_output() {
    let weight = weight([1, 7, 7], 20);
    check(&[(5, 7), (2, 7), (2, 7), (5, 7)], |tape, inputs| {
        let inputs = inputs.to_vec();
        let weight = weight.clone();
        let block = move |tape: &Tape| {
            let factors = low_rank(&inputs[1], &inputs[2], 0.0);
            let hidden = tape.activate(&inputs[0], Activation::Gelu)?;
            let linear = Linear { low_rank: Some(&factors), residual: Some(&inputs[0]), ..Linear::new(&weight) };
            // An output, a value that it depends on, and an input that only passes through.
            Ok([tape.linear(&hidden, linear)?, hidden, inputs[3].clone()])
        };
        let [y, hidden, passed] = tape.checkpoint(block, |outputs| outputs.iter_mut().collect())?;
        tape.glu(Activation::Sigmoid, passed, tape.glu(Activation::Sigmoid, hidden, y)?)
    });
}

#[test]
fn the_meta_engine_counts_the_bytes_that_are_live() {
    for (is_gpu, element_bytes) in [(false, 4), (true, 2)] {
        let (engine, usage) = Engine::meta(is_gpu, Dtype::Bf16);
        let tape = Tape::inference(&engine);
        let x = Var::constant(engine.zeros((10, 8)).unwrap());
        let y = tape.linear(&x, Linear::new(&Weight::meta([1, 100, 8]))).unwrap();
        drop(x);
        assert_eq!(usage.live_bytes(), 10 * 100 * element_bytes);
        // Both devices also hold the input, and its copy in bf16.
        assert_eq!(usage.take_peak_bytes(), 10 * 100 * element_bytes + 10 * 8 * (4 + 2));
        assert_eq!(usage.take_multiply_adds(), 10 * 8 * 100);
        drop(y);
        assert_eq!(usage.live_bytes(), 0);
    }
}
