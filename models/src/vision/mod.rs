//! What vision towers have in common.

use std::sync::Arc;

use anyhow::Result;
use vlft_data::image::Patches;
use vlft_ops::{Engine, RotaryEmbedding, Var};

use crate::Pass;
use crate::layers::{Block, frequencies};

/// A vision tower with its connector.
pub(crate) trait VisionEncoder: Send + Sync {
    fn patches(&self) -> Patches;
    fn blocks(&self) -> &[Arc<Block>];
    /// How many matrices [`VisionEncoder::forward`] returns.
    fn levels(&self) -> usize {
        1
    }
    /// From a tile's patches to its tokens' embeddings, and any features that the decoder adds later: all
    /// [tokens, decoder width]. `grid` is the rows and columns of tokens.
    fn forward(&self, pass: &Pass, patches: &Var, grid: [usize; 2]) -> Result<Vec<Var>>;
}

/// Two-dimensional rotary positions: half of a head's pairs turn with the patch's row, and half with its column.
pub(crate) fn axial_angles(
    engine: &Engine,
    places: impl Iterator<Item = [usize; 2]>,
    head: usize,
    theta: f32,
) -> Result<RotaryEmbedding> {
    let rates = frequencies(theta, head / 4);
    let radians: Vec<_> = places.flatten().flat_map(|at| rates.iter().map(move |rate| at as f32 * rate)).collect();
    RotaryEmbedding::new(engine, &radians, head / 2, head)
}
