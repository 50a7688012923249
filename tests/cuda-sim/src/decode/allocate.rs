//! Gives each register a row, and reuses the rows of dead ones.
//!
//! PTX has a register for every value: thousands in a large kernel, or megabytes for a block. Only a few hundred are
//! live at a time, and those fit in the CPU's cache.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::builder::{Builder, Draft, Origin, Virtual};
use crate::Result;
use crate::error::ensure;
use crate::machine::{Action, Guard, Instruction, MAX_ARGS, Program, Register};

pub(super) fn program(builder: Builder, dynamic_shared_start: u64) -> Result<Program> {
    let blocks = basic_blocks(&builder);
    let live_in = liveness(&builder, &blocks);
    let spans = spans(&builder, &blocks, &live_in);
    let (rows, row_count) = assign_rows(&builder, &spans);
    ensure!(row_count <= usize::from(Register::MAX), Unsupported, "{row_count} registers are live at once");

    let row = |register: Virtual| rows[register.0] as Register;
    let mut constants = Vec::new();
    let mut specials = Vec::new();
    let mut undefined = Vec::new();
    for register in live_in[0].iter() {
        let (ty, origin) = builder.registers[register.0];
        let row = row(register);
        match origin {
            Origin::Constant(bits) => constants.push((row, ty.is_wide(), bits)),
            Origin::DynamicShared => constants.push((row, ty.is_wide(), dynamic_shared_start)),
            Origin::Special(special) => specials.push((row, special)),
            Origin::Declared | Origin::Scratch => undefined.extend(row..=row + Register::from(ty.is_wide())),
        }
    }
    let finish = |draft: Draft| {
        let mut args = [0; MAX_ARGS];
        for (index, &register) in draft.outputs.iter().chain(&draft.inputs).enumerate() {
            args[index] = row(register);
        }
        let action = match draft.action {
            Action::Branch(label) => Action::Branch(builder.labels[label]),
            action => action,
        };
        let guard = draft.guard.map(|Guard { predicate, negated }| Guard { predicate: row(predicate), negated });
        Instruction { action, args, guard, line: draft.line }
    };
    let code = builder.drafts.into_iter().map(finish).collect();
    Ok(Program { code, rows: row_count, constants, specials, undefined })
}

struct BasicBlock {
    drafts: Range<usize>,
    successors: Vec<usize>,
}

fn basic_blocks(builder: &Builder) -> Vec<BasicBlock> {
    let jumps = |draft: &Draft| matches!(draft.action, Action::Branch(_) | Action::Exit);
    let after_jumps = builder.drafts.iter().zip(1..).filter(|(draft, _)| jumps(draft)).map(|(_, next)| next);
    // The code ends with an exit, so the last of these is its end.
    let mut starts: Vec<usize> = after_jumps.chain(builder.labels.iter().copied()).chain([0]).collect();
    starts.sort_unstable();
    starts.dedup();
    let block = |(index, bounds): (usize, &[usize])| {
        let last = &builder.drafts[bounds[1] - 1];
        let mut successors = Vec::from_iter((last.guard.is_some() || !jumps(last)).then_some(index + 1));
        if let Action::Branch(label) = last.action {
            successors.push(starts.partition_point(|&start| start < builder.labels[label]));
        }
        BasicBlock { drafts: bounds[0]..bounds[1], successors }
    };
    starts.windows(2).enumerate().map(block).collect()
}

/// For each block, the registers whose values on entry may still be read.
fn liveness(builder: &Builder, blocks: &[BasicBlock]) -> Vec<Set> {
    let empty = Set(vec![0; builder.registers.len().div_ceil(64)]);
    let mut live_in = vec![empty.clone(); blocks.len()];
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for (index, block) in blocks.iter().enumerate().rev() {
            let mut live = empty.clone();
            block.successors.iter().for_each(|&successor| live.unite(&live_in[successor]));
            for draft in builder.drafts[block.drafts.clone()].iter().rev() {
                // A guarded write may leave the old value, but a scratch register is read under the same guard.
                let replaced =
                    |output: &&Virtual| draft.guard.is_none() || builder.registers[output.0].1 == Origin::Scratch;
                draft.outputs.iter().filter(replaced).for_each(|&output| live.set(output, false));
                reads(draft).for_each(|input| live.set(input, true));
            }
            changed |= live != live_in[index];
            live_in[index] = live;
        }
    }
    live_in
}

fn reads(draft: &Draft) -> impl Iterator<Item = Virtual> {
    draft.inputs.iter().copied().chain(draft.guard.map(|guard| guard.predicate))
}

/// For each register in use, the first and the last instruction at which it is live.
fn spans(builder: &Builder, blocks: &[BasicBlock], live_in: &[Set]) -> Vec<Option<(usize, usize)>> {
    let mut spans = vec![None; builder.registers.len()];
    let mut cover = |register: Virtual, at: usize| {
        let (first, last) = spans[register.0].unwrap_or((at, at));
        spans[register.0] = Some((first.min(at), last.max(at)));
    };
    for (block, live) in blocks.iter().zip(live_in) {
        live.iter().for_each(|register| cover(register, block.drafts.start));
        let live_out = block.successors.iter().flat_map(|&successor| live_in[successor].iter());
        live_out.for_each(|register| cover(register, block.drafts.end - 1));
    }
    for (at, draft) in builder.drafts.iter().enumerate() {
        reads(draft).chain(draft.outputs.iter().copied()).for_each(|register| cover(register, at));
    }
    // A constant is set once for all the blocks that a warp will run.
    for register in live_in[0].iter() {
        if matches!(builder.registers[register.0].1, Origin::Constant(_) | Origin::DynamicShared) {
            cover(register, usize::MAX);
        }
    }
    spans
}

/// Linear scan. Returns each register's row, and how many rows there are.
fn assign_rows(builder: &Builder, spans: &[Option<(usize, usize)>]) -> (Vec<usize>, usize) {
    let mut order: Vec<_> = spans.iter().zip(0..).filter_map(|(span, register)| Some(((*span)?, register))).collect();
    order.sort_unstable();
    let width = |register: usize| usize::from(builder.type_of(Virtual(register)).is_wide());
    let mut rows = vec![0; spans.len()];
    let mut row_count = 0;
    let mut free = [Vec::new(), Vec::new()];
    let mut live = BinaryHeap::new();
    for ((first, last), register) in order {
        while let Some(&Reverse((end, dead))) = live.peek()
            && end < first
        {
            live.pop();
            free[width(dead)].push(rows[dead]);
        }
        rows[register] = free[width(register)].pop().unwrap_or_else(|| {
            let row = row_count;
            row_count += 1 + width(register);
            row
        });
        live.push(Reverse((last, register)));
    }
    (rows, row_count)
}

#[derive(Clone, PartialEq)]
struct Set(Vec<u64>);

impl Set {
    fn set(&mut self, Virtual(index): Virtual, member: bool) {
        let word = &mut self.0[index / 64];
        *word = *word & !(1 << (index % 64)) | u64::from(member) << (index % 64);
    }

    fn unite(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(word, other)| *word |= other);
    }

    fn iter(&self) -> impl Iterator<Item = Virtual> {
        let words = self.0.iter().enumerate().filter(|&(_, &word)| word != 0);
        words.flat_map(|(at, word)| {
            (0..64).filter(move |bit| word >> bit & 1 == 1).map(move |bit| Virtual(at * 64 + bit))
        })
    }
}
