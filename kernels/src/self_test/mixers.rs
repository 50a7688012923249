//! The cases of cached attention and Gated DeltaNet, for the CPU and a GPU alike.

use super::harness::{Case, KernelTest, check, on_host};
use super::samples::Sample;
#[cfg(feature = "cuda")]
use super::upload::OnGpu;
use crate::{
    Attention, AttentionHeads, AttentionInputs, AttentionMask, Carried, Cost, Decay, DeltaHeads, DeltaInputs, DeltaNet,
    Segment, SelectedKeys,
};

/// `segments` has the number of queries and of keys in each sequence.
pub(super) fn packed(
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    causal: bool,
    segments: &[[usize; 2]],
) -> Attention {
    let segments = segments.iter().map(|&[queries, keys]| Segment { queries, keys }).collect();
    let mask = AttentionMask { causal, ..AttentionMask::default() };
    Attention { shape: AttentionHeads::new(heads, kv_heads, head_dim), mask, segments }
}

/// A sliding window that is shorter than an image, and a scale other than the usual one. The queries of the second
/// sequence start inside an image, and see none of its first 64 keys.
pub(super) fn sliding(heads: usize, kv_heads: usize, head_dim: usize, [queries, window]: [usize; 2]) -> Attention {
    let keys = 70 + window + 9;
    let Attention { shape, segments, .. } = packed(heads, kv_heads, head_dim, true, &[[queries; 2], [9, keys]]);
    let bidirectional_spans = vec![1..3, 5..window + 11, queries + keys - 12..queries + keys - 4];
    let mask = AttentionMask { causal: true, window: Some(window), bidirectional_spans, selected: None };
    Attention { shape: AttentionHeads { scale: 0.8 * shape.scale, ..shape }, mask, segments }
}

/// About half of the pools of three keys, at random. The first 70 keys of the last query are all hidden.
fn random_selection(test: &mut impl KernelTest, own_positions: impl Iterator<Item = usize>) -> SelectedKeys {
    let positions = Vec::from_iter(own_positions);
    let words = (positions.iter().max().unwrap_or(&0) / 3 + 1).div_ceil(32);
    let mut bits = Vec::from_iter((0..positions.len() * words).map(|_| test.random().bits()));
    bits[(positions.len() - 1) * words] &= u32::MAX << 24;
    for (query, position) in positions.into_iter().enumerate() {
        bits[query * words + position / 3 / 32] |= 1 << (position / 3 % 32);
    }
    SelectedKeys { pool_size: 3, words, bits }
}

/// Causal attention to a random selection of keys.
pub(super) fn sparse(test: &mut impl KernelTest, heads: usize, head_dim: usize, segments: &[[usize; 2]]) -> Attention {
    let mut problem = packed(heads, heads, head_dim, true, segments);
    let positions = segments.iter().flat_map(|&[queries, keys]| keys - queries..keys);
    problem.mask.selected = Some(random_selection(test, positions));
    problem
}

/// `spans` has each query's first key and its number of keys, in a cache of 280 rows.
pub(super) fn cached_attention(test: &mut impl KernelTest, problem: AttentionHeads, spans: &[u32]) {
    cached_attention_to(test, problem, spans, None);
}

/// [`cached_attention`] to a random selection of keys. Overlapping spans start alike.
pub(super) fn sparse_cached_attention(test: &mut impl KernelTest, problem: AttentionHeads, spans: &[u32]) {
    let selected = random_selection(test, spans.chunks(2).map(|span| span[1] as usize - 1));
    cached_attention_to(test, problem, spans, Some(&selected));
}

fn cached_attention_to(
    test: &mut impl KernelTest,
    problem: AttentionHeads,
    spans: &[u32],
    selected: Option<&SelectedKeys>,
) {
    let AttentionHeads { heads, kv_heads, head_dim, .. } = problem;
    let queries = spans.len() / 2;
    let spans = Sample::new(spans.to_vec());
    let q = test.activations(queries * heads * head_dim, 2.0);
    let [k, v] = [2.0, 1.0].map(|range| test.activations(280 * kv_heads * head_dim, range));
    let case = Case::writing("cached_attention", &format!("{queries} queries, {heads} heads of {head_dim}"));
    check!(
        test,
        Case { cpu_tolerance: 2e-6, ..case },
        [q.len()],
        |[out]| cached_attention(problem, &spans, selected, AttentionInputs { q: &q, k: &k, v: &v }, out),
        |gpu, [out]| gpu.cached_attention(problem, spans.on(gpu)?, selected, [q.on(gpu)?, k.on(gpu)?, v.on(gpu)?], out)
    );
}

/// A Gated DeltaNet problem with random inputs.
pub(super) struct DeltaSample {
    pub(super) problem: DeltaNet,
    pub(super) inputs: DeltaInputs<Sample>,
}

