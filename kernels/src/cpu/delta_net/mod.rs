//! Gated DeltaNet, from the convolution on. A task computes one head of one sequence, a chunk of tokens at a time. The
//! forward pass holds one state, and the backward pass one for each chunk.

mod chunk;
mod decays;
mod head;
mod small;

use std::ops::Range;

use rayon::prelude::*;

use self::head::Head;
use self::small::Small;
use super::block::Block;
use super::{Cpu, row};
use crate::{Carried, DeltaHeads, DeltaInputs, DeltaNet};

impl Cpu {
    /// Writes `out`, [rows, value_heads * value_dim].
    pub fn delta_net(
        self,
        problem: &DeltaNet,
        inputs: DeltaInputs<&[f32]>,
        mut carried: Option<Carried<&[u32], &mut [f32]>>,
        out: &mut [f32],
    ) {
        let heads @ DeltaHeads { value_heads, key_dim, value_dim, .. } = problem.heads;
        let recent_len = heads.recent_len();
        let size = value_dim * key_dim;
        let filters = by_tap(heads, inputs.filters);
        let zeros = vec![0.0; recent_len];
        let mut out = Block::new(out, heads.outputs());
        let mut tasks = Vec::new();
        let mut states: Vec<_> = Vec::new();
        let advances = carried.as_ref().is_some_and(|carried| carried.advances);
        let carried_in = carried.as_mut().map(|Carried { slots, recent, states: all, .. }| {
            states.extend(all.chunks_exact_mut(size).map(Some));
            (*slots, &**recent)
        });
        for (sequence, rows) in problem.sequences().enumerate() {
            let inputs = of_sequence(heads, inputs, &rows, &filters);
            let mut out = out.take_rows(rows.len());
            let recent =
                carried_in.map_or(&zeros[..], |(slots, recent)| row(recent, slots[sequence] as usize, recent_len));
            for index in 0..value_heads {
                let at = carried_in.map(|(slots, _)| slots[sequence] as usize * value_heads + index);
                let stored = at.map(|at| states[at].take().expect("no slot is named twice"));
                tasks.push((Head { cpu: self, heads, index, inputs, recent }, stored, out.take_cols(value_dim)));
            }
        }
        tasks.into_par_iter().for_each(|(head, stored, out)| {
            let values = stored.as_ref().map_or_else(|| vec![0.0; size], |stored| stored.to_vec());
            let mut state = Small { values, cols: key_dim };
            vectorized!(self, head.forward(&mut state, out));
            if let Some(stored) = stored.filter(|_| advances) {
                stored.copy_from_slice(&state.values);
            }
        });

        let Some(Carried { slots, recent, advances: true, .. }) = carried else { return };
        for (rows, &slot) in problem.sequences().zip(slots) {
            let recent = &mut recent[slot as usize * recent_len..][..recent_len];
            let new = recent_len.min(rows.len() * heads.channels());
            recent.copy_within(new.., 0);
            recent[recent_len - new..].copy_from_slice(&inputs.qkv[rows.end * heads.channels() - new..][..new]);
        }
    }

    /// Adds to the gradients of `qkv`, the steps and the strengths, for sequences that start from zeros.
    pub fn delta_net_backward(
        self,
        problem: &DeltaNet,
        inputs: DeltaInputs<&[f32]>,
        d_out: &[f32],
        [d_qkv, d_steps, d_strengths]: [&mut [f32]; 3],
    ) {
        let heads @ DeltaHeads { key_heads, value_heads, key_dim, value_dim, .. } = problem.heads;
        let recent = &vec![0.0; heads.recent_len()][..];
        let filters = by_tap(heads, inputs.filters);
        let mut d_qkv = Block::new(d_qkv, heads.channels());
        let mut tasks = Vec::new();
        let mut d_gates = [Block::new(d_steps, value_heads * heads.decays()), Block::new(d_strengths, value_heads)];
        // Value heads that share a key head add to the same columns of dQ and dK, so one task takes them all.
        for rows in problem.sequences() {
            let mut d_qkv = d_qkv.take_rows(rows.len());
            let [mut d_steps, mut d_strengths] = d_gates.each_mut().map(|all| all.take_rows(rows.len()));
            let [mut dq, mut dk] = [(); 2].map(|()| d_qkv.take_cols(key_heads * key_dim));
            let inputs = of_sequence(heads, inputs, &rows, &filters);
            for first in (0..value_heads).step_by(heads.sharing()) {
                let value_heads_of_key = (first..first + heads.sharing()).map(|index| {
                    let head = Head { cpu: self, heads, index, inputs, recent };
                    (head, d_qkv.take_cols(value_dim), [d_steps.take_cols(heads.decays()), d_strengths.take_cols(1)])
                });
                let d_out = rows_of(d_out, &rows, heads.outputs());
                tasks.push((d_out, dq.take_cols(key_dim), dk.take_cols(key_dim), Vec::from_iter(value_heads_of_key)));
            }
        }
        tasks.into_par_iter().with_max_len(1).for_each(|(d_out, mut dq, mut dk, value_heads_of_key)| {
            for (head, mut dv, d_gates) in value_heads_of_key {
                vectorized!(self, head.backward(d_out, [&mut dq, &mut dk, &mut dv], d_gates));
            }
        });
    }
}

/// The filters as [taps, channels].
fn by_tap(heads: DeltaHeads, filters: &[f32]) -> Vec<f32> {
    (0..heads.taps).flat_map(|tap| filters[tap..].iter().step_by(heads.taps).copied()).collect()
}

fn rows_of<'a>(all: &'a [f32], rows: &Range<usize>, width: usize) -> &'a [f32] {
    &all[rows.start * width..rows.end * width]
}

fn of_sequence<'a>(
    heads: DeltaHeads,
    inputs: DeltaInputs<&'a [f32]>,
    rows: &Range<usize>,
    filters: &'a [f32],
) -> DeltaInputs<&'a [f32]> {
    let steps = rows_of(inputs.steps, rows, heads.value_heads * heads.decays());
    let strengths = rows_of(inputs.strengths, rows, heads.value_heads);
    DeltaInputs { qkv: rows_of(inputs.qkv, rows, heads.channels()), steps, strengths, filters, ..inputs }
}
