//! The language model: embeddings, a family's blocks, and the loss.

use std::sync::Arc;

use anyhow::Result;
use vlft_data::{Batch, random};
use vlft_ops::{Engine, LOGIT_ROWS, RowIndex, Segment, Tape, Var, Weight};
use vlft_weights::Role;

use crate::config::TextConfig;
use crate::footprint::Footprint;
use crate::layers::{Block, Norm, Past, Rope, Sequences, Table};
use crate::registry::{Destination, Scope, Slot};
use crate::{Pass, Selection, Workload};

pub(crate) struct Decoder {
    embeddings: Table,
    pub(crate) blocks: Vec<Arc<Block>>,
    norm: Norm,
    head: Slot<Weight>,
    pub(crate) is_tied: bool,
    pub(crate) rope: Rope,
    pub(crate) vocabulary: usize,
}

impl Decoder {
    /// `block` is given a layer's scope, its number and its two norms.
    pub(crate) fn new(
        scope: &Scope,
        config: &TextConfig,
        rope: Rope,
        block: impl Fn(&Scope, usize, [Norm; 2]) -> Result<Arc<Block>>,
    ) -> Result<Self> {
        let norm = |scope: Scope| Norm::rms(&scope, config.hidden_size, config.rms_norm_eps);
        let embeddings = Table::new(&scope.at("embed_tokens"), config.vocab_size, config.hidden_size);
        let blocks = (0..config.num_hidden_layers).map(|layer| {
            let scope = scope.at("layers").at(layer);
            block(&scope, layer, ["input_layernorm", "post_attention_layernorm"].map(|name| norm(scope.at(name))))
        });
        let blocks = blocks.collect::<Result<_>>()?;
        let (head, spec) = (scope.elsewhere("lm_head.weight"), &embeddings.spec);
        let head = if config.tie_word_embeddings {
            head.declare(&spec.shape, Role::Alias, |slot| Destination::Tied(slot, spec.clone()))
        } else {
            head.declare(&spec.shape, Role::Plain, Destination::Matrix)
        };
        Ok(Self {
            embeddings,
            blocks,
            norm: norm(scope.at("norm")),
            head,
            is_tied: config.tie_word_embeddings,
            rope,
            vocabulary: config.vocab_size,
        })
    }

    pub(crate) fn width(&self) -> usize {
        self.norm.width
    }

