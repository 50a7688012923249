//! Vision-language model families, built from shared layers, with LoRA attached by name.
//!
//! A family composes layers, and names no weight format and no device.

mod config;
mod families;
mod forward;
mod generation;
mod language;
mod layers;
mod lora;
mod meta;
mod model;
mod registry;
mod stage;
mod vision;
mod workload;

pub use forward::KeyedTile;
pub use generation::{Continuation, Generation};
pub use layers::{Capacity, HiddenStates, Pass};
pub use lora::{ALL_LINEAR, Lora, Selection};
pub use meta::{CacheCost, MetaDevice, MetaModel, MultiplyAdds, PassMemory};
pub use model::{LoadedWeights, Model, Placement};
pub use stage::Stage;
pub use workload::Workload;
