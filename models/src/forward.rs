//! A forward pass over a micro-batch, in its four parts: encode the images, embed, run the layers, take the loss.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use vlft_data::{MicroBatch, Tile, random};
use vlft_ops::{Engine, RowIndex, Tape, Var};

use crate::language::ImageFeatures;
use crate::layers::{Cache, Context, HiddenStates, Pass, Sequences};
use crate::model::Model;

impl Model {
    /// The vision tower's features for one tile.
    pub fn encode(&self, pass: &Pass, tile: Tile, dropout_key: Option<u64>) -> Result<Vec<Var>> {
        let engine = pass.tape.engine();
        let layout = self.network.tower.patches();
        let rows = tile.grid[0] * tile.grid[1] * layout.merge.pow(2);
        let mut patches = Var::constant(engine.tensor_with((rows, self.patch_values()), || Ok(tile.patches))?);
        if let Some(key) = dropout_key {
            patches = patches.with_row_keys(engine, (0..rows as u64).map(|row| random::hash(&[key, row])))?;
        }
        self.network.tower.forward(pass, &patches, tile.grid)
    }

    /// The first layer's input. `features` has [`Model::encode`]'s result for each of the batch's tiles.
    pub fn embed(&self, tape: &Tape, batch: &MicroBatch, features: Vec<Vec<Var>>) -> Result<HiddenStates> {
        let mut ids = Vec::new();
        for (first, sequence) in batch.placed() {
            ids.extend(sequence.ids.iter().copied().map(Some));
            sequence.tiles.iter().for_each(|tile| ids[first + tile.start..][..tile.tokens()].fill(None));
        }
        let level = |level: usize| features.iter().map(|tile| tile[level].clone()).collect();
        let levels = (0..self.network.tower.levels()).map(level).collect();
        self.network.decoder.embed(tape, &ids, ImageFeatures { tile_starts: Sequences::tile_starts(batch), levels })
    }

    /// Runs some of the decoder's layers. The last layer returns only the rows of the sequences' tails.
    pub fn forward_layers(
        &self,
        pass: &Pass,
        layers: Range<usize>,
        batch: &MicroBatch,
        states: HiddenStates,
    ) -> Result<HiddenStates> {
        self.forward_with_cache(pass, layers, batch, states, None)
    }

    pub(crate) fn forward_with_cache(
        &self,
        pass: &Pass,
        layers: Range<usize>,
        batch: &MicroBatch,
        mut states: HiddenStates,
        cache: Option<&Cache>,
    ) -> Result<HiddenStates> {
        let Pass { tape, recomputed_layers } = *pass;
        let decoder = &self.network.decoder;
        let positions = batch.sequences.iter().flat_map(|sequence| decoder.positions(sequence));
        let all_rows = Rc::new(Sequences::causal(batch, positions.collect()));
        let tails = Rc::new(all_rows.with_tails_only(tape.engine(), batch)?);
        states.x = with_dropout_keys(tape.engine(), states.x, batch)?;
        for (done, layer) in layers.enumerate() {
            let sequences = if layer + 1 == self.layers() { &tails } else { &all_rows };
            let context = Context { tape, sequences, cache };
            states = context.run(&decoder.blocks()[layer], states, done < recomputed_layers)?;
        }
        Ok(states)
    }

    /// The cross-entropy of the last layer's output, summed over the batch's supervised tokens. The tape's backward
    /// pass starts from `scale` times this sum.
    pub fn loss(&self, tape: &Tape, batch: &MicroBatch, states: HiddenStates, scale: f32) -> Result<f64> {
        let mut rows = Vec::new();
        let mut labels = Vec::new();
        let mut tail_start = 0;
        for sequence in &batch.sequences {
            rows.extend(sequence.supervised.iter().map(|at| tail_start + at - sequence.supervised[0]));
            labels.extend(sequence.supervised.iter().map(|&at| sequence.ids[at]));
            tail_start += sequence.tail().len();
        }
        let decoder = &self.network.decoder;
        let x = decoder.final_norm(tape, &tape.select_rows(&states.x, &RowIndex::new(tape.engine(), rows)?)?)?;
        tape.cross_entropy(&x, decoder.lm_head()?, &labels, scale)
    }
}

/// Turns dropout on if the batch has keys for it. A stage after the last layer gets only tails, and needs no keys.
fn with_dropout_keys(engine: &Engine, x: Var, batch: &MicroBatch) -> Result<Var> {
    let keyed = batch.sequences.iter().filter_map(|sequence| Some((sequence.dropout_key?, sequence.ids.len() as u64)));
    let keys: Vec<_> = keyed.flat_map(|(key, tokens)| (0..tokens).map(move |at| random::hash(&[key, at]))).collect();
    if keys.len() == x.rows() { x.with_row_keys(engine, keys) } else { Ok(x) }
}
