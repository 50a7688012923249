//! Checkpoints on disk: finding a model, reading its shards into run-time formats, and PEFT adapters.

mod adapter;
mod catalog;
mod checkpoint;
mod display;
pub mod export;
pub mod files;
mod formats;
mod frozen;
mod hub;
mod layout;
mod names;
mod packaging;
mod place;
mod quantize;
mod schema;
mod source;
mod staged;
mod staging;
mod tensors;
mod weight;

pub use adapter::{Adapter, AdapterSettings, Factors, Target};
pub use catalog::Catalog;
pub use catalog::fault::Fault;
pub use checkpoint::Checkpoint;
pub use display::{OF_THIS_MACHINE, byte_progress, human_bytes};
pub use formats::Quantizer;
pub use frozen::Frozen;
pub use hub::tls_config;
pub use layout::{Format, Layout};
pub use packaging::Packaging;
pub use place::Place;
pub use schema::{Quantization, Role, Schema, Storage, TensorSpec};
pub use source::Source;
pub use tensors::StoredTensor;
pub use tensors::file::{Array, TensorFile};
pub use weight::LogicalWeight;
