//! Every kernel, on every instruction set that this CPU has, against its reference, on odd shapes.

use super::*;
use crate::format::nf4;
use crate::self_test::mixers;
use crate::self_test::rowwise::{ACTIVATIONS, Rows};
use crate::self_test::samples::rounded_to_bf16;
use crate::{AttentionHeads, Carried, DeltaInputs, DeltaNet, Dropout};

#[track_caller]
fn assert_no_fault(cpu: Cpu, results: &[TestResult]) {
    let faulty: Vec<_> = results.iter().filter(|result| result.fault.is_some()).collect();
    assert!(faulty.is_empty(), "on {cpu:?}: {faulty:#?}");
}

#[track_caller]
fn on_every_cpu(cases: impl Fn(&mut CpuTest)) {
    for cpu in Cpu::available() {
        let mut test = CpuTest::new(cpu);
        cases(&mut test);
        assert_no_fault(cpu, &test.results);
    }
}

#[test]
fn the_self_test_passes_and_times_every_kernel() {
    for cpu in Cpu::available() {
        let results = cpu.self_test();
        assert_no_fault(cpu, &results);
        assert!(!results.is_empty() && results.iter().all(|result| result.speed.is_some()));
    }
}

#[test]
fn a_wrong_value_or_a_nan_is_a_fault_between_cases_that_pass() {
    for (tolerance, value) in [0.0, 1e-5].into_iter().flat_map(|limit| [1.0, 1.001, f32::NAN].map(|x| (limit, x))) {
        let mut test = CpuTest::new(Cpu::fastest());
        for value in [1.0, value, 1.0] {
            test.compare(Case { cpu_tolerance: tolerance, ..Case::writing("fill", "3") }, [3], |cpu, [out]| {
                out.copy_from_slice(&[1.0, cpu.map_or(1.0, |_| value), 1.0]);
            });
        }
        assert_eq!(test.results[0].fault.is_some(), value != 1.0);
    }
}

#[test]
fn matmul_in_every_format_and_orientation() {
    let shapes = [(1, [1, 1]), (7, [17, 3]), (13, [65, 128]), (5, [277, 803]), (3, [277, 803]), (200, [33, 49])];
    on_every_cpu(|test| {
        for (rows, stored) in shapes {
            for (format, weights) in weights_of_each_kind(stored, [7, 48], 5) {
                test.matmul(format, &weights.matrices(false), Grouping::default(), [rows; 2]);
                test.matmul(format, &weights.matrices(true), Grouping::default(), [rows; 2]);
            }
        }
    });
}

/// Four experts' shares of 29 rows.
const OFFSETS: [usize; 5] = [0, 9, 9, 10, 29];

/// One of 19 tokens for each of 29 rows.
fn token_of_each_row() -> Vec<u32> {
    (0..29).map(|row| row * 7 % 19).collect()
}

#[test]
fn grouped_products_gather_and_scatter() {
    let tokens = token_of_each_row();
    let gathering = Grouping { offsets: Some(&OFFSETS), gather: Some(&tokens), scatter: None };
    on_every_cpu(|test| {
        for (format, weights) in weights_of_each_kind([4 * 35, 131], [7, 48], 5) {
            let stack = weights.matrices(false)[0];
            let experts = [0, 1, 2, 3].map(|expert| stack.slice_rows(expert * 35..(expert + 1) * 35));
            test.matmul(format, &experts.map(Matrix::t), gathering, [19, 29]);
            test.matmul(format, &experts, gathering.reversed(), [29, 19]);
        }
        test.outer_products(5, 301, gathering, [29, 19]);
        test.outer_products(5, 301, Grouping::default(), [431; 2]);
    });
}

#[test]
fn projections_with_a_residual_a_bias_and_an_activation() {
    on_every_cpu(|test| {
        for (rows, depth, width) in [(1, 5, 3), (4, 64, 300), (13, 803, 277), (200, 32, 16)] {
            test.projections(rows, depth, width);
        }
    });
}

#[test]
fn matmul_does_not_depend_on_the_thread_count() {
    let x = Random(1).values(401 * 900, 1.0);
    let weights = Random(2).values(900 * 333, 1.0);
    let product = |threads| {
        let mut out = vec![0.0; 401 * 333];
        let matrices = [Matrix::dense(&weights, 900).t()];
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| Cpu::fastest().matmul(&x, &matrices, Grouping::default(), Dtype::F32, &mut out));
        out
    };
    assert!(product(1) == product(7));
}

