//! The language model: its streams start as copies of the embedding, and are averaged before the last norm.

use std::sync::Arc;

use anyhow::Result;
use vlft_data::Sequence;
use vlft_ops::{LmHead, STREAMS, Tape, Var};

use super::block::StreamsBlock;
use super::config::DecoderConfig;
use crate::language::{Decoder, ImageFeatures, LanguageModel};
use crate::layers::{Block, HiddenStates, Norm, Position, Rope};
use crate::registry::Scope;

pub(super) struct StreamsDecoder(Decoder);

impl StreamsDecoder {
    pub(super) fn new(scope: &Scope, config: &DecoderConfig) -> Result<Self> {
        let draft_layers = (config.common.num_hidden_layers..).take(config.own.num_nextn_predict_layers.into());
        draft_layers.for_each(|layer| scope.at("layers").at(layer).declare_unused());
        let block = |scope: &Scope, layer| Ok(Arc::new(StreamsBlock::new(scope, config, layer)?) as Arc<dyn Block>);
        Decoder::new(scope, &config.common, &Rope::NONE, Norm::rms, block).map(Self)
    }
}

impl LanguageModel for StreamsDecoder {
    fn hidden_size(&self) -> usize {
        self.0.hidden_size()
    }

    fn vocab_size(&self) -> usize {
        self.0.vocab_size()
    }

    fn positions(&self, sequence: &Sequence) -> Vec<Position> {
        self.0.positions(sequence)
    }

    fn embed(&self, tape: &Tape, ids: &[Option<u32>], images: ImageFeatures) -> Result<HiddenStates> {
        Ok(tape.concat_columns([&self.0.embed(tape, ids, images)?.x; STREAMS])?.into())
    }

    fn blocks(&self) -> &[Arc<dyn Block>] {
        self.0.blocks()
    }

    fn final_norm(&self, tape: &Tape, x: &Var) -> Result<Var> {
        self.0.final_norm(tape, &tape.mean_of_streams(x)?)
    }

    fn lm_head(&self) -> Result<LmHead<'_>> {
        self.0.lm_head()
    }
}
