//! The decoder's settings, and what follows from them for each layer.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::json;
use vlft_ops::{Activation, AttentionHeads};

use crate::config::{Config, TextConfig, activation, checked_size, ensure_sizes};
use crate::layers::{Heads, Rope, SlidingWindow};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    SlidingAttention,
    FullAttention,
}

/// Which tokens also attend to later ones. transformers also has "all", for models that do not generate.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Bidirectional {
    Vision,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum RopeType {
    Default,
    Proportional,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RopeParameters {
    rope_type: RopeType,
    rope_theta: f32,
    partial_rotary_factor: Option<f64>,
}

/// What a layer has in place of the decoder's settings.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Overrides {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

#[derive(Deserialize)]
pub(super) struct Settings {
    pub(super) final_logit_softcapping: Option<f32>,
    pub(super) pad_token_id: u32,
    /// Zero where the layers have no embeddings of their own.
    pub(super) hidden_size_per_layer_input: usize,
    pub(super) vocab_size_per_layer_input: usize,
    pub(super) enable_moe_block: bool,
    hidden_activation: String,
    #[serde(default)]
    layer_types: Vec<LayerType>,
    sliding_window: usize,
    use_bidirectional_attention: Option<Bidirectional>,
    rope_parameters: BTreeMap<LayerType, RopeParameters>,
    /// The published configs give the full layers' heads by these two keys. transformers saves `per_layer_config`.
    global_head_dim: usize,
    num_global_key_value_heads: Option<usize>,
    per_layer_config: Option<BTreeMap<String, Overrides>>,
    attention_k_eq_v: bool,
    num_kv_shared_layers: usize,
    use_double_wide_mlp: bool,
}

#[derive(Deserialize)]
pub(super) struct ExpertsConfig {
    pub(super) num_experts: usize,
    pub(super) top_k_experts: usize,
    pub(super) moe_intermediate_size: usize,
}

pub(super) struct DecoderConfig {
    pub(super) common: TextConfig,
    pub(super) own: Settings,
    pub(super) experts: Option<ExpertsConfig>,
    pub(super) activation: Activation,
    /// The tokens that stand for images, video and audio.
    pub(super) placeholders: [u32; 3],
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy)]
pub(super) enum KeySource {
    /// Its own projections. Without `v_proj`, `k_proj` gives the values too. `is_shared`: later layers read them.
    Own { has_v_proj: bool, is_shared: bool },
    /// An earlier layer's. `is_last`: no later layer reads them.
    Shared { layer: usize, is_last: bool },
}

impl DecoderConfig {
    pub(super) fn read(config: &Config) -> Result<Self> {
        let defaults = json!({
            "vocab_size": 262_144, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
            "rms_norm_eps": 1e-6, "tie_word_embeddings": true, "rope_theta": 1e4, "sliding_window": 512,
            "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0, "global_head_dim": 512,
            "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144, "num_kv_shared_layers": 0,
            "attention_k_eq_v": false, "enable_moe_block": false, "use_double_wide_mlp": false,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
            },
        });
        let common = config.text(defaults.clone())?;
        let mut own: Settings = config.more_text(defaults)?;
        let layers = common.num_hidden_layers;
        if own.layer_types.is_empty() {
            let kind = |number| if number % 6 == 0 { LayerType::FullAttention } else { LayerType::SlidingAttention };
            own.layer_types = (1..=layers).map(kind).collect();
        }
        ensure!(own.layer_types.len() == layers, "layer_types must have an entry for each of the {layers} layers");
        // transformers makes it so, whatever the config says.
        own.layer_types[layers - 1] = LayerType::FullAttention;
        ensure_sizes!(own, sliding_window);
        ensure!(own.num_kv_shared_layers < layers, "num_kv_shared_layers must be below num_hidden_layers");
        ensure!(own.final_logit_softcapping.is_none_or(|cap| cap > 0.0), "final_logit_softcapping must be above 0");

