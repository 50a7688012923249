//! The pre-norm residual block, around whatever mixer and feed-forward layer a family puts in it.

use std::sync::Arc;

use anyhow::Result;
use vlft_ops::{Tape, Var};

use super::{Capacity, LayerCache, Norm, Sequences};
use crate::Selection;
use crate::footprint::Footprint;

/// Passes information between a sequence's rows.
pub(crate) trait Mixer: Send + Sync {
    /// `residual + self(x)`, on the rows that [`Sequences::wanted`] picks. `residual` has only those.
    fn forward(
        &self,
        tape: &Tape,
        x: &Var,
        residual: &Var,
        sequences: &Sequences,
        layer_cache: Option<LayerCache>,
    ) -> Result<Var>;
    /// Whether an exact [`super::Linear`] reads `x`.
    fn wants_exact_input(&self) -> bool {
        false
    }
    fn footprint(&self, selection: &Selection) -> Footprint;
    /// The values that it keeps in a [`LayerCache`].
    fn cache_values(&self, capacity: Capacity) -> usize;
}

/// Works on each row alone.
pub(crate) trait FeedForward: Send + Sync {
    /// `residual + self(x)`
    fn forward(&self, tape: &Tape, x: &Var, residual: Option<&Var>) -> Result<Var>;
    /// Whether an exact [`super::Linear`] reads `x`.
    fn wants_exact_input(&self) -> bool {
        false
    }
    fn footprint(&self, selection: &Selection) -> Footprint;
}

pub(crate) struct Block {
    norms: [Norm; 2],
    mixer: Box<dyn Mixer>,
    feed_forward: Box<dyn FeedForward>,
}

impl Block {
    pub(crate) fn new(
        norms: [Norm; 2],
        mixer: impl Mixer + 'static,
        feed_forward: impl FeedForward + 'static,
    ) -> Arc<Self> {
        Self::of(norms, Box::new(mixer), Box::new(feed_forward))
    }

    pub(crate) fn of(norms: [Norm; 2], mixer: Box<dyn Mixer>, feed_forward: Box<dyn FeedForward>) -> Arc<Self> {
        Arc::new(Self { norms, mixer, feed_forward })
    }

    pub(crate) fn run(
        self: &Arc<Self>,
        tape: &Tape,
        x: Var,
        sequences: &Arc<Sequences>,
        recompute: bool,
    ) -> Result<Var> {
        if !recompute {
            return self.forward(tape, &x, sequences, None);
        }
        let block = self.clone();
        let sequences = sequences.clone();
        tape.checkpoint(move |tape| block.forward(tape, &x, &sequences, None))
    }

    pub(crate) fn forward(
        &self,
        tape: &Tape,
        x: &Var,
        sequences: &Sequences,
        layer_cache: Option<LayerCache>,
    ) -> Result<Var> {
        let x = {
            let normalized = self.norms[0].forward_for(tape, x, self.mixer.wants_exact_input())?;
            self.mixer.forward(tape, &normalized, &sequences.wanted(tape, x)?, sequences, layer_cache)?
        };
        let normalized = self.norms[1].forward_for(tape, &x, self.feed_forward.wants_exact_input())?;
        self.feed_forward.forward(tape, &normalized, Some(&x))
    }

    pub(crate) fn cache_values(&self, capacity: Capacity) -> usize {
        self.mixer.cache_values(capacity)
    }

    pub(crate) fn width(&self) -> usize {
        self.norms[0].width
    }

    /// Each norm keeps its input. The residual's gradient, a norm's and an adapter's pass through as well.
    pub(crate) fn footprint(&self, selection: &Selection) -> Footprint {
        let layers = self.mixer.footprint(selection).then(self.feed_forward.footprint(selection));
        Footprint {
            kept: layers.kept + 2 * self.width(),
            passing: layers.passing + 2 * (self.width() + selection.rank),
        }
    }
}
