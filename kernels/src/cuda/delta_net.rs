//! Gated DeltaNet. Its scans go token by token in `f32` (`device/delta_net.cu`), or on the fast path a chunk at a time
//! on tensor cores (`device/delta_chunk.cu`).

use std::sync::Arc;

use super::launch::{Argument, Either, Launch, THREADS};
use super::{Buffer, Error, Gpu, Result, View, ViewMut};
use crate::{Carried, Decay, DeltaHeads, DeltaInputs, DeltaNet, Dtype, Segment};

// As in `delta_net.cu`.
const LINE_LANES: usize = 8;
const LONGEST_LINE: usize = 128;
// As in `delta_net.cuh` and `delta_chunk.cu`: the tokens in a chunk, and the floats in its `Scores`.
const CHUNK: usize = 16;
const SCORES_LEN: usize = 4 * CHUNK * CHUNK + 3 * CHUNK;
/// Sequences that are no longer than this on average, as in a decode step, go token by token.
const FEW_TOKENS: usize = 4;

type CarriedState<'a> = Option<Carried<View<'a, u32>, ViewMut<'a>>>;

/// A problem whose sequences' offsets have been uploaded. It encodes as `DeltaNet` in `delta_net.cuh`.
struct Uploaded {
    heads: DeltaHeads,
    starts: Arc<Buffer<u32>>,
    sequences: usize,
    rows: usize,
    is_chunked: bool,
    /// Where each channel has a decay: the running sums of their logarithms.
    channel_sums: Option<Buffer>,
}

impl Argument for Uploaded {
    fn encode(&self, words: &mut Vec<u64>) {
        let DeltaHeads { key_heads, value_heads, key_dim, value_dim, taps, decay } = self.heads;
        (self.starts.view(), self.sequences, self.rows).encode(words);
        ([key_heads, value_heads, key_dim, value_dim, taps], self.heads.query_length(), DeltaNet::EPSILON)
            .encode(words);
        let lowest = if let Decay::ByChannel { lowest } = decay { lowest } else { 0.0 };
        (lowest, self.channel_sums.as_ref().map(Buffer::view)).encode(words);
    }
}

/// Encodes as `Carried` in `delta_net.cuh`.
struct Slots<'a> {
    carried: Option<&'a Carried<View<'a, u32>, ViewMut<'a>>>,
    states_len: usize,
}

impl Argument for Slots<'_> {
    fn encode(&self, words: &mut Vec<u64>) {
        let states = self.carried.map(|carried| carried.states.view());
        let count = states.map_or(0, |states| states.rows(self.states_len));
        let recent = self.carried.map(|carried| carried.recent.view());
        (self.carried.map(|carried| carried.slots), count, recent, states).encode(words);
        self.carried.is_some_and(|carried| carried.advances).encode(words);
    }
}

impl Uploaded {
    /// For a kernel that uses `HeadVector`.
    fn per_vector<'a>(&self, kernel: &'a str) -> Launch<'a> {
        Launch::warp_per_row(kernel, self.rows * (2 * self.heads.key_heads + self.heads.value_heads))
    }

    /// For a kernel that uses `Scan`, and does `products` multiplications for each value of a state and each token.
    fn scan<'a>(&self, kernel: &'a str, lines: usize, products: usize) -> Launch<'a> {
        let threads = self.sequences * self.heads.value_heads * lines * LINE_LANES;
        Launch::new(kernel, threads.div_ceil(THREADS), THREADS)
            .flops(2 * products * self.rows * self.heads.states_len())
    }

    /// [`Uploaded::scan`] for a kernel in `delta_chunk.cu`, which takes three tensor-core products for each one.
    fn chunked_scan<'a>(&self, kernel: &'a str, products: usize) -> Launch<'a> {
        Launch::new(kernel, self.sequences * self.heads.value_heads, THREADS)
            .flops(6 * products * self.rows * self.heads.states_len())
    }

    fn slots<'a>(&self, carried: &'a CarriedState<'a>) -> Slots<'a> {
        Slots { carried: carried.as_ref(), states_len: self.heads.states_len() }
    }
}

/// The fields of `Gates` in `delta_net.cu`.
fn gate_inputs(inputs: DeltaInputs<View>) -> impl Argument {
    ([inputs.steps, inputs.strengths].map(Either), [inputs.log_rates, inputs.step_biases])
}

