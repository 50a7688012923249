//! The cases of fused and plain attention.

use super::gpu_test::GpuTest;
use crate::cuda::attention::fused_kernel;
use crate::cuda::{Gpu, Result};
use crate::self_test::harness::{Case, KernelTest, on_host};
use crate::self_test::samples::{Sample, rounded_to_bf16};
use crate::self_test::upload::OnGpu;
use crate::{Attention, AttentionGradients, AttentionInputs, Dtype};

/// The fused kernels round P and dS to bf16, which the reference does not: twice the 2^-8 that one rounding may cost.
const FUSED_TOLERANCE: f64 = 1.0 / 128.0;

impl GpuTest<'_> {
    pub(super) fn attention(&mut self, problem: &Attention, dtype: Dtype, fast: bool) {
        // The inputs are exact in bf16, and the scores lie far enough apart that a wrong mask or maximum shows.
        let mut sample = |len, range| Sample::stored_as(self.storage, rounded_to_bf16(self.random.values(len, range)));
        let q = sample(problem.q_len(), 2.0);
        let k = sample(problem.k_len(), 2.0);
        let v = sample(problem.k_len(), 1.0);
        let d_out = sample(q.len(), 1.0);
        let on_host = AttentionInputs { q: &q, k: &k, v: &v };
        let on_gpu = |gpu: &Gpu| Result::Ok([q.on(gpu)?, k.on(gpu)?, v.on(gpu)?]);
        let shape = problem.describe();
        let case = |pass: &str| match fused_kernel(problem.shape.head_dim, pass).filter(|_| fast) {
            Some((kernel, _)) => Case { fast, tolerance: FUSED_TOLERANCE, ..Case::writing(&kernel, &shape) },
            None => Case::writing(&format!("plain_attention_{pass}"), &shape),
        };

        let mut host_out = vec![0.0; q.len()];
        let mut host_logsumexp = vec![0.0; q.len() / problem.shape.head_dim];
        on_host!(self.tuned_cpu(), attention(problem, on_host, Dtype::F32, &mut host_out, &mut host_logsumexp));
        self.check(
            Case { f32_outputs: 1, ..case("forward") },
            [host_out.len(), host_logsumexp.len()],
            |_, [out, logsumexp]| {
                out.copy_from_slice(&host_out);
                logsumexp.copy_from_slice(&host_logsumexp);
            },
            |gpu, [out, logsumexp]| gpu.attention(problem, on_gpu(gpu)?, dtype, out, logsumexp),
        );

        // Both backward passes read the output as the GPU's forward pass stores it, on the path that has just passed.
        let forward = |gpu: &Gpu| {
            let mut out = gpu.allocate_in(q.storage, host_out.len())?;
            let mut logsumexp = gpu.allocate(host_logsumexp.len())?;
            gpu.attention(problem, on_gpu(gpu)?, dtype, out.blank(), logsumexp.blank())?;
            Ok((gpu.download_reals(out.view())?, out, logsumexp))
        };
        let Some((stored_out, out, logsumexp)) = self.or_fail(forward(self.gpu)) else { return };
        self.check(
            Case { adds: true, has_slow_reference: true, ..case("backward") },
            [q.len(), k.len(), v.len()],
            |cpu, [q, k, v]| {
                let saved = [&stored_out[..], &host_logsumexp, &d_out];
                on_host!(cpu, attention_backward(problem, on_host, Dtype::F32, saved, AttentionGradients { q, k, v }));
            },
            |gpu, gradients| {
                let saved = [out.view(), logsumexp.view(), d_out.on(gpu)?];
                gpu.attention_backward(problem, on_gpu(gpu)?, dtype, saved, gradients)
            },
        );
    }
}