    /// The last block's output for each sequence's tail. `pasts` has an entry for each layer, or none.
    ///
    /// A tile's first features are its tokens' embeddings. Any more are added after the first blocks (DeepStack).
    pub(crate) fn tails<'a>(
        &self,
        pass: &Pass,
        batch: &Batch,
        features: Vec<Vec<Var>>,
        mut pasts: impl Iterator<Item = Past<'a>>,
    ) -> Result<Var> {
        let tape = pass.tape;
        let starts = batch.placed().flat_map(|(first, sequence)| sequence.tiles.iter().map(move |t| first + t.start));
        let mut tiles: Vec<_> = starts.zip(features.into_iter().map(Vec::into_iter)).collect();
        let [whole, last] = self.sequences(tape, batch)?;
        let mut x = self.embed(tape, batch)?;
        for (layer, block) in self.blocks.iter().enumerate() {
            let parts: Vec<_> = tiles.iter_mut().filter_map(|(start, levels)| Some((*start, levels.next()?))).collect();
            x = tape.add_rows(&x, &parts)?;
            let sequences = if layer + 1 == self.blocks.len() { &last } else { &whole };
            x = match pasts.next() {
                None => block.run(tape, x, sequences, layer < pass.recomputed_layers)?,
                past => block.forward(tape, &x, sequences, past)?,
            };
        }
        Ok(x)
    }

    pub(crate) fn logits(&self, tape: &Tape, x: &Var) -> Result<Vec<Vec<f32>>> {
        tape.logits(&self.norm.forward(tape, x)?, self.head.loaded()?)
    }

    pub(crate) fn loss(&self, pass: &Pass, batch: &Batch, features: Vec<Vec<Var>>, scale: f32) -> Result<f64> {
        let (tape, x) = (pass.tape, self.tails(pass, batch, features, std::iter::empty())?);
        let (mut rows, mut labels, mut first) = (Vec::new(), Vec::new(), 0);
        for sequence in &batch.sequences {
            rows.extend(sequence.supervised.iter().map(|at| first + at - sequence.supervised[0]));
            labels.extend(sequence.supervised.iter().map(|&at| sequence.ids[at]));
            first += sequence.tail().len();
        }
        let x = self.norm.forward(tape, &tape.select_rows(&x, &RowIndex::new(tape.engine(), rows)?)?)?;
        tape.cross_entropy(&x, self.head.loaded()?, &labels, scale)
    }

    /// Image tokens are left at zero.
    fn embed(&self, tape: &Tape, batch: &Batch) -> Result<Var> {
        let (mut rows, mut keys) = (Vec::new(), Vec::new());
        for (first, sequence) in batch.placed() {
            rows.extend(sequence.ids.iter().copied().map(Some));
            sequence.tiles.iter().for_each(|tile| rows[first + tile.start..][..tile.tokens()].fill(None));
            if let Some(key) = sequence.dropout_key {
                keys.extend((0..sequence.ids.len() as u64).map(|position| random::hash(&[key, position])));
            }
        }
        let x = self.look_up(tape.engine(), rows.into_iter())?;
        if keys.len() == x.rows() { x.with_row_keys(tape.engine(), keys) } else { Ok(x) }
    }

    pub(crate) fn look_up(&self, engine: &Engine, ids: impl Iterator<Item = Option<u32>>) -> Result<Var> {
        let x = self.embeddings.blend(engine, ids.map(|id| id.map(|id| (id as usize, 1.0))))?;
        if !self.is_tied {
            self.embeddings.release();
        }
        Ok(x)
    }

    /// The batch as most blocks see it, and as the last one does.
    fn sequences(&self, tape: &Tape, batch: &Batch) -> Result<[Arc<Sequences>; 2]> {
        let (engine, sequences) = (tape.engine(), batch.sequences.iter());
        let positions: Vec<_> = sequences.clone().flat_map(|sequence| self.rope.positions(sequence)).collect();
        let angles = Some(self.rope.angles(engine, positions.iter().copied())?);
        let rows: Vec<_> = batch.placed().flat_map(|(first, own)| own.tail().map(move |at| first + at)).collect();
        let tail_angles = self.rope.angles(engine, rows.iter().map(|&row| positions[row]))?;
        let whole = sequences.clone().map(|sequence| Segment::whole(sequence.ids.len())).collect();
        let last = sequences.map(|own| Segment { queries: own.tail().len(), keys: own.ids.len() }).collect();
        let views = [(whole, None), (last, Some((RowIndex::new(engine, rows)?, tail_angles)))];
        Ok(views.map(|(segments, tails)| Arc::new(Sequences { segments, causal: true, angles: angles.clone(), tails })))
    }

    /// The most values that a training pass holds.
    pub(crate) fn values_held(&self, selection: &Selection, work: Workload, recomputed_layers: usize) -> usize {
        let mut blocks: Vec<_> = self.blocks.iter().map(|block| block.footprint(selection)).collect();
        let last = blocks.pop().unwrap_or_default();
        let stack = Footprint::of_stack(blocks.into_iter(), self.width(), recomputed_layers);
        // A bf16 copy of the logits' gradient stands beside it.
        let logits =
            work.supervised_tokens.div_ceil(work.supervised_tokens.div_ceil(LOGIT_ROWS).max(1)) * self.vocabulary * 3
                / 2;
        // The last block has all rows only in its input, its norm and their gradients.
        let at_end =
            work.tokens * 4 * self.width() + work.tail_tokens * last.kept + logits.max(work.tail_tokens * last.passing);
        work.tokens * stack.kept + at_end.max(work.tokens * stack.passing)
    }
}
