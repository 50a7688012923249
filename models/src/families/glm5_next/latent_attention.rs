//! Latent attention: the queries come from one narrow vector for each token, and the keys and values from another.

use anyhow::Result;
use vlft_ops::{AttentionHeads, HeadTransforms, Projected, Var};

use super::config::DecoderConfig;
use super::indexer::KeyIndexer;
use crate::layers::{Context, Heads, Linear, Norm};
use crate::registry::Scope;

/// A projection to a latent vector, its norm, and the projection from there.
struct Latent {
    down: Linear,
    norm: Norm,
    up: Linear,
}

impl Latent {
    fn vector(&self, context: &Context, x: &Var) -> Result<Var> {
        self.norm.forward(context.tape, &self.down.forward(context.tape, x)?)
    }
}

pub(super) struct LatentAttention {
    name: String,
    heads: Heads,
    queries: Latent,
    /// Each head gets its key, and then its value.
    keys_and_values: Latent,
    indexer: KeyIndexer,
    output: Linear,
}

impl LatentAttention {
    pub(super) fn new(scope: &Scope, config @ DecoderConfig { common, own }: &DecoderConfig) -> Self {
        let shape = AttentionHeads::new(common.num_attention_heads, common.num_attention_heads, own.v_head_dim);
        let [hidden, width] = [common.hidden_size, shape.heads * shape.head_dim];
        let linear = |name, inputs, outputs| Linear::new(&scope.at(name), inputs, outputs, false);
        let norm = |name, size| Norm::rms(&scope.at(name), size, common.rms_norm_eps);
        Self {
            name: scope.name.clone(),
            heads: Heads { shape, rope: None, window: None },
            queries: Latent {
                down: linear("q_a_proj", hidden, own.q_lora_rank),
                norm: norm("q_a_layernorm", own.q_lora_rank),
                up: linear("q_b_proj", own.q_lora_rank, width),
            },
            keys_and_values: Latent {
                down: Linear::unquantized(&scope.at("kv_a_proj_with_mqa"), hidden, own.kv_lora_rank),
                norm: norm("kv_a_layernorm", own.kv_lora_rank),
                up: linear("kv_b_proj", own.kv_lora_rank, 2 * width),
            },
            indexer: KeyIndexer::new(&scope.at("indexer"), config),
            output: linear("o_proj", width, hidden),
        }
    }

    /// The result has only the output rows.
    pub(super) fn forward(&self, context: &Context, x: &Var) -> Result<Var> {
        let Context { tape, sequences, .. } = context;
        let head_dim = self.heads.shape.head_dim;
        let query_latent = self.queries.vector(context, &sequences.output_rows(tape, x)?)?;
        let selected = self.indexer.select(context, x, &query_latent)?;
        let q = self.queries.up.forward(tape, &query_latent)?;
        let key_latent = self.keys_and_values.vector(context, x)?;
        let [k, v] = tape.split(&self.keys_and_values.up.forward(tape, &key_latent)?, head_dim)?;
        let projected = Projected::Separate([q, k, v]);
        let attended =
            self.heads.attend_to(selected, context, &self.name, projected, &HeadTransforms::none(head_dim))?;
        self.output.forward(tape, &attended)
    }
}
