//! What a family's language model must provide, and the Llama-style decoder that most families use.

use std::sync::Arc;

use anyhow::Result;
use vlft_data::Sequence;
use vlft_ops::{LmHead, Tape, Var, Weight};
use vlft_weights::Role;

use crate::config::TextConfig;
use crate::layers::{Block, Embedding, HiddenStates, NewNorm, Norm, Position, Rope};
use crate::registry::{Destination, Place, Scope, Slot};

pub(crate) trait LanguageModel: Send + Sync {
    fn hidden_size(&self) -> usize;
    fn vocab_size(&self) -> usize;
    /// Each token's position, for RoPE.
    fn positions(&self, sequence: &Sequence) -> Vec<Position>;
    /// The first block's input. `ids` has an entry for each row, which is `None` for an image token.
    fn embed(&self, tape: &Tape, ids: &[Option<u32>], images: ImageFeatures) -> Result<HiddenStates>;
    fn blocks(&self) -> &[Arc<dyn Block>];
    /// The last layer that reads other tokens' residual streams. From it on, only the sequences' tails get an output.
    fn last_layer_with_keys(&self) -> usize {
        self.blocks().len() - 1
    }
    fn final_norm(&self, tape: &Tape, x: &Var) -> Result<Var>;
    fn lm_head(&self) -> Result<LmHead<'_>>;
}

/// The vision tower's outputs for a micro-batch.
#[derive(Default)]
pub(crate) struct ImageFeatures {
    /// The row at which each tile starts.
    pub(crate) tile_starts: Vec<usize>,
    /// For each of [`crate::vision::VisionEncoder::levels`], a matrix for each tile.
    pub(crate) levels: Vec<Vec<Var>>,
}

/// `embed_tokens`, `layers`, `norm` and `lm_head`.
pub(crate) struct Decoder {
    embeddings: Embedding,
    embedding_scale: f32,
    blocks: Vec<Arc<dyn Block>>,
    norm: Norm,
    lm_head: Slot<Weight>,
    is_tied: bool,
    rope: Rope,
}

impl Decoder {
    /// `block` builds a layer from its scope and its number.
    pub(crate) fn new(
        scope: &Scope,
        config: &TextConfig,
        rope: &Rope,
        norm: NewNorm,
        block: impl Fn(&Scope, usize) -> Result<Arc<dyn Block>>,
    ) -> Result<Self> {
        let is_tied = config.tie_word_embeddings;
        let head = scope.placed(Place::Head);
        let embeddings = if is_tied { &head } else { scope }.at("embed_tokens");
        let embeddings = Embedding::new(&embeddings, config.vocab_size, config.hidden_size);
        let layers = scope.at("layers");
        let blocks = (0..config.num_hidden_layers).map(|n| block(&layers.at(n).placed(Place::Layer(n)), n));
        let blocks = blocks.collect::<Result<_>>()?;
        let table = &embeddings.spec;
        let lm_head = head.elsewhere("lm_head.weight");
        let lm_head = match is_tied {
            true => lm_head.declare(&table.shape, Role::Alias, |slot| Destination::Tied(slot, table.clone())),
            false => lm_head.declare(&table.shape, Role::Plain, Destination::Matrix),
        };
        let norm = norm(&head.at("norm"), config.hidden_size, config.rms_norm_eps);
        Ok(Self { embeddings, embedding_scale: 1.0, blocks, norm, lm_head, is_tied, rope: rope.clone() })
    }

    /// Multiplies the tokens' embeddings, but not the image features.
    pub(crate) fn with_embedding_scale(self, embedding_scale: f32) -> Self {
        Self { embedding_scale, ..self }
    }

    /// The name of the hidden state in which [`Decoder::embed`] leaves the image features of a level above 0.
    pub(crate) fn image_features(level: usize) -> String {
        format!("image_features.{level}")
    }
}

impl LanguageModel for Decoder {
    fn hidden_size(&self) -> usize {
        self.embeddings.spec.shape[1]
    }

    fn vocab_size(&self) -> usize {
        self.embeddings.spec.shape[0]
    }

    fn positions(&self, sequence: &Sequence) -> Vec<Position> {
        self.rope.positions(sequence)
    }

    fn embed(&self, tape: &Tape, ids: &[Option<u32>], images: ImageFeatures) -> Result<HiddenStates> {
        let term = |row: usize| ids[row].map(|id| (id as usize, self.embedding_scale));
        let text = self.embeddings.weighted_rows(tape.engine(), ids.len(), term)?;
        // A tied head on this rank reads the same pages in every pass.
        if !self.is_tied || self.lm_head.get().is_none() {
            self.embeddings.release();
        }
        let mut levels = images.levels.into_iter();
        Ok(HiddenStates {
            x: tape.add_rows(&text, &images.tile_starts, &levels.next().unwrap_or_default())?,
            extra: (1..).map(Self::image_features).zip(levels).collect(),
        })
    }

    fn blocks(&self) -> &[Arc<dyn Block>] {
        &self.blocks
    }

    fn final_norm(&self, tape: &Tape, x: &Var) -> Result<Var> {
        self.norm.forward(tape, x)
    }

    fn lm_head(&self) -> Result<LmHead<'_>> {
        Ok(LmHead { weight: self.lm_head.loaded()?, soft_cap: None })
    }
}
