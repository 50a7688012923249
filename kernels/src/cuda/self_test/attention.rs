//! The checks of attention.

use half::bf16;

use super::kernel_test::{Case, KernelTest};
use super::samples::Sample;
use crate::cuda::Result;
use crate::cuda::attention::fused_kernel;
use crate::{Attention, AttentionGradients, AttentionInputs, CachedAttention, Dtype, reference};

/// The fused kernels round P and dS to bf16, which the reference does not: twice the 2^-8 that one rounding may cost.
const FUSED_TOLERANCE: f64 = 1.0 / 128.0;

impl KernelTest<'_> {
    /// More keys than a block takes at a time, fewer than a warp takes, and a gap between them.
    pub(super) fn cached_attention(&mut self) -> Result<()> {
        let problem = CachedAttention { heads: 4, kv_heads: 2, head_dim: 34 };
        let spans = [9, 270, 2, 5];
        let q = self.activations(2 * 4 * 34, 2.0)?;
        let on_device = self.gpu.upload(&spans)?;
        let k = self.activations(280 * 2 * 34, 2.0)?;
        let v = self.activations(280 * 2 * 34, 1.0)?;
        self.check(
            Case::writing("cached_attention", "2 queries, 4 heads of 34"),
            [q.host.len()],
            |[out]| {
                reference::cached_attention(
                    problem,
                    &spans,
                    AttentionInputs { q: &q.host, k: &k.host, v: &v.host },
                    out,
                )
            },
            |gpu, [out]| gpu.cached_attention(problem, on_device.view(), [&q, &k, &v].map(Sample::view), out),
        )
    }

    pub(in crate::cuda) fn attention(&mut self, problem: &Attention, dtype: Dtype, fast: bool) -> Result<()> {
        let Attention { heads, kv_heads, head_dim, ref segments, .. } = *problem;
        let (queries, keys) = segments.iter().fold((0, 0), |sums, one| (sums.0 + one.queries, sums.1 + one.keys));
        let q_len = queries * heads * head_dim;
        let k_len = keys * kv_heads * head_dim;
        // Inputs that rounding leaves alone, and scores far enough apart that a wrong mask or peak shows.
        let mut sample = |len: usize, size: f32| {
            let values = self.random.values(len, size).into_iter();
            Sample::stored_as(self.gpu, self.storage, values.map(|value| bf16::from_f32(value).to_f32()).collect())
        };
        let q = sample(q_len, 2.0)?;
        let k = sample(k_len, 2.0)?;
        let v = sample(k_len, 1.0)?;
        let d_out = sample(q_len, 1.0)?;
        let on_host = AttentionInputs { q: &q.host, k: &k.host, v: &v.host };
        let on_device = [&q, &k, &v].map(Sample::view);

        let shape = format!("{queries} queries in {} sequences, {heads} heads of {head_dim}", segments.len());
        let case = |pass: &str| match fused_kernel(head_dim, pass).filter(|_| fast) {
            Some((kernel, _)) => Case { fast, tolerance: FUSED_TOLERANCE, ..Case::writing(&kernel, &shape) },
            None => Case::writing(&format!("plain_attention_{pass}"), &shape),
        };
        let tuned_cpu = self.tuned_cpu();
        let mut expected_out = vec![0.0; q_len];
        let mut expected_log_sums = vec![0.0; queries * heads];
        match tuned_cpu {
            Some(cpu) => cpu.attention(problem, on_host, Dtype::F32, &mut expected_out, &mut expected_log_sums),
            None => reference::attention(problem, on_host, &mut expected_out, &mut expected_log_sums),
        }
        self.check(
            Case { wide_outputs: 1, ..case("forward") },
            [q_len, queries * heads],
            |[out, logsumexp]| {
                out.copy_from_slice(&expected_out);
                logsumexp.copy_from_slice(&expected_log_sums);
            },
            |gpu, [out, logsumexp]| gpu.attention(problem, on_device, dtype, out, logsumexp),
        )?;

        // The check above has left the GPU on a path that it has found right.
        let mut out = self.gpu.allocate_in(self.storage, q_len)?;
        let mut logsumexp = self.gpu.allocate(queries * heads)?;
        self.gpu.attention(problem, on_device, dtype, out.blank(), logsumexp.blank())?;
        let saved = [out.view(), logsumexp.view(), d_out.view()];
        self.check(
            Case { adds: true, ..case("backward") },
            [q_len, k_len, k_len],
            |[q, k, v]| {
                let gradients = AttentionGradients { q, k, v };
                let saved = [&expected_out[..], &expected_log_sums, &d_out.host];
                match tuned_cpu {
                    Some(cpu) => cpu.attention_backward(problem, on_host, Dtype::F32, saved, gradients),
                    None => reference::attention_backward(problem, on_host, &d_out.host, gradients),
                }
            },
            |gpu, gradients| gpu.attention_backward(problem, on_device, dtype, saved, gradients),
        )
    }
}
