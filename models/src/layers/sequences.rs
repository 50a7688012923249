//! How a pass's rows divide into sequences, and where each row stands.

use anyhow::Result;
use vlft_ops::{RotaryEmbedding, RowIndex, Segment, Tape, Var};

pub(crate) struct Sequences {
    pub(crate) segments: Vec<Segment>,
    pub(crate) causal: bool,
    /// Absent where positions are not rotary.
    pub(crate) angles: Option<RotaryEmbedding>,
    /// Where only the end of each sequence needs an output: those rows, and their angles.
    pub(crate) tails: Option<(RowIndex, RotaryEmbedding)>,
}

impl Sequences {
    /// Sequences in which every row sees every other.
    pub(crate) fn bidirectional(lengths: impl IntoIterator<Item = usize>, angles: Option<RotaryEmbedding>) -> Self {
        Self { segments: lengths.into_iter().map(Segment::whole).collect(), causal: false, angles, tails: None }
    }

    /// The rows of `x` that need an output.
    pub(crate) fn wanted(&self, tape: &Tape, x: &Var) -> Result<Var> {
        self.tails.as_ref().map_or_else(|| Ok(x.clone()), |(rows, _)| tape.select_rows(x, rows))
    }

    pub(crate) fn query_angles(&self) -> Option<&RotaryEmbedding> {
        self.tails.as_ref().map(|(_, angles)| angles).or(self.angles.as_ref())
    }
}
