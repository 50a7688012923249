//! The layers that families compose.

mod attention;
mod block;
mod cache;
mod delta_net;
mod delta_rule;
mod embedding;
mod experts;
mod hidden_states;
mod linear;
mod mlp;
mod norm;
mod pre_norm;
mod rope;
mod sequences;

pub(crate) use attention::{AttentionOptions, FusedAttention, Heads, SelfAttention, SlidingWindow};
pub use block::Pass;
pub(crate) use block::{Block, Context};
pub use cache::Capacity;
pub(crate) use cache::{Accepted, Cache, CacheEntries, DecodeSpans};
pub(crate) use delta_net::{DeltaNetConfig, GatedDeltaNet};
pub(crate) use delta_rule::DeltaRule;
pub(crate) use embedding::Embedding;
pub(crate) use experts::{Experts, ExpertsConfig};
pub use hidden_states::HiddenStates;
pub(crate) use linear::Linear;
pub(crate) use mlp::{GatedMlp, Mlp};
pub(crate) use norm::{NewNorm, Norm};
pub(crate) use pre_norm::{FeedForward, Mixer, PreNormBlock};
pub(crate) use rope::{Position, Rope};
pub(crate) use sequences::Sequences;
