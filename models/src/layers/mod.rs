//! The layers that families compose.

mod attention;
mod block;
mod cache;
mod delta_net;
mod embedding;
mod experts;
mod linear;
mod mlp;
mod norm;
mod rope;
mod sequences;

pub(crate) use attention::{FusedAttention, Heads, SelfAttention};
pub(crate) use block::{Block, FeedForward, Mixer};
pub use cache::Capacity;
pub(crate) use cache::{CacheEntry, CachePlacement, LayerCache};
pub(crate) use delta_net::{DeltaNetConfig, GatedDeltaNet};
pub(crate) use embedding::Embedding;
pub(crate) use experts::{Experts, ExpertsConfig};
pub(crate) use linear::Linear;
pub(crate) use mlp::{GatedMlp, Mlp};
pub(crate) use norm::{NewNorm, Norm};
pub(crate) use rope::{Rope, frequencies};
pub(crate) use sequences::Sequences;