fn check_unpack(test: &mut CpuTest, name: &str, matrix: Matrix) {
    let case = Case::writing(name, &format!("{:?} from {:?}", matrix.extent, matrix.origin));
    let len = matrix.rows() * matrix.cols();
    test.compare(Case { cpu_tolerance: 0.0, ..case }, [len], |cpu, [out]| on_host!(cpu, unpack(matrix, out)));
}

#[test]
fn unpack_gives_the_exact_values() {
    on_every_cpu(|test| {
        for (format, weights) in weights_of_each_kind([71, 203], [7, 48], 5) {
            let stored = weights.matrices(false)[0];
            let in_whole_squares = stored.t().slice_rows(5..69);
            for matrix in [stored, stored.t(), in_whole_squares, stored.slice_rows(3..40).slice_cols(50..199)] {
                check_unpack(test, format, matrix);
            }
        }
    });
}

#[test]
fn any_window_of_a_grouped_layout_unpacks_exactly() {
    let shape @ [_, _, cols] = [1, 5, 1104];
    let mut samples = vec![SampleWeights::new(Format::Fp4, shape, [1, 1])];
    for coding in [Coding::ZeroPoint, Coding::Bf16Bias, Coding::F16Bias, Coding::WideZeroPoint, Coding::WideBias] {
        for (bits, group) in [4, 8].into_iter().flat_map(|bits| [8, 16, 32, 48, 128, cols].map(|group| (bits, group))) {
            samples.extend([None, Some(2)].map(|bands| SampleWeights::affine(bits, group, coding, bands, shape)));
        }
    }
    on_every_cpu(|test| {
        for (index, sample) in samples.iter().enumerate() {
            for window in [0..cols, 3..9, 5..300, 144..160, 1090..cols] {
                check_unpack(test, &format!("sample {index}"), sample.matrices(false)[0].slice_cols(window));
            }
        }
    });
}

fn through_nf4(cpu: Cpu, values: &[f32]) -> Vec<f32> {
    let mut scales = vec![0.0; values.len().div_ceil(nf4::BLOCK)];
    let mut codes = vec![0; scales.len() * nf4::BLOCK_BYTES];
    cpu.quantize_nf4(values, &mut codes, &mut scales);
    (0..values.len()).map(|at| nf4::value(&codes, &scales, at)).collect()
}

#[test]
fn nf4_picks_the_nearest_level() {
    let values = Random(1).values(64 * 37 + 9, 1.0);
    let mut nearest = Vec::new();
    for block in values.chunks(nf4::BLOCK) {
        let levels = nf4::LEVELS.map(|level| level * largest_magnitude(block));
        let nearest_to = |value| levels.into_iter().min_by(|a, b| f32::abs(a - value).total_cmp(&f32::abs(b - value)));
        nearest.extend(block.iter().filter_map(nearest_to));
    }
    on_every_cpu(|test| assert_eq!(through_nf4(test.cpu, &values), nearest, "{:?}", test.cpu));
}

/// As in bitsandbytes, which asks whether a value is above each midpoint.
#[test]
fn a_value_midway_between_two_nf4_levels_takes_the_lower() {
    let mut values = [1.0; nf4::BLOCK];
    let mut wanted = [1.0; nf4::BLOCK];
    for (at, pair) in nf4::LEVELS.windows(2).enumerate() {
        let midpoint = (pair[0] + pair[1]) / 2.0;
        values[4 * at..][..3].copy_from_slice(&[midpoint.next_down(), midpoint, midpoint.next_up()]);
        wanted[4 * at..][..3].copy_from_slice(&[pair[0], pair[0], pair[1]]);
    }
    on_every_cpu(|test| assert_eq!(through_nf4(test.cpu, &values), wanted, "{:?}", test.cpu));
}

#[test]
fn attention_forward_and_backward() {
    on_every_cpu(|test| {
        for (heads, kv_heads, head_dim) in [(6, 2, 9), (2, 2, 72)] {
            mixers::cached_attention(
                test,
                AttentionHeads::new(heads, kv_heads, head_dim),
                &[40, 131, 0, 1, 3, 33, 3, 34, 4, 34, 9, 20],
            );
            test.attention(&mixers::sliding(heads, kv_heads, head_dim, [230, 41]), 4.0);
            for causal in [false, true] {
                test.attention(&packed(heads, kv_heads, head_dim, causal, &[[1, 1], [101, 131], [7, 7]]), 4.0);
            }
        }
        for causal in [false, true] {
            test.attention(&packed(2, 1, 128, causal, &[[9, 803]]), 4.0);
        }
    });
}

