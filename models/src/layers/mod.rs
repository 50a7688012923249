//! The layers that families compose.

mod attention;
mod block;
mod delta_net;
mod experts;
mod linear;
mod mlp;
mod norm;
mod past;
mod rope;
mod sequences;
mod table;

pub(crate) use attention::{FusedAttention, Heads, SelfAttention};
pub(crate) use block::{Block, FeedForward, Mixer};
pub(crate) use delta_net::{DeltaNetConfig, GatedDeltaNet};
pub(crate) use experts::{Experts, ExpertsConfig};
pub(crate) use linear::Linear;
pub(crate) use mlp::{GatedMlp, Mlp};
pub(crate) use norm::{NewNorm, Norm};
pub use past::Capacity;
pub(crate) use past::{Kept, Past, Placement};
pub(crate) use rope::{Rope, frequencies};
pub(crate) use sequences::Sequences;
pub(crate) use table::Table;
