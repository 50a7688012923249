//! Gated DeltaNet, always in `f32`. `device/delta_net.cu` has the method.

use std::sync::Arc;

use super::launch::{Argument, Either, Launch, THREADS};
use super::{Buffer, Error, Gpu, Result, View, ViewMut};
use crate::{Carried, DeltaHeads, DeltaInputs, DeltaNet, Dtype, Segment};

// As in `delta_net.cu`.
const LINE_LANES: usize = 8;
const LONGEST_LINE: usize = 128;

type OnDevice<'a> = Option<Carried<View<'a, u32>, ViewMut<'a>>>;

/// A problem with its sequences on the device: the kernels' `DeltaNet`.
struct Placed {
    heads: DeltaHeads,
    starts: Arc<Buffer<u32>>,
    sequences: usize,
    rows: usize,
}

impl Argument for Placed {
    fn encode(&self, words: &mut Vec<u64>) {
        let DeltaHeads { key_heads, value_heads, key_dim, value_dim, taps } = self.heads;
        (self.starts.view(), self.sequences, self.rows).encode(words);
        ([key_heads, value_heads, key_dim, value_dim, taps], self.heads.query_length(), DeltaNet::EPSILON)
            .encode(words);
    }
}

/// The kernels' `Carried`, with the values in a slot of its states.
struct Slots<'a>(&'a OnDevice<'a>, usize);

impl Argument for Slots<'_> {
    fn encode(&self, words: &mut Vec<u64>) {
        let carried = self.0.as_ref();
        (carried.map(|carried| carried.slots), carried.map_or(0, |carried| carried.states.view().rows(self.1)))
            .encode(words);
        [carried.map(|carried| carried.recent.view()), carried.map(|carried| carried.states.view())].encode(words);
    }
}

impl Placed {
    /// For a kernel that uses `HeadVector`.
    fn per_vector<'a>(&self, kernel: &'a str) -> Launch<'a> {
        Launch::warp_per_row(kernel, self.rows * (2 * self.heads.key_heads + self.heads.value_heads))
    }

    /// For a kernel that uses `Scan`, and meets each value of a state `products` times for each token.
    fn scan<'a>(&self, kernel: &'a str, lines: usize, products: usize) -> Launch<'a> {
        let threads = self.sequences * self.heads.value_heads * lines * LINE_LANES;
        Launch::new(kernel, threads.div_ceil(THREADS), THREADS)
            .flops(2 * products * self.rows * self.heads.states_len())
    }

    fn slots<'a>(&self, carried: &'a OnDevice<'a>) -> Slots<'a> {
        Slots(carried, self.heads.states_len())
    }
}

/// The kernels' `Gates`.
fn gate_inputs(inputs: DeltaInputs<View>) -> [View; 4] {
    [inputs.steps, inputs.strengths, inputs.log_rates, inputs.step_biases]
}

impl Gpu {
    /// Writes `out`, [rows, value_heads * value_dim]. Only it and `qkv` may be in bf16.
    pub fn delta_net(
        &self,
        problem: &DeltaNet,
        inputs: DeltaInputs<View>,
        carried: OnDevice,
        out: ViewMut,
    ) -> Result<()> {
        let placed = self.placed_delta_net(problem, inputs)?;
        let heads = problem.heads;
        assert_eq!(out.len, placed.rows * heads.outputs());
        if let Some(Carried { slots, recent, states }) = &carried {
            let [kept, size] = heads.carried();
            assert!(slots.len == placed.sequences && recent.len == states.view().rows(size) * kept);
        }
        let slots = placed.slots(&carried);
        let [prepared, gates] = self.prepare(&placed, inputs, &carried)?;
        let launch = placed.scan("delta_forward", heads.value_dim, 3);
        self.launch(launch, &[&placed, &prepared.view(), &gates.view(), &slots, &false, &Either(out.blank())])?;
        if carried.is_none() {
            return Ok(());
        }
        let launch = Launch::per_value("delta_remember", placed.sequences * heads.channels());
        self.launch(launch, &[&placed, &Either(inputs.qkv), &slots])
    }

