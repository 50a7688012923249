//! A block of a decoder or a vision tower: the unit of gradient checkpointing and of pipeline stages.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use vlft_ops::{Tape, Var};

use super::{Cache, HiddenStates, Sequences};

/// A family whose blocks are no [`super::PreNormBlock`] implements this itself.
pub(crate) trait Block: Send + Sync {
    /// The result's `x` has only the rows that [`Sequences::output_rows`] selects.
    fn forward(&self, context: &Context, states: HiddenStates) -> Result<HiddenStates>;
}

/// How a forward pass is run.
pub struct Pass<'a> {
    pub tape: &'a Tape,
    /// How many of a stage's first blocks use gradient checkpointing. If any does, so do all of the vision tower's.
    pub recomputed_layers: usize,
}

/// What a block gets beside its hidden states.
pub(crate) struct Context<'a> {
    pub(crate) tape: &'a Tape,
    pub(crate) sequences: &'a Rc<Sequences>,
    /// Only in generation.
    pub(crate) cache: Option<&'a Cache<'a>>,
}

impl Context<'_> {
    /// With `recompute`, the tape keeps only the block's input, and runs the block again in the backward pass.
    pub(crate) fn run(&self, block: &Arc<dyn Block>, states: HiddenStates, recompute: bool) -> Result<HiddenStates> {
        if !recompute {
            return block.forward(self, states);
        }
        let block = block.clone();
        let sequences = self.sequences.clone();
        let forward =
            move |tape: &Tape| block.forward(&Context { tape, sequences: &sequences, cache: None }, states.clone());
        self.tape.checkpoint(forward, HiddenStates::vars_mut)
    }
}

impl Pass<'_> {
    pub(crate) fn run_tower_block(&self, block: &Arc<dyn Block>, sequences: &Rc<Sequences>, x: Var) -> Result<Var> {
        let context = Context { tape: self.tape, sequences, cache: None };
        Ok(context.run(block, x.into(), self.recomputed_layers > 0)?.x)
    }
}
