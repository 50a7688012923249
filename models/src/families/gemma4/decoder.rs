//! The language model: scaled embeddings, the blocks, and a head with a soft cap.

use std::sync::Arc;

use anyhow::Result;
use vlft_data::Sequence;
use vlft_ops::{LmHead, Tape, Var};

use super::attention::AttentionConfig;
use super::block::{BlockConfig, SandwichBlock};
use super::config::DecoderConfig;
use super::experts::Experts;
use super::per_layer::{FirstBlock, PerLayerEmbedding, PerLayerGate};
use super::projection::ProjectionKind;
use crate::language::{Decoder, ImageFeatures, LanguageModel};
use crate::layers::{Block, HiddenStates, Norm, Position, Rope};
use crate::registry::Scope;

pub(super) struct GemmaDecoder {
    decoder: Decoder,
    per_layer: Option<PerLayerEmbedding>,
    soft_cap: Option<f32>,
    layers_with_keys: usize,
    placeholders: [u32; 3],
    padding: u32,
}

impl GemmaDecoder {
    pub(super) fn new(scope: &Scope, config: &DecoderConfig) -> Result<Self> {
        let has_inputs = config.own.hidden_size_per_layer_input > 0;
        let per_layer = has_inputs.then(|| PerLayerEmbedding::new(scope, config)).transpose()?;
        let decoder = Decoder::new(scope, &config.common, &Rope::plain(&config.common), Norm::rms, |own, layer| {
            let mut block = SandwichBlock::new(own, block_config(config, layer)?);
            block.experts = config.experts.as_ref().map(|experts| Experts::new(own, config, experts));
            block.per_layer_gate = has_inputs.then(|| PerLayerGate::new(own, config, layer));
            block.scalar = Some(own.at("layer_scalar").scalar(&[1]));
            let block: Arc<dyn Block> = Arc::new(block);
            Ok(match has_inputs && layer == 0 {
                true => Arc::new(FirstBlock::new(&scope.placed(own.place), config, block)),
                false => block,
            })
        })?;
        Ok(Self {
            decoder: decoder.with_embedding_scale((config.common.hidden_size as f32).sqrt()),
            per_layer,
            soft_cap: config.own.final_logit_softcapping,
            layers_with_keys: config.layers_with_keys(),
            placeholders: config.placeholders,
            padding: config.own.pad_token_id,
        })
    }
}

fn block_config(config: &DecoderConfig, layer: usize) -> Result<BlockConfig> {
    let projections = ProjectionKind::Plain { has_bias: config.common.attention_bias };
    Ok(BlockConfig {
        hidden_size: config.common.hidden_size,
        intermediate_size: config.intermediate_size(layer)?,
        eps: config.common.rms_norm_eps,
        activation: config.activation,
        attention: AttentionConfig { layer, heads: config.heads(layer)?, keys: config.key_source(layer)?, projections },
    })
}

impl LanguageModel for GemmaDecoder {
    fn hidden_size(&self) -> usize {
        self.decoder.hidden_size()
    }

    fn vocab_size(&self) -> usize {
        self.decoder.vocab_size()
    }

    fn positions(&self, sequence: &Sequence) -> Vec<Position> {
        self.decoder.positions(sequence)
    }

    fn embed(&self, tape: &Tape, ids: &[Option<u32>], images: ImageFeatures) -> Result<HiddenStates> {
        // A placeholder that the model itself has written counts as padding.
        let embedded_as = |id| if self.placeholders.contains(&id) { self.padding } else { id };
        let ids = &Vec::from_iter(ids.iter().map(|id| id.map(embedded_as)));
        let mut states = self.decoder.embed(tape, ids, images)?;
        self.per_layer.iter().try_for_each(|table| table.look_up(tape, ids, &mut states))?;
        Ok(states)
    }

    fn blocks(&self) -> &[Arc<dyn Block>] {
        self.decoder.blocks()
    }

    /// The layers that share keys read nothing of other tokens' residual streams, so they skip the prompt.
    fn last_layer_with_keys(&self) -> usize {
        self.layers_with_keys - 1
    }

    fn final_norm(&self, tape: &Tape, x: &Var) -> Result<Var> {
        self.decoder.final_norm(tape, x)
    }

    fn lm_head(&self) -> Result<LmHead<'_>> {
        Ok(LmHead { soft_cap: self.soft_cap, ..self.decoder.lm_head()? })
    }
}