impl Gpu {
    /// Writes `out`, [rows, value_heads * value_dim]. It, and the inputs that vary by token, may be stored in bf16.
    pub fn delta_net(
        &self,
        problem: &DeltaNet,
        inputs: DeltaInputs<View>,
        carried: CarriedState,
        out: ViewMut,
    ) -> Result<()> {
        let net = self.upload_delta_net(problem, inputs)?;
        let heads = problem.heads;
        assert_eq!(out.len, net.rows * heads.outputs());
        if let Some(Carried { slots, recent, states, .. }) = &carried {
            let slot_count = states.view().rows(heads.states_len());
            assert!(slots.len == net.sequences && recent.len == slot_count * heads.recent_len());
        }
        let slots = net.slots(&carried);
        let [prepared, gates] = self.prepare(&net, inputs, &carried)?;
        let out = Either(out.blank());
        if net.is_chunked {
            let saved = ([prepared.view(), gates.view()], [None::<View>; 3]);
            let scores = self.chunk_scores(&net, &saved)?;
            self.launch(
                net.chunked_scan("delta_chunk_forward", 3),
                &[&net, &saved, &scores.view(), &slots, &false, &out],
            )?;
        } else {
            let launch = net.scan("delta_forward", heads.value_dim, 3);
            self.launch(launch, &[&net, &prepared.view(), &gates.view(), &slots, &false, &out])?;
        }
        if carried.as_ref().is_none_or(|carried| !carried.advances) {
            return Ok(());
        }
        let launch = Launch::per_value("delta_remember", net.sequences * heads.channels());
        self.launch(launch, &[&net, &Either(inputs.qkv), &slots])
    }

    /// Adds to the gradients of `qkv`, the steps and the strengths, for sequences that start from zeros.
    pub fn delta_net_backward(
        &self,
        problem: &DeltaNet,
        inputs: DeltaInputs<View>,
        d_out: View,
        [d_qkv, d_steps, d_strengths]: [ViewMut; 3],
    ) -> Result<()> {
        let net = self.upload_delta_net(problem, inputs)?;
        let heads = problem.heads;
        let vectors = inputs.strengths.len;
        let filters = inputs.filters;
        assert!([d_out.len, d_qkv.len] == [vectors * heads.value_dim, inputs.qkv.len]);
        assert!([d_steps.len, d_strengths.len] == [inputs.steps.len, vectors]);
        // `d_out` is copied even if it is `f32`, since the scans need it aligned to 16 bytes.
        let mut aligned = self.allocate_in(Dtype::F32, d_out.len)?;
        self.add_scaled(d_out, 1.0, aligned.blank())?;
        let [prepared, gates] = self.prepare(&net, inputs, &None)?;
        let saved = [prepared.view(), gates.view(), aligned.view()];
        let mut w = self.allocate::<f32>(d_out.len)?;
        let mut du = self.allocate::<f32>(d_out.len)?;
        let known = (saved, [None::<View>; 2]);
        if net.is_chunked {
            let scores = self.chunk_scores(&net, &known)?;
            let launch = net.chunked_scan("delta_chunk_forward", 2);
            self.launch(launch, &[&net, &known, &scores.view(), &net.slots(&None), &true, &w.blank()])?;
            self.launch(
                net.chunked_scan("delta_chunk_backward_writes", 3),
                &[&net, &known, &scores.view(), &du.blank()],
            )?;
        } else {
            let launch = net.scan("delta_forward", heads.value_dim, 2);
            self.launch(launch, &[&net, &saved[0], &saved[1], &net.slots(&None), &true, &w.blank()])?;
            self.launch(net.scan("delta_backward_writes", heads.value_dim, 3), &[&net, &known, &du.blank()])?;
        }

        let saved = (saved, w.view(), du.view());
        let mut partials = self.allocate::<f32>(3 * vectors * heads.key_dim)?;
        if net.is_chunked {
            let scores = self.chunk_scores(&net, &saved)?;
            for kernel in ["delta_chunk_backward_reads", "delta_chunk_backward_keys"] {
                self.launch(net.chunked_scan(kernel, 3), &[&net, &saved, &scores.view(), &partials.blank()])?;
            }
        } else {
            self.launch(net.scan("delta_backward_keys", heads.key_dim, 6), &[&net, &saved, &partials.blank()])?;
        }
        let mut d_sums = self.allocate::<f32>(inputs.steps.len)?;
        let launch = Launch::warp_per_row("delta_backward_gates", vectors);
        self.launch(launch, &[&net, &saved, &partials.view(), &d_sums.blank(), &Either(d_strengths)])?;
        let launch =
            Launch::new("delta_backward_steps", (net.sequences * inputs.step_biases.len).div_ceil(THREADS), THREADS);
        self.launch(launch, &[&net, &gate_inputs(inputs), &d_sums.view(), &Either(d_steps)])?;

        let x = Either(inputs.qkv);
        let mut d_sums = self.allocate::<f32>(d_qkv.len)?;
        let launch = net.per_vector("delta_backward_prepare");
        self.launch(launch, &[&net, &x, &filters, &saved, &partials.view(), &d_sums.blank()])?;
        let launch = Launch::per_row("delta_backward_convolve", net.rows, heads.channels());
        self.launch(launch, &[&net, &filters, &d_sums.view(), &Either(d_qkv)])
    }