/// As in a vision encoder's late blocks on a mostly white page, where the scores' gradient is a small difference.
#[test]
fn queries_keep_their_gradient_in_bf16_among_tokens_that_are_alike() {
    let problem = &packed(1, 1, 32, false, &[[200, 200]]);
    let len = problem.q_len();
    let mut random = Random::default();
    let [q, k, v] = [(0.0, 1.0), (2.0, 1.0), (4.0, 0.25)]
        .map(|(mean, range)| rounded_to_bf16(random.values(len, range).iter().map(|value| mean + value).collect()));
    let d_out = random.values(len, 1.0);
    let inputs = AttentionInputs { q: &q, k: &k, v: &v };
    let mut out = vec![0.0; len];
    let mut logsumexp = vec![0.0; 200];
    reference::attention(problem, inputs, Dtype::F32, &mut out, &mut logsumexp);
    // If dO were rounded in one of its two uses only, the error would be as large as the gradient.
    on_every_cpu(|test| {
        test.compare(Case { cpu_tolerance: 0.03, ..Case::adding("dq", "200 x 32") }, [len], |cpu, [q]| {
            let gradients = AttentionGradients { q, k: &mut vec![0.0; len], v: &mut vec![0.0; len] };
            on_host!(cpu, attention_backward(problem, inputs, Dtype::Bf16, [&out, &logsumexp, &d_out], gradients));
        });
    });
}

/// One head hardly forgets, so that its state counts across chunks, and one forgets at once.
fn delta_sample(test: &mut CpuTest, lengths: &[usize]) -> DeltaSample {
    let mut sample = DeltaSample::new(test, [2, 4], [10, 19], lengths);
    sample.inputs.log_rates = Sample::new(vec![-6.0, -2.0, 0.0, 4.0]);
    sample
}

#[test]
fn delta_net_forward_and_backward() {
    on_every_cpu(|test| {
        let sample @ DeltaSample { problem, .. } = &delta_sample(test, &[133, 2, 64]);
        sample.check(test);
        test.compare(
            Case::writing("delta_net", "no state"),
            [problem.rows() * problem.heads.outputs()],
            |cpu, [out]| {
                on_host!(cpu, delta_net(problem, sample.on_host(), None, out));
            },
        );
    });
}

#[test]
fn delta_net_with_a_decay_for_each_channel() {
    on_every_cpu(|test| {
        let mut sample = delta_sample(test, &[133, 2, 16]).by_channel(test);
        sample.check(test);
        // Every channel forgets as fast as it can, which overflows a factor that spans too many tokens.
        sample.inputs.step_biases = Sample::new(vec![30.0; sample.inputs.step_biases.len()]);
        let problem = &sample.problem;
        test.compare(
            Case::writing("delta_net", "at the bound"),
            [problem.rows() * problem.heads.outputs()],
            |cpu, [out]| {
                on_host!(cpu, delta_net(problem, sample.on_host(), None, out));
            },
        );
    });
}

#[test]
fn the_indexer_and_attention_to_its_keys() {
    on_every_cpu(|test| {
        indexer::check(test, [3, 9], 5, &[[150, 150], [3, 3], [11, 77], [23, 23]]);
        let problem = mixers::sparse(test, 2, 9, &[[7, 7], [101, 231]]);
        test.attention(&problem, 4.0);
        mixers::sparse_cached_attention(test, AttentionHeads::new(2, 2, 9), &[0, 1, 3, 33, 3, 34, 40, 131]);
    });
}

#[test]
fn hyper_connections() {
    on_every_cpu(|test| [3, 37].into_iter().for_each(|width| streams::check_all(test, 19, width)));
}

#[test]
fn a_delta_net_that_carries_its_state_equals_one_that_reads_all_at_once() {
    on_every_cpu(|test| {
        let sample = delta_sample(test, &[75]);
        let heads = sample.problem.heads;
        let all = sample.on_host();
        test.compare(Case::writing("delta_net", "four pieces"), [75 * heads.outputs()], |cpu, [out]| {
            let Some(cpu) = cpu else { return reference::delta_net(&sample.problem, all, None, out) };
            let [mut recent, mut states] = heads.carried().map(|len| vec![0.0; 2 * len]);
            for rows in [0..2, 2..72, 72..73, 73..75] {
                let part = |len: usize| rows.start * len / 75..rows.end * len / 75;
                let [qkv, steps, strengths] = [all.qkv, all.steps, all.strengths].map(|all| &all[part(all.len())]);
                let carried =
                    Carried { slots: &[1][..], recent: &mut recent[..], states: &mut states[..], advances: true };
                let problem = DeltaNet { heads, lengths: vec![rows.len()] };
                let out = &mut out[part(75 * heads.outputs())];
                cpu.delta_net(&problem, DeltaInputs { qkv, steps, strengths, ..all }, Some(carried), out);
            }
            assert_eq!(largest_magnitude(&states[..heads.states_len()]), 0.0, "another slot has changed");
        });
    });
}

