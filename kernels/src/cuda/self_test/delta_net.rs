//! The checks of Gated DeltaNet.

use super::kernel_test::{Case, KernelTest};
use super::samples::Sample;
use crate::cuda::Result;
use crate::{Carried, DeltaInputs, DeltaNet, reference};

impl KernelTest<'_> {
    pub(in crate::cuda) fn delta_net(&mut self, problem: &DeltaNet) -> Result<()> {
        let heads = problem.heads;
        let rows = problem.rows();
        let sequences = problem.lengths.len();
        let channels = rows * heads.channels();
        let vectors = rows * heads.value_heads;
        let outputs = rows * heads.outputs();
        let samples = DeltaInputs {
            qkv: self.activations(channels, 2.0)?,
            steps: self.sample(vectors, 3.0)?,
            strengths: self.sample(vectors, 3.0)?,
            filters: self.sample(heads.channels() * heads.taps, 1.0)?,
            log_rates: self.sample(heads.value_heads, 1.0)?,
            step_biases: self.sample(heads.value_heads, 1.0)?,
        };
        let on_host = samples.map(|sample| &sample.host[..]);
        let on_device = samples.map(Sample::view);
        let shape = format!("{rows} rows in {sequences} sequences, {} heads of {}", heads.value_heads, heads.value_dim);

        let tuned_cpu = self.tuned_cpu();

        // The slots are in reverse, and one stays as it is.
        let slots = Sample::new(self.gpu, (1..=sequences as u32).rev().collect())?;
        let [kept, size] = heads.carried().map(|len| len * (sequences + 1));
        let before = [self.sample(kept, 2.0)?, self.sample(size, 1.0)?];
        self.check(
            Case { wide_outputs: 2, ..Case::writing("delta_forward", &shape) },
            [outputs, kept, size],
            |[out, recent, states]| {
                recent.copy_from_slice(&before[0].host);
                states.copy_from_slice(&before[1].host);
                let carried = Some(Carried { slots: &slots.host[..], recent, states });
                match tuned_cpu {
                    Some(cpu) => cpu.delta_net(problem, on_host, carried, out),
                    None => reference::delta_net(problem, on_host, carried, out),
                }
            },
            |gpu, [out, mut recent, mut states]| {
                gpu.copy(before[0].view(), recent.reborrow())?;
                gpu.copy(before[1].view(), states.reborrow())?;
                gpu.delta_net(problem, on_device, Some(Carried { slots: slots.view(), recent, states }), out)
            },
        )?;

        let d_out = self.activations(outputs, 1.0)?;
        self.check(
            Case { wide_outputs: 2, ..Case::adding("delta_backward", &shape) },
            [channels, vectors, vectors],
            |gradients| match tuned_cpu {
                Some(cpu) => cpu.delta_net_backward(problem, on_host, &d_out.host, gradients),
                None => reference::delta_net_backward(problem, on_host, &d_out.host, gradients),
            },
            |gpu, gradients| gpu.delta_net_backward(problem, on_device, d_out.view(), gradients),
        )
    }
}
