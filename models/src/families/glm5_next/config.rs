//! The decoder's settings.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use vlft_ops::{Activation, Decay, DeltaHeads, MOST_SINKHORN_ITERATIONS, STREAMS};

use crate::config::{Config, TextConfig, checked_size, ensure_sizes, ensure_supported};

pub(super) struct DecoderConfig {
    pub(super) common: TextConfig,
    pub(super) own: OwnConfig,
}

#[derive(Deserialize)]
pub(super) struct OwnConfig {
    layer_types: Option<Vec<LayerType>>,
    mlp_layer_types: Option<Vec<MlpType>>,
    /// Layers after the last, which only draft tokens.
    pub(super) num_nextn_predict_layers: u8,
    swiglu_limit: f32,
    pub(super) hc_eps: f32,
    pub(super) hc_sinkhorn_iters: usize,

    pub(super) n_routed_experts: usize,
    pub(super) n_shared_experts: usize,
    pub(super) num_experts_per_tok: usize,
    pub(super) moe_intermediate_size: usize,
    pub(super) routed_scaling_factor: f32,

    pub(super) q_lora_rank: usize,
    pub(super) kv_lora_rank: usize,
    pub(super) v_head_dim: usize,
    pub(super) index_n_heads: usize,
    pub(super) index_head_dim: usize,
    pub(super) index_topk: usize,
    pub(super) index_kpool: usize,

    linear_num_heads: usize,
    linear_head_dim: usize,
    linear_conv_kernel_dim: usize,
    linear_lower_bound: f32,
    /// What it has goes before the four above.
    #[serde(default)]
    linear_attn_config: LinearConfig,
}

#[derive(Default, Deserialize)]
struct LinearConfig {
    num_heads: Option<usize>,
    head_dim: Option<usize>,
    short_conv_kernel_size: Option<usize>,
    gate_lower_bound: Option<f32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    LinearAttention,
    #[serde(alias = "deepseek_sparse_attention", alias = "full_attention")]
    IndexedAttention,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum MlpType {
    Dense,
    Sparse,
}

/// Refuses the variants that transformers has and the published model does not use.
fn ensure_published_variant(settings: &Value) -> Result<()> {
    let supported = json!({
        "hc_mult": [STREAMS], "n_group": [1], "qk_rope_head_dim": [0], "attention_bias": [false],
        "index_kpool_always_select_tail": [true], "index_topk_freq": [1], "index_topk_pattern": [null],
    });
    ensure_supported(settings, &supported, "")?;
    ensure_supported(&settings["linear_attn_config"], &json!({"safe_gate": [true]}), "linear_attn_config's ")?;
    let mut indexers = settings["indexer_types"].as_array().into_iter().flatten();
    ensure!(
        indexers.all(|kind| kind == "full"),
        "indexer_types has layers that share an indexer; vlft supports \"full\""
    );
    ensure!(settings["v_head_dim"] == settings["qk_nope_head_dim"], "v_head_dim must equal qk_nope_head_dim");
    Ok(())
}

impl DecoderConfig {
    pub(super) fn read(config: &Config) -> Result<Self> {
        let defaults = json!({
            "vocab_size": 154_880, "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 45,
            "num_attention_heads": 64, "rms_norm_eps": 1e-5, "num_nextn_predict_layers": 1, "swiglu_limit": 10.0,
            "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "n_routed_experts": 288, "n_shared_experts": 1,
            "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "routed_scaling_factor": 2.5,
            "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 256, "v_head_dim": 256,
            "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "index_kpool": 16,
            "linear_num_heads": 64, "linear_head_dim": 128, "linear_conv_kernel_dim": 4, "linear_lower_bound": -5.0,
        });
        ensure_published_variant(&config.more_text(defaults.clone())?)?;
        let own: OwnConfig = config.more_text(defaults.clone())?;
        let common = config.text_without_rope(defaults)?;
        ensure!(common.kv_heads() == common.num_attention_heads, "num_key_value_heads must equal num_attention_heads");
        ensure_sizes!(own, n_routed_experts, n_shared_experts, num_experts_per_tok, moe_intermediate_size);
        ensure_sizes!(
            own,
            q_lora_rank,
            kv_lora_rank,
            v_head_dim,
            index_n_heads,
            index_head_dim,
            index_topk,
            index_kpool
        );
        checked_size("the shared experts' width", own.n_shared_experts * own.moe_intermediate_size)?;
        ensure!(
            own.n_routed_experts >= own.num_experts_per_tok,
            "n_routed_experts must be at least num_experts_per_tok"
        );
        ensure!(own.index_topk.is_multiple_of(own.index_kpool), "index_kpool must divide index_topk");
        ensure!(own.swiglu_limit > 0.0 && own.hc_eps >= 0.0, "swiglu_limit must be above 0, and hc_eps not below");
        ensure!(
            (1..=MOST_SINKHORN_ITERATIONS).contains(&own.hc_sinkhorn_iters),
            "hc_sinkhorn_iters must be from 1 to {MOST_SINKHORN_ITERATIONS}"
        );
        let layers = common.num_hidden_layers;
        let counts = [own.layer_types.as_ref().map(Vec::len), own.mlp_layer_types.as_ref().map(Vec::len)];
        ensure!(
            counts.into_iter().flatten().all(|count| count == layers),
            "layer_types and mlp_layer_types must name all {layers} layers"
        );
        Ok(Self { common, own })
    }

    pub(super) fn has_delta_rule(&self, layer: usize) -> bool {
        self.own.layer_types.as_ref().map_or(layer % 4 != 3, |types| types[layer] == LayerType::LinearAttention)
    }

    pub(super) fn has_experts(&self, layer: usize) -> bool {
        self.own.mlp_layer_types.as_ref().map_or(layer >= 3, |types| types[layer] == MlpType::Sparse)
    }

    pub(super) fn activation(&self) -> Activation {
        Activation::ClampedSilu(self.own.swiglu_limit)
    }

    pub(super) fn delta_heads(&self) -> Result<DeltaHeads> {
        let own @ OwnConfig { linear_attn_config: linear, .. } = &self.own;
        let heads = checked_size("linear_attn_config's num_heads", linear.num_heads.unwrap_or(own.linear_num_heads))?;
        let size = checked_size("linear_attn_config's head_dim", linear.head_dim.unwrap_or(own.linear_head_dim))?;
        let taps = checked_size(
            "short_conv_kernel_size",
            linear.short_conv_kernel_size.unwrap_or(own.linear_conv_kernel_dim),
        )?;
        let lowest = linear.gate_lower_bound.unwrap_or(own.linear_lower_bound);
        ensure!(
            (Decay::LOWEST..=0.0).contains(&lowest),
            "gate_lower_bound is {lowest}; vlft supports {} to 0",
            Decay::LOWEST
        );
        let decay = Decay::ByChannel { lowest };
        Ok(DeltaHeads { key_heads: heads, value_heads: heads, key_dim: size, value_dim: size, taps, decay })
    }
}