#[test]
fn norms() {
    on_every_cpu(|test| {
        for width in [3, 37, 1153] {
            let mut rows = Rows::new(test, 41, width, 3.0);
            rows.x = Sample::new(rows.x.iter().map(|x| x + 1.0).collect());
            rows.norms(test, 1e-3);
            rows.norms(test, 1e-6);
        }
    });
}

#[test]
fn activations() {
    on_every_cpu(|test| {
        for (range, (kind, name)) in [3.0, 200.0].into_iter().flat_map(|range| ACTIVATIONS.map(|kind| (range, kind))) {
            Rows::new(test, 1, 40_001, range).activation(test, kind, name);
        }
        let rows = Rows::new(test, 21, 37, 6.0);
        let up = test.sample(21 * 37, 1.0);
        rows.glu(test, Activation::Silu, &up);
        for kind in [Activation::Silu, Activation::GeluTanh] {
            rows.weighted_glu(test, kind);
        }
    });
}

#[test]
fn row_kernels() {
    on_every_cpu(|test| {
        Rows::new(test, 29, 37, 1.0).moves(test, token_of_each_row());
        Rows::new(test, 301, 333, 1.0).dropout(test);
        for (head_dim, pairs, has_norm) in [(72, 36, false), (10, 5, true), (17, 3, false)] {
            Rows::new(test, 11, 3 * head_dim, 1.0).heads(test, head_dim, [1, pairs], has_norm);
            Rows::new(test, 11, 3 * head_dim, 1.0).heads(test, head_dim, [2, (pairs / 2).max(1)], has_norm);
        }
    });
}

#[test]
fn dropout_drops_its_share_and_keeps_the_mean() {
    let row_keys: Vec<u64> = (1..=301u64).map(|row| row.wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect();
    let ones = vec![1.0; 301 * 333];
    let mut out = vec![0.0; ones.len()];
    Cpu::fastest().dropout(Dropout { probability: 0.3, module_key: 5, row_keys: &row_keys }, &ones, &mut out);
    let dropped = out.iter().filter(|&&value| value == 0.0).count() as f32 / out.len() as f32;
    assert!((dropped - 0.3).abs() < 0.005, "{dropped}");
    assert!((out.iter().map(|&value| f64::from(value)).sum::<f64>() / out.len() as f64 - 1.0).abs() < 0.01);
}

#[test]
fn routing() {
    on_every_cpu(|test| {
        for (experts, top_k) in [(13, 3), (4, 4), (5, 1)] {
            test.routing([131, experts, top_k], 9.0);
        }
    });
}

#[test]
fn the_loss_and_the_optimizer() {
    on_every_cpu(|test| {
        let logits = test.sample(3 * 1001, 50.0);
        rowwise::cross_entropy(test, &logits, &Sample::new(vec![0, 1000, 517]), None);
        let rows = Rows::new(test, 1, 40_001, 1.0);
        rows.optimizer(test);
        assert!((test.cpu.sum_of_squares(&rows.x) / reference::sum_of_squares(&rows.x) - 1.0).abs() < 1e-7);
    });
}

#[test]
fn a_nan_reaches_the_loss() {
    on_every_cpu(|test| {
        let [mut x, weights, mut logits] = [70, 70 * 50, 50].map(|len| test.random.values(len, 1.0));
        x[69] = f32::from_bits(u32::MAX);
        for dtype in [Dtype::F32, Dtype::Bf16] {
            let mut out = vec![0.0; 50];
            test.cpu.matmul(&x, &[Matrix::dense(&weights, 50)], Grouping::default(), dtype, &mut out);
            assert!(out.iter().all(|logit| logit.is_nan()));
        }
        for wrong in [f32::INFINITY, f32::NAN] {
            logits[7] = wrong;
            let mut logprob = [0.0];
            test.cpu.most_likely(&logits, &mut [0.0], &mut logprob);
            assert!(logprob[0].is_nan());
        }
        for soft_cap in [None, Some(30.0)] {
            assert!(test.cpu.cross_entropy(&mut logits.clone(), &[0], soft_cap)[0].is_nan());
        }
    });
}
