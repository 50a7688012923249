//! A forward pass over a micro-batch, in its four parts: encode the images, embed, run the layers, take the loss.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use vlft_data::{MicroBatch, Tile, random};
use vlft_ops::{Engine, RowIndex, Tape, TokenLosses, Var};

use crate::language::ImageFeatures;
use crate::layers::{Cache, Context, HiddenStates, Pass, Sequences};
use crate::model::Model;
use crate::registry::{Destination, Place};
use crate::vision::patch_counts;

/// The most patches in one pass of the vision tower, unless a single tile has more. Larger passes are no faster.
const PACKED_PATCHES: usize = 8192;

/// A tile, with the random key of its dropout masks.
pub struct KeyedTile {
    pub tile: Tile,
    pub dropout_key: Option<u64>,
}

impl Model {
    /// How many image tokens are worth encoding in one pass. It is zero unless packing changes no bit of the features,
    /// as those are cached and must not depend on the images that came with them.
    pub fn packed_image_tokens(&self, engine: &Engine) -> usize {
        let mut tower = self.registry.tensors.iter().filter(|declared| declared.place == Place::Vision);
        let can_pack = tower.all(|declared| match &declared.destination {
            Destination::Matrix(weight) | Destination::ChannelsLast(weight) => {
                weight.get().is_some_and(|weight| engine.can_pack(weight))
            }
            _ => true,
        });
        if can_pack { PACKED_PATCHES / self.network.tower.patches().merge.pow(2) } else { 0 }
    }

    /// The vision tower's features for each tile: a matrix for each level.
    pub fn encode(&self, pass: &Pass, tiles: Vec<KeyedTile>) -> Result<Vec<Vec<Var>>> {
        let most_tokens = self.packed_image_tokens(pass.tape.engine());
        let tokens = |keyed: &KeyedTile| keyed.tile.grid[0] * keyed.tile.grid[1];
        let mut features = Vec::new();
        let mut tiles = tiles.into_iter().peekable();
        while let Some(first) = tiles.next() {
            let mut counts = vec![tokens(&first)];
            let mut packed = vec![first];
            while let Some(next) = tiles.next_if(|next| counts.iter().sum::<usize>() + tokens(next) <= most_tokens) {
                counts.push(tokens(&next));
                packed.push(next);
            }
            let levels = self.run_tower(pass, packed)?;
            let levels = levels.iter().map(|level| pass.tape.split_rows(level, &counts)).collect::<Result<Vec<_>>>()?;
            features.extend((0..counts.len()).map(|tile| levels.iter().map(|level| level[tile].clone()).collect()));
        }
        Ok(features)
    }

    fn run_tower(&self, pass: &Pass, tiles: Vec<KeyedTile>) -> Result<Vec<Var>> {
        let engine = pass.tape.engine();
        let grids = Vec::from_iter(tiles.iter().map(|keyed| keyed.tile.grid));
        let counts = Vec::from_iter(patch_counts(self.network.tower.patches(), &grids));
        let keyed = tiles.iter().zip(&counts).filter_map(|(keyed, &rows)| Some((keyed.dropout_key?, rows)));
        let keys =
            Vec::from_iter(keyed.flat_map(|(key, rows)| (0..rows as u64).map(move |row| random::hash(&[key, row]))));
        let rows = counts.iter().sum::<usize>();
        let values = tiles.into_iter().map(|keyed| keyed.tile.patches);
        let joined = || {
            Ok(values
                .reduce(|mut all, next| {
                    all.extend(next);
                    all
                })
                .unwrap_or_default())
        };
        let mut patches = Var::constant(engine.tensor_with((rows, self.patch_values()), joined)?);
        if keys.len() == rows {
            patches = patches.with_row_keys(engine, keys)?;
        }
        self.network.tower.forward(pass, &patches, &grids)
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
        self.network.decoder.embed(
            tape,
            &ids,
            ImageFeatures { tile_starts: Sequences::tile_rows(batch).map(|rows| rows.start).collect(), levels },
        )
    }

    /// Runs some of the decoder's layers. The last ones return only the rows of the sequences' tails.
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
        let first_with_tails = decoder.last_layer_with_keys();
        states.x = with_dropout_keys(tape.engine(), states.x, batch, layers.start > first_with_tails)?;
        for (done, layer) in layers.enumerate() {
            let sequences = if layer >= first_with_tails { &tails } else { &all_rows };
            let context = Context { tape, sequences, cache };
            states = context.run(&decoder.blocks()[layer], states, done < recomputed_layers)?;
        }
        Ok(states)
    }

    /// The cross-entropy of the last layer's output, for each of the batch's supervised tokens. The tape's backward
    /// pass starts from `scale` times their sum.
    pub fn loss(&self, tape: &Tape, batch: &MicroBatch, states: HiddenStates, scale: f32) -> Result<TokenLosses> {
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

/// Turns dropout on if the batch has keys for it.
fn with_dropout_keys(engine: &Engine, x: Var, batch: &MicroBatch, has_tails_only: bool) -> Result<Var> {
    let keyed = batch.sequences.iter().filter_map(|sequence| {
        Some((sequence.dropout_key?, if has_tails_only { sequence.tail() } else { 0..sequence.ids.len() }))
    });
    let keys: Vec<_> = keyed.flat_map(|(key, rows)| rows.map(move |at| random::hash(&[key, at as u64]))).collect();
    if keys.len() == x.rows() { x.with_row_keys(engine, keys) } else { Ok(x) }
}
