//! Rotary position embeddings: over one axis, over an image's two, or over M-RoPE's three.

use std::iter::repeat_n;

use anyhow::{Context, Result, ensure};
use vlft_data::Sequence;
use vlft_ops::{Engine, RotaryEmbedding};

use crate::config::TextConfig;

/// A token's or a patch's [time, row, column].
pub(crate) type Position = [usize; 3];

#[derive(Clone, PartialEq)]
pub(crate) struct Rope {
    /// For each rotated pair of a head, in radians per position.
    frequencies: Vec<f32>,
    /// For each pair, the axis of [`Position`] that rotates it. Absent for plain RoPE, which has only time.
    axes: Option<Vec<usize>>,
    /// The equal parts of a head, each of which has its pairs within itself.
    sections: usize,
}

fn frequencies(theta: f32, pairs: usize) -> Vec<f32> {
    (0..pairs).map(|pair| theta.powf(pair as f32 / pairs as f32).recip()).collect()
}

impl Rope {
    /// For a decoder without a positional encoding.
    pub(crate) const NONE: Self = Self { frequencies: Vec::new(), axes: None, sections: 1 };

    pub(crate) fn plain(config: &TextConfig) -> Self {
        let frequencies = frequencies(config.rope.rope_theta, config.rotary_pairs());
        Self { frequencies, axes: None, sections: 1 }
    }

    /// RoPE for a whole head, of which only the first `share` of the pairs turn.
    pub(crate) fn proportional(head_dim: usize, theta: f32, share: f64) -> Self {
        let mut frequencies = frequencies(theta, head_dim / 2);
        frequencies.iter_mut().skip((share * head_dim as f64 / 2.0) as usize).for_each(|frequency| *frequency = 0.0);
        Self { frequencies, axes: None, sections: 1 }
    }

    /// M-RoPE in which each axis has consecutive pairs: `mrope_section` says how many.
    pub(crate) fn sectioned(config: &TextConfig) -> Result<Self> {
        let sections = config.rope.mrope_section.context("mrope_section is missing")?;
        ensure!(sections.iter().sum::<usize>() * 2 == config.head_dim(), "mrope_section must sum to half a head");
        let axes = (0..3).flat_map(|axis| repeat_n(axis, sections[axis]));
        Ok(Self { axes: Some(axes.collect()), ..Self::plain(config) })
    }

    /// M-RoPE in which the pairs cycle through the axes. Once an axis has its `mrope_section`, time takes its pairs.
    pub(crate) fn interleaved(config: &TextConfig) -> Result<Self> {
        let sections = config.rope.mrope_section.context("mrope_section is missing")?;
        let axes = (0..config.rotary_pairs()).map(|pair| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 });
        Ok(Self { axes: Some(axes.collect()), ..Self::plain(config) })
    }

    /// For a vision tower: the first half of a head's pairs rotate with the patch's row, and the rest with its column.
    pub(crate) fn axial(head_dim: usize, theta: f32) -> Self {
        let axes = [1, 2].into_iter().flat_map(|axis| repeat_n(axis, head_dim / 4));
        Self { frequencies: frequencies(theta, head_dim / 4).repeat(2), axes: Some(axes.collect()), sections: 1 }
    }

    /// For a vision tower: a head's first half rotates within itself by the patch's column, and its second by the row.
    pub(crate) fn in_halves(head_dim: usize, theta: f32) -> Self {
        let axes = [2, 1].into_iter().flat_map(|axis| repeat_n(axis, head_dim / 4));
        Self { axes: Some(axes.collect()), sections: 2, ..Self::axial(head_dim, theta) }
    }

    /// A text token advances all three axes by one. Under M-RoPE, an image's tokens share one time and are offset by
    /// their row and column, and the image advances the position by the longer side of its grid.
    pub(crate) fn positions(&self, sequence: &Sequence) -> Vec<Position> {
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

    pub(super) fn table(&self, engine: &Engine, positions: &[Position]) -> Result<RotaryEmbedding> {
        let axis = |pair: usize| self.axes.as_ref().map_or(0, |axes| axes[pair]);
        let angle = |row: usize, pair| positions[row][axis(pair)] as f32 * self.frequencies[pair];
        RotaryEmbedding::new(engine, [positions.len(), self.frequencies.len()], self.sections, angle)
    }
}