impl DeltaSample {
    pub(super) fn new(
        test: &mut impl KernelTest,
        [key_heads, value_heads]: [usize; 2],
        [key_dim, value_dim]: [usize; 2],
        lengths: &[usize],
    ) -> Self {
        let heads = DeltaHeads { key_heads, value_heads, key_dim, value_dim, taps: 4, decay: Decay::ByHead };
        let problem = DeltaNet { heads, lengths: lengths.to_vec() };
        let inputs = DeltaInputs {
            qkv: test.activations(problem.rows() * heads.channels(), 2.0),
            steps: test.sample(problem.rows() * value_heads, 3.0),
            strengths: test.sample(problem.rows() * value_heads, 3.0),
            filters: test.sample(heads.channels() * heads.taps, 1.0),
            log_rates: test.sample(value_heads, 1.0),
            step_biases: test.sample(value_heads, 1.0),
        };
        Self { problem, inputs }
    }

    /// Two heads on one key head: one hardly forgets, so that its state counts across chunks, and one forgets quickly.
    #[cfg(feature = "cuda")]
    pub(super) fn remembering(test: &mut impl KernelTest, dims: [usize; 2], lengths: &[usize]) -> Self {
        let mut sample = Self::new(test, [1, 2], dims, lengths);
        sample.inputs.log_rates = Sample::new(vec![-5.0, 1.0]);
        sample
    }

    /// With a decay for each channel, from those that remember across chunks to those at the lower bound.
    pub(super) fn by_channel(mut self, test: &mut impl KernelTest) -> Self {
        self.problem.heads.decay = Decay::ByChannel { lowest: Decay::LOWEST };
        let DeltaHeads { value_heads, key_dim, .. } = self.problem.heads;
        self.inputs.steps = test.activations(self.problem.rows() * value_heads * key_dim, 3.0);
        self.inputs.step_biases = test.sample(value_heads * key_dim, 9.0);
        self.inputs.log_rates = test.sample(value_heads, 0.5);
        self
    }

    pub(super) fn on_host(&self) -> DeltaInputs<&[f32]> {
        self.inputs.map(|sample| &sample[..])
    }

    #[cfg(feature = "cuda")]
    fn on(&self, gpu: &crate::cuda::Gpu) -> crate::cuda::Result<DeltaInputs<crate::cuda::View<'_>>> {
        let DeltaInputs { qkv, steps, strengths, filters, log_rates, step_biases } = self.inputs.map(|x| x.on(gpu));
        Ok(DeltaInputs {
            qkv: qkv?,
            steps: steps?,
            strengths: strengths?,
            filters: filters?,
            log_rates: log_rates?,
            step_biases: step_biases?,
        })
    }

    /// The forward pass from carried states, and the backward pass.
    pub(super) fn check(&self, test: &mut impl KernelTest) {
        self.check_path(test, false);
    }

    /// `chunked` is a GPU's fast path, which needs activations in bf16 and sequences of more than a few tokens.
    pub(super) fn check_path(&self, test: &mut impl KernelTest, chunked: bool) {
        let problem @ &DeltaNet { heads, .. } = &self.problem;
        let rows = problem.rows();
        let sequences = problem.lengths.len();
        let outputs = rows * heads.outputs();
        let shape = format!("{rows} rows in {sequences} sequences, {} heads of {}", heads.value_heads, heads.value_dim);
        let case = |case: Case, cpu_kernel, passes: usize| Case {
            kernel: if chunked { "delta_chunk".into() } else { case.kernel.clone() },
            fast: chunked,
            f32_outputs: 2,
            has_slow_reference: true,
            ..case.on_cpu(cpu_kernel, 1e-5, Cost::once(passes * 6 * outputs * heads.key_dim, 0))
        };

        // The sequences take the slots in reverse order, and slot 0 must stay unchanged.
        let slots = Sample::new((1..=sequences as u32).rev().collect());
        let first_recent = test.sample((sequences + 1) * heads.recent_len(), 2.0);
        let first_states = test.sample((sequences + 1) * heads.states_len(), 1.0);
        for advances in [true, false] {
            test.check(
                case(Case::writing("delta_forward", &shape), "delta_net", 1),
                [outputs, first_recent.len(), first_states.len()],
                |cpu, [out, recent, states]| {
                    recent.copy_from_slice(&first_recent);
                    states.copy_from_slice(&first_states);
                    let carried = Carried { slots: &slots[..], recent, states, advances };
                    on_host!(cpu, delta_net(problem, self.on_host(), Some(carried), out));
                },
                #[cfg(feature = "cuda")]
                |gpu, [out, mut recent, mut states]| {
                    gpu.copy(first_recent.on(gpu)?, recent.reborrow())?;
                    gpu.copy(first_states.on(gpu)?, states.reborrow())?;
                    let carried = Carried { slots: slots.on(gpu)?, recent, states, advances };
                    gpu.delta_net(problem, self.on(gpu)?, Some(carried), out)
                },
            );
        }

        let d_out = test.activations(outputs, 1.0);
        check!(
            test,
            case(Case::adding("delta_backward", &shape), "delta_net_backward", 2),
            [self.inputs.qkv.len(), self.inputs.steps.len(), self.inputs.strengths.len()],
            |gradients| delta_net_backward(problem, self.on_host(), &d_out, gradients),
            |gpu, gradients| gpu.delta_net_backward(problem, self.on(gpu)?, d_out.on(gpu)?, gradients)
        );
    }
}
