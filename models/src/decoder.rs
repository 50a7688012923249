//! The language model: embeddings, a family's blocks, and the loss.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use vlft_data::{MicroBatch, random};
use vlft_ops::{Engine, LOGIT_ROWS, RowIndex, Segment, Tape, Var, Weight};
use vlft_weights::Role;

use crate::config::TextConfig;
use crate::footprint::Footprint;
use crate::layers::{Block, Embedding, LayerCache, NewNorm, Norm, Rope, Sequences};
use crate::registry::{Destination, Scope, Slot};
use crate::{HiddenStates, Pass, Selection, Stage, Workload};

pub(crate) struct Decoder {
    embeddings: Embedding,
    pub(crate) blocks: Vec<Arc<Block>>,
    /// How the names of the blocks' tensors start.
    blocks_name: String,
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
        norm: NewNorm,
        block: impl Fn(&Scope, usize, [Norm; 2]) -> Result<Arc<Block>>,
    ) -> Result<Self> {
        let norm = |scope: Scope| norm(&scope, config.hidden_size, config.rms_norm_eps);
        let embeddings = Embedding::new(&scope.at("embed_tokens"), config.vocab_size, config.hidden_size);
        let blocks = (0..config.num_hidden_layers).map(|layer| {
            let scope = scope.at("layers").at(layer);
            block(&scope, layer, ["input_layernorm", "post_attention_layernorm"].map(|name| norm(scope.at(name))))
        });
        let blocks = blocks.collect::<Result<_>>()?;
        let head = scope.elsewhere("lm_head.weight");
        let spec = &embeddings.spec;
        let head = if config.tie_word_embeddings {
            head.declare(&spec.shape, Role::Alias, |slot| Destination::Tied(slot, spec.clone()))
        } else {
            head.declare(&spec.shape, Role::Plain, Destination::Matrix)
        };
        Ok(Self {
            embeddings,
            blocks,
            blocks_name: scope.at("layers").name,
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

    /// The block that a tensor belongs to, if any.
    pub(crate) fn layer_of(&self, name: &str) -> Option<usize> {
        name.strip_prefix(&self.blocks_name)?.split('.').nth(1)?.parse().ok()
    }

    /// Takes a batch through some blocks. `layer_caches` has an entry for each of them, or none.
    ///
    /// A tile's first features are its tokens' embeddings. Any more are added after the first blocks (DeepStack).
    pub(crate) fn advance<'a>(
        &self,
        pass: &Pass,
        batch: &MicroBatch,
        HiddenStates { rows: mut x, features }: HiddenStates,
        layers: Range<usize>,
        mut layer_caches: impl Iterator<Item = LayerCache<'a>>,
    ) -> Result<HiddenStates> {
        let tape = pass.tape;
        let starts = batch.placed().flat_map(|(first, sequence)| sequence.tiles.iter().map(move |t| first + t.start));
        let mut tiles: Vec<_> = starts.zip(features.into_iter().map(Vec::into_iter)).collect();
        let [whole, last] = self.sequences(tape, batch)?;
        x = with_dropout_keys(tape.engine(), x, batch)?;
        for (done, layer) in layers.enumerate() {
            let parts: Vec<_> = tiles.iter_mut().filter_map(|(start, levels)| Some((*start, levels.next()?))).collect();
            x = tape.add_rows(&x, &parts)?;
            let block = &self.blocks[layer];
            let sequences = if layer + 1 == self.blocks.len() { &last } else { &whole };
            x = match layer_caches.next() {
                None => block.run(tape, x, sequences, done < pass.recomputed_layers)?,
                layer_cache => block.forward(tape, &x, sequences, layer_cache)?,
            };
        }
        Ok(HiddenStates { rows: x, features: tiles.into_iter().map(|(_, levels)| levels.collect()).collect() })
    }

    pub(crate) fn logits(&self, tape: &Tape, x: &Var) -> Result<Vec<Vec<f32>>> {
        tape.logits(&self.norm.forward(tape, x)?, self.head.loaded()?)
    }

    pub(crate) fn loss(&self, tape: &Tape, batch: &MicroBatch, x: &Var, scale: f32) -> Result<f64> {
        let mut rows = Vec::new();
        let mut labels = Vec::new();
        let mut first = 0;
        for sequence in &batch.sequences {
            rows.extend(sequence.supervised.iter().map(|at| first + at - sequence.supervised[0]));
            labels.extend(sequence.supervised.iter().map(|&at| sequence.ids[at]));
            first += sequence.tail().len();
        }
        let x = self.norm.forward(tape, &tape.select_rows(x, &RowIndex::new(tape.engine(), rows)?)?)?;
        tape.cross_entropy(&x, self.head.loaded()?, &labels, scale)
    }

    /// Image tokens are left at zero.
    pub(crate) fn embed(&self, engine: &Engine, batch: &MicroBatch) -> Result<Var> {
        let mut rows = Vec::new();
        for (first, sequence) in batch.placed() {
            rows.extend(sequence.ids.iter().copied().map(Some));
            sequence.tiles.iter().for_each(|tile| rows[first + tile.start..][..tile.tokens()].fill(None));
        }
        self.look_up(engine, rows.into_iter())
    }

    pub(crate) fn look_up(&self, engine: &Engine, ids: impl Iterator<Item = Option<u32>>) -> Result<Var> {
        let x = self.embeddings.blend(engine, ids.map(|id| id.map(|id| (id as usize, 1.0))))?;
        if !self.is_tied || self.head.get().is_none() {
            self.embeddings.release();
        }
        Ok(x)
    }

    /// The batch as most blocks see it, and as the last one does.
    fn sequences(&self, tape: &Tape, batch: &MicroBatch) -> Result<[Arc<Sequences>; 2]> {
        let engine = tape.engine();
        let sequences = batch.sequences.iter();
        let positions: Vec<_> = sequences.clone().flat_map(|sequence| self.rope.positions(sequence)).collect();
        let angles = Some(self.rope.angles(engine, positions.iter().copied())?);
        let rows: Vec<_> =
            batch.placed().flat_map(|(first, sequence)| sequence.tail().map(move |at| first + at)).collect();
        let tail_angles = self.rope.angles(engine, rows.iter().map(|&row| positions[row]))?;
        let whole = sequences.clone().map(|sequence| Segment::whole(sequence.ids.len())).collect();
        let last =
            sequences.map(|sequence| Segment { queries: sequence.tail().len(), keys: sequence.ids.len() }).collect();
        let views = [(whole, None), (last, Some((RowIndex::new(engine, rows)?, tail_angles)))];
        Ok(views.map(|(segments, tails)| Arc::new(Sequences { segments, causal: true, angles: angles.clone(), tails })))
    }

    /// The most values that a training pass holds in a stage, and those of them that wait for its backward pass.
    pub(crate) fn values_held(
        &self,
        stage: &Stage,
        selection: &Selection,
        work: Workload,
        recomputed_layers: usize,
    ) -> [usize; 2] {
        let stage_blocks = self.blocks[stage.layers.clone()].iter();
        let mut blocks: Vec<_> = stage_blocks.map(|block| block.footprint(selection)).collect();
        let last = blocks.pop_if(|_| stage.layers.end == self.blocks.len()).unwrap_or_default();
        let stack = Footprint::of_stack(blocks.into_iter(), self.width(), recomputed_layers);
        let supervised = if stage.has_head { work.supervised_tokens } else { 0 };
        // A bf16 copy of the logits' gradient stands beside it.
        let logits = supervised.div_ceil(supervised.div_ceil(LOGIT_ROWS).max(1)) * self.vocabulary * 3 / 2;
        // The last block has all rows only in its input, its norm and their gradients.
        let in_stack = work.tokens * stack.kept;
        let in_last = work.tail_tokens * last.kept;
        let at_end = work.tokens * 4 * self.width() + in_last + logits.max(work.tail_tokens * last.passing);
        [in_stack + at_end.max(work.tokens * stack.passing), in_stack + in_last + work.tokens * 2 * self.width()]
    }
}

/// Turns dropout on, if the batch has keys for it and `x` still has a row for each token.
fn with_dropout_keys(engine: &Engine, x: Var, batch: &MicroBatch) -> Result<Var> {
    let keyed = batch.sequences.iter().filter_map(|sequence| Some((sequence.dropout_key?, sequence.ids.len() as u64)));
    let keys: Vec<_> = keyed.flat_map(|(key, tokens)| (0..tokens).map(move |at| random::hash(&[key, at]))).collect();
    if keys.len() == x.rows() { x.with_row_keys(engine, keys) } else { Ok(x) }
}
