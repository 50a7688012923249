//! Sequences, and packing them end to end.

use std::ops::Range;

use crate::ImageFile;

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
    /// 0 for the image itself, or else which of its augmented copies is shown.
    pub copy: u32,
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

    /// The positions from the one that predicts the first supervised token to the end. The loss needs no others.
    pub fn tail(&self) -> Range<usize> {
        self.supervised[0] - 1..self.ids.len()
    }
}

impl PlacedTile {
    pub fn tokens(&self) -> usize {
        self.grid[0] * self.grid[1]
    }

    /// The hash of the image, its size and its copy. One image may be in a long example and in a short one, at two sizes.
    pub fn image_key(&self) -> [u8; 32] {
        let version = [self.image_size, self.copy].map(u32::to_le_bytes);
        // `predict`'s stored journals have the key of an image itself.
        blake3::keyed_hash(&self.image.digest, version[..if self.copy == 0 { 1 } else { 2 }].as_flattened()).into()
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
