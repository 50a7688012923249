//! What a mixer keeps of the tokens so far, while the model generates.

use vlft_ops::{KeyValues, RowIndex, Spans};

/// Where a pass's tokens stand among all that are kept. Every layer sees the same.
pub(crate) struct Placement {
    /// The tokens that there is room for.
    pub(crate) capacity: usize,
    /// The place of each of the pass's rows.
    pub(crate) rows: RowIndex,
    /// Each sequence's places so far, where the pass adds one token to each. Absent where it holds whole prompts.
    pub(crate) spans: Option<Spans>,
}

/// One layer's view. The mixer fills `kept` in the first pass.
pub(crate) struct Past<'a> {
    pub(crate) placement: &'a Placement,
    pub(crate) kept: &'a mut Option<KeyValues>,
}