    /// Adds to the gradients of `qkv`, the steps and the strengths, for sequences that start from zeros.
    pub fn delta_net_backward(
        &self,
        problem: &DeltaNet,
        inputs: DeltaInputs<View>,
        d_out: View,
        [d_qkv, d_steps, d_strengths]: [ViewMut; 3],
    ) -> Result<()> {
        let placed = self.placed_delta_net(problem, inputs)?;
        let heads = problem.heads;
        let vectors = inputs.steps.len;
        let filters = inputs.filters;
        assert!([d_out.len, d_qkv.len] == [vectors * heads.value_dim, inputs.qkv.len]);
        assert!([d_steps.len, d_strengths.len] == [vectors; 2]);
        // A copy even in `f32`, since the scans read it in aligned fours.
        let mut aligned = self.allocate_in(Dtype::F32, d_out.len)?;
        self.add_scaled(d_out, 1.0, aligned.blank())?;
        let [prepared, gates] = self.prepare(&placed, inputs, &None)?;
        let known = [prepared.view(), gates.view(), aligned.view()];
        let mut w = self.allocate::<f32>(d_out.len)?;
        let mut du = self.allocate::<f32>(d_out.len)?;
        let launch = placed.scan("delta_forward", heads.value_dim, 2);
        self.launch(launch, &[&placed, &known[0], &known[1], &placed.slots(&None), &true, &w.blank()])?;
        let launch = placed.scan("delta_backward_writes", heads.value_dim, 3);
        self.launch(launch, &[&placed, &(known, [None::<View>; 2]), &du.blank()])?;

        let known = (known, w.view(), du.view());
        let mut shares = self.allocate::<f32>(3 * vectors * heads.key_dim)?;
        self.launch(placed.scan("delta_backward_keys", heads.key_dim, 6), &[&placed, &known, &shares.blank()])?;
        let mut d_sums = self.allocate::<f32>(vectors)?;
        let launch = Launch::warp_per_row("delta_backward_gates", vectors);
        self.launch(launch, &[&placed, &known, &shares.view(), &d_sums.blank(), &Either(d_strengths)])?;
        let launch =
            Launch::new("delta_backward_steps", (placed.sequences * heads.value_heads).div_ceil(THREADS), THREADS);
        self.launch(launch, &[&placed, &gate_inputs(inputs), &d_sums.view(), &Either(d_steps)])?;

        let x = Either(inputs.qkv);
        let mut d_sums = self.allocate::<f32>(d_qkv.len)?;
        let launch = placed.per_vector("delta_backward_prepare");
        self.launch(launch, &[&placed, &x, &filters, &known, &shares.view(), &d_sums.blank()])?;
        let launch = Launch::per_row("delta_backward_convolve", placed.rows, heads.channels());
        self.launch(launch, &[&placed, &filters, &d_sums.view(), &Either(d_qkv)])
    }

    /// The rule's queries, keys and values, and each token's decay and strength.
    fn prepare(&self, placed: &Placed, inputs: DeltaInputs<View>, carried: &OnDevice) -> Result<[Buffer; 2]> {
        let x = Either(inputs.qkv);
        let vectors = inputs.steps.len;
        let slots = placed.slots(carried);
        let mut prepared = self.allocate(inputs.qkv.len)?;
        let mut gates = self.allocate(2 * vectors)?;
        self.launch(placed.per_vector("delta_prepare"), &[placed, &x, &inputs.filters, &slots, &prepared.blank()])?;
        let launch = Launch::per_value("delta_gates", vectors);
        self.launch(launch, &[&gate_inputs(inputs), &placed.heads.value_heads, &(vectors as u64), &gates.blank()])?;
        Ok([prepared, gates])
    }

    fn placed_delta_net(&self, problem: &DeltaNet, inputs: DeltaInputs<View>) -> Result<Placed> {
        let heads = problem.heads;
        let rows = problem.rows();
        if [heads.key_dim, heads.value_dim].iter().any(|&size| size > LONGEST_LINE || !size.is_multiple_of(4)) {
            let limit = format!("a multiple of 4 up to {LONGEST_LINE}");
            return Err(Error::Message(format!(
                "on a GPU, linear attention's head size is {limit}; set model.device = \"cpu\""
            )));
        }
        assert!([inputs.qkv.len, inputs.filters.len] == [rows, heads.taps].map(|count| count * heads.channels()));
        assert!(gate_inputs(inputs).map(|view| view.len) == [rows, rows, 1, 1].map(|count| count * heads.value_heads));
        let segments: Vec<_> = problem.lengths.iter().copied().map(Segment::whole).collect();
        Ok(Placed { heads, starts: self.starts_of(&segments)?, sequences: segments.len(), rows })
    }
}
