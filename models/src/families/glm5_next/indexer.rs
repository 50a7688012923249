//! The indexer, which selects each query's keys once a sequence is longer than its budget.

use anyhow::Result;
use vlft_ops::{
    self as ops, IndexedSequence, Indexer, IndexerInputs, KvCache, Segment, SelectedKeys, Tape, Tensor, Var, Weight,
};
use vlft_weights::Role;

use super::config::DecoderConfig;
use crate::layers::{Context, Linear, Norm};
use crate::registry::{Destination, Scope, Slot};

/// That of the keys' LayerNorm, which the config does not have.
const EPS: f32 = 1e-6;

pub(super) struct KeyIndexer {
    name: String,
    /// Without sequences.
    shape: Indexer,
    queries: Linear,
    head_weights: Linear,
    keys: Linear,
    key_norm: Norm,
    gates: Slot<Weight>,
    position_biases: Slot<Tensor>,
}

impl KeyIndexer {
    pub(super) fn new(scope: &Scope, DecoderConfig { common, own }: &DecoderConfig) -> Self {
        let [hidden, heads, head_dim, pool_size] =
            [common.hidden_size, own.index_n_heads, own.index_head_dim, own.index_kpool];
        let of_pools = |name| scope.at(format!("index_kpool_compress_{name}"));
        Self {
            name: scope.name.clone(),
            shape: Indexer { heads, head_dim, pool_size, budget: own.index_topk / pool_size, sequences: Vec::new() },
            queries: Linear::of_indexer(&scope.at("wq_b"), own.q_lora_rank, heads * head_dim, Role::Plain),
            head_weights: Linear::of_indexer(&scope.at("weights_proj"), hidden, heads, Role::Projection),
            keys: Linear::of_indexer(&scope.at("wk"), hidden, head_dim, Role::Plain),
            key_norm: Norm::layer(&scope.at("k_norm"), head_dim, EPS),
            gates: of_pools("gate").declare(&[head_dim, hidden], Role::Plain, Destination::Matrix),
            position_biases: of_pools("ape").declare(&[pool_size, head_dim], Role::Plain, Destination::Vector),
        }
    }

    /// `None` if every query sees all keys up to its own. `query_latent` has only the output rows.
    pub(super) fn select(&self, context: &Context, x: &Var, query_latent: &Var) -> Result<Option<SelectedKeys>> {
        let tape = &Tape::inference(context.tape.engine());
        let decoded_spans = context.cache.and_then(|cache| Some(&cache.spans.as_ref()?.whole));
        let mut row = 0;
        let sequences = context.sequences.segments.iter().map(|&segment| {
            row += segment.keys;
            let keys = decoded_spans.map_or(row - segment.keys..row, |spans| spans[row - 1].clone());
            IndexedSequence { first_key: keys.start, segment: Segment { keys: keys.len(), ..segment } }
        });
        let problem = Indexer { sequences: sequences.collect(), ..self.shape };
        // In generation, a later token may need these keys.
        if problem.selects_all() && context.cache.is_none() {
            return Ok(None);
        }
        let keys = self.key_norm.forward(tape, &self.keys.forward(tape, x)?)?;
        let gates = tape.linear(x, ops::Linear::new(self.gates.loaded()?))?;
        let mut cached = None;
        if let Some(cache) = context.cache {
            let entry =
                cache.entry(&self.name, |capacity| KvCache::new(tape.engine(), capacity.tokens, problem.head_dim))?;
            tape.append_to_cache([&keys, &gates], problem.head_dim, &entry, &cache.rows)?;
            cached = decoded_spans.map(|_| entry);
        }
        if problem.selects_all() {
            return Ok(None);
        }
        let [keys, gates] = cached.as_deref().map_or([keys.value(), gates.value()], KvCache::matrices);
        // transformers also multiplies the scores by two positive constants, which change no choice.
        let q = self.queries.forward(tape, query_latent)?;
        let weights = self.head_weights.forward(tape, &context.sequences.output_rows(tape, x)?)?;
        let position_biases = self.position_biases.loaded()?;
        let inputs = IndexerInputs { q: q.value(), weights: weights.value(), keys, gates, position_biases };
        tape.select_keys(&problem, inputs).map(Some)
    }
}
