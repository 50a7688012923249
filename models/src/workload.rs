//! The sizes of a micro-batch, without its contents.

use std::path::Path;

use vlft_data::{ImageFile, MicroBatch, PlacedTile, Sequence};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Workload {
    pub tokens: usize,
    pub supervised_tokens: usize,
    /// The tokens in each [`Sequence::tail`], for which the last layers compute an output.
    pub tail_tokens: usize,
    pub image_tokens: usize,
    /// The tokens of the largest tile.
    pub tile_tokens: usize,
}

impl Workload {
    pub fn of(sequence: &Sequence) -> Self {
        let tiles = sequence.tiles.iter().map(|tile| tile.tokens());
        Self {
            tokens: sequence.ids.len(),
            supervised_tokens: sequence.supervised.len(),
            tail_tokens: sequence.tail().len(),
            image_tokens: tiles.clone().sum(),
            tile_tokens: tiles.max().unwrap_or(0),
        }
    }

    pub fn packed_with(self, other: Self) -> Self {
        self.combined(other, |a, b| a + b)
    }

    /// The larger of each count.
    pub fn or_larger(self, other: Self) -> Self {
        self.combined(other, usize::max)
    }

    fn combined(self, other: Self, combine: fn(usize, usize) -> usize) -> Self {
        Self {
            tokens: combine(self.tokens, other.tokens),
            supervised_tokens: combine(self.supervised_tokens, other.supervised_tokens),
            tail_tokens: combine(self.tail_tokens, other.tail_tokens),
            image_tokens: combine(self.image_tokens, other.image_tokens),
            tile_tokens: self.tile_tokens.max(other.tile_tokens),
        }
    }

    /// One sequence of these sizes, for the meta engine. A pass's memory does not depend on where sequences end.
    pub(crate) fn placeholder_batch(self) -> MicroBatch {
        let image = ImageFile {
            path: Path::new("").into(),
            size: [0; 2],
            digest: [0; 32],
            origin: Default::default(),
            crop: None,
        };
        let tile = |start| {
            let tokens = self.tile_tokens.min(self.image_tokens - start);
            PlacedTile {
                start,
                grid: [1, tokens],
                image: image.clone(),
                image_size: 0,
                variant: Default::default(),
                index: 0,
            }
        };
        let tiles = (0..self.image_tokens).step_by(self.tile_tokens.max(1)).map(tile).collect();
        let supervised = (self.tokens - self.tail_tokens + 1..self.tokens).take(self.supervised_tokens).collect();
        MicroBatch { sequences: vec![Sequence { ids: vec![0; self.tokens], supervised, tiles, dropout_key: Some(0) }] }
    }
}
