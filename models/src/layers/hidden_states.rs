//! What passes from block to block, and from one pipeline stage to the next.

use std::collections::BTreeMap;
use std::iter::once;

use vlft_ops::Var;

#[derive(Clone)]
pub struct HiddenStates {
    /// The residual stream: [tokens, hidden size].
    pub x: Var,
    /// Whatever else a later block reads, by name. The last block that reads a state removes it.
    pub extra: BTreeMap<String, Vec<Var>>,
}

impl HiddenStates {
    /// Every matrix, in a fixed order.
    pub fn vars(&self) -> impl Iterator<Item = &Var> {
        once(&self.x).chain(self.extra.values().flatten())
    }

    pub(crate) fn vars_mut(&mut self) -> Vec<&mut Var> {
        once(&mut self.x).chain(self.extra.values_mut().flatten()).collect()
    }
}

impl From<Var> for HiddenStates {
    fn from(x: Var) -> Self {
        Self { x, extra: BTreeMap::new() }
    }
}
