//! Vision-language model families, built from shared layers, with LoRA attached by name.
//!
//! A family composes layers, and names no weight format and no device.

mod config;
mod decoder;
mod families;
mod footprint;
mod generation;
mod layers;
mod lora;
mod model;
mod registry;
mod stage;
mod vision;

pub use footprint::Workload;
pub use generation::{Generation, NextToken};
pub use layers::Capacity;
pub use lora::{Lora, Selection};
pub use model::{Model, Pass};
pub use stage::{HiddenStates, Stage};
