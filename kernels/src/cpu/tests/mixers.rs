//! The kernels that pass information between rows.

use super::*;

#[test]
fn cached_attention() {
    let spans = [40, 131, 0, 1, 3, 33];
    for (heads, kv_heads, head_dim) in [(6, 2, 9), (2, 2, 72)] {
        let problem = CachedAttention { heads, kv_heads, head_dim };
        let q = scaled(random(3 * heads * head_dim, 1), 3.0);
        let [k, v] = [2, 3].map(|seed| random(180 * kv_heads * head_dim, seed));
        let inputs = AttentionInputs { q: &q, k: &k, v: &v };
        let plain = |out: &mut [f32]| reference::cached_attention(problem, &spans, inputs, out);
        compare(q.len(), 2e-6, "cached", plain, |cpu, out| cpu.cached_attention(problem, &spans, inputs, out));
    }
}

fn gradients([q, k, v]: &mut [Vec<f32>; 3]) -> AttentionGradients<'_> {
    AttentionGradients { q, k, v }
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
            let q_len = queries * head_dim;
            let k_len = keys * head_dim;
            let q = scaled(random(q_len, 1), 4.0);
            let k = random(k_len, 2);
            let v = random(k_len, 3);
            let d_out = random(q_len, 4);
            let inputs = AttentionInputs { q: &q, k: &k, v: &v };
            // Not zero, so that adding and overwriting cannot be confused.
            let blank = || [q_len, k_len, k_len].map(|len| random(len, 99));
            let mut want = blank();
            reference::attention_backward(&problem, inputs, &d_out, gradients(&mut want));
            let mut out = vec![0.0; q_len];
            let mut logsumexp = vec![0.0; queries];
            reference::attention(&problem, inputs, &mut out, &mut logsumexp);
            for (dtype, tolerance) in [(Dtype::F32, 1e-5), (Dtype::Bf16, 1e-2)] {
                let case = format!("{problem:?} in {dtype:?}");
                for cpu in Cpu::available() {
                    let mut got = vec![f32::NAN; q_len];
                    let mut got_logsumexp = vec![f32::NAN; queries];
                    cpu.attention(&problem, inputs, dtype, &mut got, &mut got_logsumexp);
                    assert_close(&got, &out, tolerance, &case);
                    assert_close(&got_logsumexp, &logsumexp, tolerance, &case);
                    let mut got = blank();
                    cpu.attention_backward(&problem, inputs, dtype, [&out, &logsumexp, &d_out], gradients(&mut got));
                    for ((got, want), name) in got.iter().zip(&want).zip(["dq", "dk", "dv"]) {
                        assert_close(got, want, tolerance, &format!("{name} of {case} on {cpu:?}"));
                    }
                }
            }
        }
    }
}

/// As in a tower's late blocks on a mostly white page, where the scores' gradient is a small difference.
#[test]
fn queries_keep_their_gradient_in_bf16_among_tokens_that_are_alike() {
    let problem = Attention { heads: 1, kv_heads: 1, head_dim: 32, causal: false, segments: vec![Segment::whole(200)] };
    let len = 200 * 32;
    let around = |centre: f32, spread: f32, seed| -> Vec<f32> {
        random(len, seed).iter().map(|value| half::bf16::from_f32(centre + spread * value).to_f32()).collect()
    };
    let q = around(0.0, 1.0, 1);
    let k = around(2.0, 1.0, 2);
    let v = around(4.0, 0.25, 3);
    let d_out = random(len, 4);
    let inputs = AttentionInputs { q: &q, k: &k, v: &v };
    let mut out = vec![0.0; len];
    let mut logsumexp = vec![0.0; 200];
    let mut want = [(); 3].map(|()| vec![0.0; len]);
    reference::attention(&problem, inputs, &mut out, &mut logsumexp);
    reference::attention_backward(&problem, inputs, &d_out, gradients(&mut want));
    for cpu in Cpu::available() {
        let mut got = [(); 3].map(|()| vec![0.0; len]);
        cpu.attention_backward(&problem, inputs, Dtype::Bf16, [&out, &logsumexp, &d_out], gradients(&mut got));
        // With two roundings of dO that differ, the error would be as large as the gradient.
        assert_close(&got[0], &want[0], 0.03, &format!("{cpu:?}"));
    }
}

const HEADS: DeltaHeads = DeltaHeads { key_heads: 2, value_heads: 4, key_dim: 10, value_dim: 19, taps: 4 };

/// One head hardly forgets, so that its state counts across chunks, and one forgets at once.
fn delta_inputs(rows: usize) -> DeltaInputs<Vec<f32>> {
    DeltaInputs {
        qkv: scaled(random(rows * HEADS.channels(), 1), 2.0),
        steps: scaled(random(rows * 4, 2), 3.0),
        strengths: scaled(random(rows * 4, 3), 3.0),
        filters: random(HEADS.channels() * 4, 4),
        log_rates: vec![-6.0, -2.0, 0.0, 4.0],
        step_biases: random(4, 5),
    }
}

#[test]
fn delta_net_forward_and_backward() {
    let problem = DeltaNet { heads: HEADS, lengths: vec![133, 2, 64] };
    let values = delta_inputs(problem.rows());
    let d_out = random(problem.rows() * HEADS.outputs(), 6);
    let inputs = values.map(Vec::as_slice);
    let plain = |out: &mut [f32]| reference::delta_net(&problem, inputs, None, out);
    compare(d_out.len(), 1e-5, "forward", plain, |cpu, out| cpu.delta_net(&problem, inputs, None, out));

    let start = [&values.qkv, &values.steps, &values.strengths].map(|input| scaled(random(input.len(), 7), 0.1));
    let mut want = start.clone();
    reference::delta_net_backward(&problem, inputs, &d_out, want.each_mut().map(Vec::as_mut_slice));
    for cpu in Cpu::available() {
        let mut got = start.clone();
        cpu.delta_net_backward(&problem, inputs, &d_out, got.each_mut().map(Vec::as_mut_slice));
        for (input, (got, want)) in got.iter().zip(&want).enumerate() {
            assert_close(got, want, 1e-5, &format!("gradient {input} on {cpu:?}"));
        }
    }
}

#[test]
fn a_delta_net_that_carries_its_state_equals_one_that_reads_all_at_once() {
    let values = delta_inputs(75);
    let mut want = vec![0.0; 75 * HEADS.outputs()];
    reference::delta_net(&DeltaNet { heads: HEADS, lengths: vec![75] }, values.map(Vec::as_slice), None, &mut want);
    for cpu in Cpu::available() {
        let [mut recent, mut states] = HEADS.carried().map(|len| vec![0.0; 2 * len]);
        let mut got = Vec::new();
        for rows in [0..2, 2..72, 72..73, 73..75] {
            let all = values.map(Vec::as_slice);
            let [qkv, steps, strengths] = [all.qkv, all.steps, all.strengths]
                .map(|all| &all[rows.start * all.len() / 75..rows.end * all.len() / 75]);
            let problem = DeltaNet { heads: HEADS, lengths: vec![rows.len()] };
            let mut out = vec![0.0; rows.len() * HEADS.outputs()];
            let carried = Carried { slots: &[1][..], recent: &mut recent[..], states: &mut states[..] };
            cpu.delta_net(&problem, DeltaInputs { qkv, steps, strengths, ..all }, Some(carried), &mut out);
            got.extend(out);
        }
        assert_close(&got, &want, 1e-5, &format!("{cpu:?}"));
        assert!(states[..HEADS.carried()[1]].iter().all(|&value| value == 0.0), "another slot has changed");
    }
}
