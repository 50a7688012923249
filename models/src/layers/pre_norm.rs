//! The pre-norm transformer block: `x += mixer(norm(x))`, then `x += feed_forward(norm(x))`.

use std::sync::Arc;

use anyhow::Result;
use vlft_ops::{Tape, Var};

use super::{Block, Context, HiddenStates, NewNorm, Norm};
use crate::config::TextConfig;
use crate::registry::Scope;

/// A token mixer: attention, or linear attention.
pub(crate) trait Mixer: Send + Sync {
    /// `residual + self(x)`. The residual and the result have only the [`super::Sequences::output_rows`].
    fn forward(&self, context: &Context, x: &Var, residual: &Var) -> Result<Var>;
    /// Whether a [`super::Linear::in_f32`] reads `x`, so that the norm must not round it.
    fn needs_f32_input(&self) -> bool {
        false
    }
}

/// An MLP, or a mixture of experts.
pub(crate) trait FeedForward: Send + Sync {
    /// `x + self(norm(x))`. The layer applies the norm, so that a router can share its kernel.
    fn add_to(&self, tape: &Tape, x: &Var, norm: &Norm) -> Result<Var>;
}

pub(crate) struct PreNormBlock {
    norms: [Norm; 2],
    mixer: Box<dyn Mixer>,
    feed_forward: Box<dyn FeedForward>,
}

impl PreNormBlock {
    pub(crate) fn with_norms(
        norms: [Norm; 2],
        mixer: Box<dyn Mixer>,
        feed_forward: Box<dyn FeedForward>,
    ) -> Arc<dyn Block> {
        Arc::new(Self { norms, mixer, feed_forward })
    }

    /// With the norms that a Llama-style decoder has.
    pub(crate) fn of_decoder(
        scope: &Scope,
        config: &TextConfig,
        norm: NewNorm,
        mixer: Box<dyn Mixer>,
        feed_forward: Box<dyn FeedForward>,
    ) -> Arc<dyn Block> {
        let norm = |name| norm(&scope.at(name), config.hidden_size, config.rms_norm_eps);
        Self::with_norms(["input_layernorm", "post_attention_layernorm"].map(norm), mixer, feed_forward)
    }
}

impl Block for PreNormBlock {
    fn forward(&self, context: &Context, mut states: HiddenStates) -> Result<HiddenStates> {
        let tape = context.tape;
        let normalized = tape.norm(&states.x, self.norms[0].loaded(self.mixer.needs_f32_input())?)?;
        states.x = self.mixer.forward(context, &normalized, &context.sequences.output_rows(tape, &states.x)?)?;
        drop(normalized);
        states.x = self.feed_forward.add_to(tape, &states.x, &self.norms[1])?;
        Ok(states)
    }
}