    /// The `Scores` of every chunk and head. `saved` encodes as `Backward` in `delta_net.cuh`.
    fn chunk_scores(&self, net: &Uploaded, saved: &dyn Argument) -> Result<Buffer> {
        let count = (net.rows / CHUNK + net.sequences) * net.heads.value_heads;
        let mut scores = self.allocate(count * SCORES_LEN)?;
        self.launch(Launch::warp_per_row("delta_chunk_scores", count), &[net, saved, &scores.blank()])?;
        Ok(scores)
    }

    /// Computes the queries, keys and values that the delta rule takes, and each token's decay and strength.
    fn prepare(&self, net: &Uploaded, inputs: DeltaInputs<View>, carried: &CarriedState) -> Result<[Buffer; 2]> {
        let x = Either(inputs.qkv);
        let vectors = inputs.strengths.len;
        let slots = net.slots(carried);
        let mut prepared = self.allocate(inputs.qkv.len)?;
        let mut gates = self.allocate(2 * vectors)?;
        self.launch(net.per_vector("delta_prepare"), &[net, &x, &inputs.filters, &slots, &prepared.blank()])?;
        let launch = Launch::per_value("delta_gates", vectors);
        self.launch(launch, &[net, &gate_inputs(inputs), &gates.blank()])?;
        Ok([prepared, gates])
    }

    fn upload_delta_net(&self, problem: &DeltaNet, inputs: DeltaInputs<View>) -> Result<Uploaded> {
        let heads = problem.heads;
        let rows = problem.rows();
        if [heads.key_dim, heads.value_dim].iter().any(|&size| size > LONGEST_LINE || !size.is_multiple_of(4)) {
            let limit = format!("a multiple of 4 up to {LONGEST_LINE}");
            return Err(Error::Message(format!(
                "on a GPU, linear attention's head size is {limit}; set model.device = \"cpu\""
            )));
        }
        assert!([inputs.qkv.len, inputs.filters.len] == [rows, heads.taps].map(|count| count * heads.channels()));
        let decays = heads.decays();
        let gates = [inputs.steps, inputs.strengths, inputs.log_rates, inputs.step_biases];
        assert!(gates.map(|view| view.len) == [rows * decays, rows, 1, decays].map(|count| count * heads.value_heads));
        let segments: Vec<_> = problem.lengths.iter().copied().map(Segment::whole).collect();
        let sequences = segments.len();
        let is_chunked = inputs.qkv.in_bf16 && rows > FEW_TOKENS * sequences && self.trusts("delta_chunk");
        let mut net =
            Uploaded { heads, starts: self.starts_of(&segments)?, sequences, rows, is_chunked, channel_sums: None };
        if heads.decay != Decay::ByHead {
            let mut sums = self.allocate(inputs.steps.len)?;
            let pieces = if is_chunked { rows / CHUNK + sequences } else { rows };
            let launch = Launch::per_row("delta_channel_sums", pieces, inputs.step_biases.len);
            self.launch(launch, &[&net, &gate_inputs(inputs), &is_chunked, &sums.blank()])?;
            net.channel_sums = Some(sums);
        }
        Ok(net)
    }
}
