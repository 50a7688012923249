//! Attention with a norm on its queries, keys and values. A layer may take an earlier layer's keys and values.
//!
//! Shared keys travel in the hidden states, so their gradient crosses recomputed blocks and pipeline stages as the
//! residual stream's does.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use vlft_ops::{AttentionHeads, Projected, Var};

use super::config::KeySource;
use super::projection::{Projection, ProjectionKind};
use crate::layers::{Context, Heads, Norm};
use crate::registry::Scope;

pub(super) struct Attention {
    /// The name of the keys and values, in the KV cache and among the hidden states.
    keys_name: String,
    heads: Heads,
    q_proj: Projection,
    q_norm: Norm,
    keys: Keys,
    o_proj: Projection,
}

/// See [`KeySource`].
enum Keys {
    Own(Box<OwnKeys>),
    Shared { is_last: bool },
}

struct OwnKeys {
    k_proj: Projection,
    v_proj: Option<Projection>,
    k_norm: Norm,
    v_norm: Norm,
    is_shared: bool,
}

pub(super) struct AttentionConfig {
    pub(super) layer: usize,
    pub(super) heads: Heads,
    pub(super) keys: KeySource,
    pub(super) projections: ProjectionKind,
}

impl Attention {
    pub(super) fn new(scope: &Scope, hidden_size: usize, eps: f32, config: AttentionConfig) -> Self {
        let AttentionHeads { heads, kv_heads, head_dim, .. } = config.heads.shape;
        let projection =
            |name, count| Projection::new(&scope.at(name), hidden_size, count * head_dim, config.projections);
        let q_proj = projection("q_proj", heads);
        let (source, keys) = match config.keys {
            KeySource::Own { has_v_proj, is_shared } => {
                let own = OwnKeys {
                    k_proj: projection("k_proj", kv_heads),
                    v_proj: has_v_proj.then(|| projection("v_proj", kv_heads)),
                    k_norm: Norm::rms(&scope.at("k_norm"), head_dim, eps),
                    v_norm: Norm::without_gain(scope, head_dim, eps),
                    is_shared,
                };
                (config.layer, Keys::Own(own.into()))
            }
            KeySource::Shared { layer, is_last } => {
                ["k_proj", "v_proj", "k_norm"].into_iter().for_each(|name| scope.at(name).declare_unused());
                (layer, Keys::Shared { is_last })
            }
        };
        Self {
            keys_name: format!("keys_and_values.{source}"),
            q_proj,
            q_norm: Norm::rms(&scope.at("q_norm"), head_dim, eps),
            keys,
            o_proj: Projection::new(&scope.at("o_proj"), heads * head_dim, hidden_size, config.projections),
            heads: config.heads,
        }
    }

    /// `extra` is that of the hidden states. The result has only the [`crate::layers::Sequences::output_rows`].
    pub(super) fn forward(&self, context: &Context, x: &Var, extra: &mut BTreeMap<String, Vec<Var>>) -> Result<Var> {
        let tape = context.tape;
        let name = &self.keys_name;
        let mut transforms = self.heads.transforms(context, [Some(&self.q_norm), self.k_norm()])?;
        let mut qkv = match &self.keys {
            Keys::Own(own) => self.project(context, x, own)?,
            Keys::Shared { is_last } => {
                let shared = if *is_last { extra.remove(name) } else { extra.get(name).cloned() };
                let [k, v] = shared.and_then(|pair| pair.try_into().ok()).with_context(|| format!("no {name}"))?;
                // They are normalized and rotated already.
                transforms.parts[1] = Default::default();
                [self.q_proj.forward(tape, x)?, k, v]
            }
        };
        if matches!(&self.keys, Keys::Own(own) if own.is_shared) {
            qkv = tape.prepare_heads(Projected::Separate(qkv), &transforms)?;
            transforms.parts = Default::default();
            extra.insert(name.clone(), qkv[1..].to_vec());
        }
        // Each layer that shares keys writes them to the same entry, as their source may be on another rank.
        self.o_proj.forward(tape, &self.heads.attend(context, name, Projected::Separate(qkv), &transforms)?)
    }

    fn k_norm(&self) -> Option<&Norm> {
        if let Keys::Own(own) = &self.keys { Some(&own.k_norm) } else { None }
    }

    /// The raw queries and keys, and the normalized values.
    fn project(&self, Context { tape, sequences, .. }: &Context, x: &Var, own: &OwnKeys) -> Result<[Var; 3]> {
        let queries = || self.q_proj.forward(tape, &sequences.output_rows(tape, x)?);
        let [q, k, v] = match (&own.v_proj, sequences.needs_all_rows()) {
            (Some(v_proj), true) => Projection::together(tape, x, [&self.q_proj, &own.k_proj, v_proj])?,
            (Some(v_proj), false) => {
                let [k, v] = Projection::together(tape, x, [&own.k_proj, v_proj])?;
                [queries()?, k, v]
            }
            (None, _) => {
                let k = own.k_proj.forward(tape, x)?;
                [queries()?, k.clone(), k]
            }
        };
        Ok([q, k, own.v_norm.forward(tape, &v)?])
    }
}