        let experts = own.enable_moe_block.then(|| config.more_text::<ExpertsConfig>(json!({}))).transpose()?;
        if let Some(experts) = &experts {
            ensure_sizes!(experts, num_experts, top_k_experts, moe_intermediate_size);
            ensure!(experts.top_k_experts <= experts.num_experts, "num_experts must be at least top_k_experts");
        }
        ensure!((own.pad_token_id as usize) < common.vocab_size, "pad_token_id must be below vocab_size");
        let placeholders = [("image_token_id", 258_880), ("video_token_id", 258_884), ("audio_token_id", 258_881)]
            .map(|(key, default)| config.number(key).unwrap_or(default));
        Ok(Self {
            activation: activation("hidden_activation", &own.hidden_activation)?,
            common,
            own,
            experts,
            placeholders,
        })
    }

    /// How many of the first layers have keys and values of their own.
    pub(super) fn layers_with_keys(&self) -> usize {
        self.common.num_hidden_layers - self.own.num_kv_shared_layers
    }

    pub(super) fn intermediate_size(&self, layer: usize) -> Result<usize> {
        let is_double = self.own.use_double_wide_mlp && layer >= self.layers_with_keys();
        Ok(self.common.intermediate_size()? * if is_double { 2 } else { 1 })
    }

    /// A layer without keys takes those of the last layer of its type that has some.
    pub(super) fn key_source(&self, layer: usize) -> Result<KeySource> {
        let types = &self.own.layer_types;
        let source = types[..self.layers_with_keys()].iter().rposition(|&kind| kind == types[layer]);
        let source = source.with_context(|| format!("layer {layer} shares keys, but no layer of its type has any"))?;
        let is_last = !types[layer + 1..].contains(&types[layer]);
        if layer < self.layers_with_keys() {
            let has_v_proj = !(self.own.attention_k_eq_v && types[layer] == LayerType::FullAttention);
            return Ok(KeySource::Own { has_v_proj, is_shared: layer == source && !is_last });
        }
        ensure!(self.kv_shape(layer) == self.kv_shape(source), "layer {layer} must have the heads of layer {source}");
        Ok(KeySource::Shared { layer: source, is_last })
    }

    /// The number of a layer's KV heads, and their size.
    fn kv_shape(&self, layer: usize) -> [usize; 2] {
        let own = &self.own;
        let overrides = match &own.per_layer_config {
            Some(listed) => listed.iter().find(|(key, _)| key.parse() == Ok(layer)).map(|(_, &overrides)| overrides),
            None => (own.layer_types[layer] == LayerType::FullAttention).then(|| Overrides {
                head_dim: Some(own.global_head_dim),
                num_key_value_heads: own.num_global_key_value_heads.filter(|_| own.attention_k_eq_v),
            }),
        };
        let Overrides { head_dim, num_key_value_heads } = overrides.unwrap_or_default();
        [num_key_value_heads.unwrap_or(self.common.kv_heads()), head_dim.unwrap_or(self.common.head_dim())]
    }

    pub(super) fn heads(&self, layer: usize) -> Result<Heads> {
        let kind = self.own.layer_types[layer];
        let heads = self.common.num_attention_heads;
        let [kv_heads, head_dim] = self.kv_shape(layer);
        ensure!(heads.is_multiple_of(kv_heads), "the KV heads of layer {layer} must divide num_attention_heads");
        ensure!(checked_size("head_dim", head_dim)?.is_multiple_of(2), "the head_dim of layer {layer} must be even");
        let Some(rope) = self.own.rope_parameters.get(&kind) else {
            bail!("rope_parameters has no entry for the type of layer {layer}")
        };
        let rotated_share = match rope.rope_type {
            RopeType::Default => 1.0,
            RopeType::Proportional => rope.partial_rotary_factor.unwrap_or(1.0),
        };
        ensure!(rope.rope_theta > 0.0, "rope_theta must be above 0");
        ensure!((0.0..=1.0).contains(&rotated_share), "partial_rotary_factor must be between 0 and 1");
        let window = (kind == LayerType::SlidingAttention).then_some(SlidingWindow {
            size: self.own.sliding_window,
            has_bidirectional_images: self.own.use_bidirectional_attention.is_some(),
        });
        Ok(Heads {
            // The norms' gains stand in for the usual 1 / sqrt(head_dim).
            shape: AttentionHeads { heads, kv_heads, head_dim, scale: 1.0 },
            rope: Some(Rope::proportional(head_dim, rope.rope_theta, rotated_share)),
            window,
        })
    }
}
