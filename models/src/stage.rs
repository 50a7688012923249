//! The part of a model that one rank of a pipeline holds.

use std::ops::Range;

use crate::registry::Place;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stage {
    pub has_tower: bool,
    /// The decoder's layers. The range may be empty.
    pub layers: Range<usize>,
    /// The final norm and the LM head.
    pub has_head: bool,
}

impl Stage {
    /// Whether the stage keeps the tensors of this place in memory.
    pub(crate) fn holds(&self, place: Place) -> bool {
        match place {
            Place::Vision => self.has_tower,
            Place::Embedding => false,
            Place::Layer(layer) => self.layers.contains(&layer),
            Place::Head => self.has_head,
        }
    }
}
