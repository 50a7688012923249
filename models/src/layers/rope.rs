//! A decoder's rotary positions: one axis, or M-RoPE's three (time, row and column).

use anyhow::{Context, Result, ensure};
use vlft_data::Sequence;
use vlft_ops::{Engine, RotaryEmbedding};

use crate::config::TextConfig;

/// Radians for each step of position, for each of `pairs` pairs.
pub(crate) fn frequencies(theta: f32, pairs: usize) -> Vec<f32> {
    (0..pairs).map(|pair| theta.powf(pair as f32 / pairs as f32).recip()).collect()
}

pub(crate) struct Rope {
    frequencies: Vec<f32>,
    /// For M-RoPE, the axis that each pair turns with.
    axes: Option<Vec<usize>>,
    head_dim: usize,
}

impl Rope {
    pub(crate) fn plain(config: &TextConfig) -> Self {
        let frequencies = frequencies(config.rope.rope_theta, config.rotary_pairs());
        Self { frequencies, axes: None, head_dim: config.head_dim() }
    }

    /// Each axis has a run of pairs.
    pub(crate) fn sectioned(config: &TextConfig) -> Result<Self> {
        let sections = config.rope.mrope_section.context("mrope_section is missing")?;
        ensure!(sections.iter().sum::<usize>() * 2 == config.head_dim(), "mrope_section must sum to half a head");
        let axes = (0..3).flat_map(|axis| std::iter::repeat_n(axis, sections[axis]));
        Ok(Self { axes: Some(axes.collect()), ..Self::plain(config) })
    }

    /// The axes take turns. Time has the pairs that are left once rows and columns have had their share.
    pub(crate) fn interleaved(config: &TextConfig) -> Result<Self> {
        let sections = config.rope.mrope_section.context("mrope_section is missing")?;
        let axes = (0..config.rotary_pairs()).map(|pair| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 });
        Ok(Self { axes: Some(axes.collect()), ..Self::plain(config) })
    }

    /// Text counts up on every axis. Under M-RoPE an image stands still in time, spreads over rows and columns, and
    /// the text after it goes on from its longer side.
    pub(crate) fn positions(&self, sequence: &Sequence) -> Vec<[usize; 3]> {
        let mut positions = Vec::with_capacity(sequence.ids.len());
        let mut next = 0;
        let mut tiles = sequence.tiles.iter().filter(|_| self.axes.is_some()).peekable();
        while positions.len() < sequence.ids.len() {
            let [rows, cols] = tiles.next_if(|tile| tile.start == positions.len()).map_or([1, 1], |tile| tile.grid);
            positions.extend((0..rows * cols).map(|token| [next, next + token / cols, next + token % cols]));
            next += rows.max(cols);
        }
        positions
    }

    pub(crate) fn angles(
        &self,
        engine: &Engine,
        positions: impl Iterator<Item = [usize; 3]>,
    ) -> Result<RotaryEmbedding> {
        let axis = |pair: usize| self.axes.as_ref().map_or(0, |axes| axes[pair]);
        let row = |at: [usize; 3]| self.frequencies.iter().enumerate().map(move |(i, rate)| at[axis(i)] as f32 * rate);
        RotaryEmbedding::new(
            engine,
            &positions.flat_map(row).collect::<Vec<_>>(),
            self.frequencies.len(),
            self.head_dim,
        )
    }
}
