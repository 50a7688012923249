//! Sequences, and packing them end to end.

use std::ops::Range;

use crate::image::Crop;
use crate::{ImageFile, Variant};

/// Tokens that attend to each other.
#[derive(Clone, Default)]
pub struct Sequence {
    pub ids: Vec<u32>,
    /// The positions of the tokens that the model learns to predict, in order.
    pub supervised: Vec<usize>,
    pub tiles: Vec<PlacedTile>,
    /// The random key of the sequence's dropout masks. `None` turns dropout off.
    pub dropout_key: Option<u64>,
}

/// A run of image tokens: the `index`-th tile of `image`.
#[derive(Clone)]
pub struct PlacedTile {
    /// The position of the tile's first token in its sequence.
    pub start: usize,
    /// Rows and columns of tokens.
    pub grid: [usize; 2],
    pub image: ImageFile,
    /// The value of the family's size key that the image is shown at.
    pub image_size: u32,
    pub variant: Variant,
    pub index: usize,
}

/// Sequences that go through the model together, without padding and without seeing each other.
#[derive(Default)]
pub struct MicroBatch {
    pub sequences: Vec<Sequence>,
}

impl Sequence {
    /// The tiles, grouped by image.
    pub fn images(&self) -> impl Iterator<Item = &[PlacedTile]> {
        self.tiles.chunk_by(|_, next| next.index > 0)
    }

    pub fn with_variant(mut self, variant: Variant) -> Self {
        self.tiles.iter_mut().for_each(|tile| tile.variant = variant);
        self
    }

    /// The positions from the one that predicts the first supervised token to the end. The loss needs no others.
    pub fn tail(&self) -> Range<usize> {
        self.supervised[0] - 1..self.ids.len()
    }
}

impl PlacedTile {
    pub fn tokens(&self) -> usize {
        self.grid[0] * self.grid[1]
    }

    /// The hash of the image, its size, variant and crop. One image may be in a long example and in a short one, at two
    /// sizes. `predict`'s stored journals have the key of a whole original.
    pub fn image_key(&self) -> [u8; 32] {
        let mut words = vec![self.image_size];
        match self.variant {
            Variant::Original => {}
            Variant::Copy(copy) => words.push(copy),
            Variant::View(view) => words.extend([0, view]),
        }
        words.extend(self.image.crop.into_iter().flat_map(|Crop { corner, size }| [corner, size]).flatten());
        blake3::keyed_hash(&self.image.digest, bytemuck::cast_slice(&words)).into()
    }
}

impl MicroBatch {
    /// Keeps the order, and starts a new batch where one would exceed `capacity` tokens.
    pub fn pack(sequences: impl IntoIterator<Item = Sequence>, capacity: usize) -> Vec<Self> {
        let mut batches: Vec<Self> = Vec::new();
        for sequence in sequences {
            match batches.last_mut() {
                Some(last) if last.tokens() + sequence.ids.len() <= capacity => last.sequences.push(sequence),
                _ => batches.push(Self { sequences: vec![sequence] }),
            }
        }
        batches
    }

    pub fn tokens(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.ids.len()).sum()
    }

    pub fn supervised_tokens(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.supervised.len()).sum()
    }

    pub fn tiles(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.tiles.len()).sum()
    }

    /// Each sequence with the row at which it starts.
    pub fn placed(&self) -> impl Iterator<Item = (usize, &Sequence)> {
        self.sequences.iter().scan(0, |next, sequence| {
            let first_row = std::mem::replace(next, *next + sequence.ids.len());
            Some((first_row, sequence))
        })
    }
}
