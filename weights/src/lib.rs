//! Checkpoints on disk: finding a model, reading its shards into run-time formats, and PEFT adapters.

mod adapter;
mod assemble;
mod catalog;
mod checkpoint;
pub mod export;
mod fault;
pub mod files;
mod formats;
mod frozen;
mod hub;
mod index;
mod layout;
mod matching;
mod place;
mod progress;
mod quantize;
mod shards;
mod source;
mod spec;
mod staged;
mod tensor_file;
mod weight;

pub use adapter::{Adapter, AdapterSettings, Factors, Target};
pub use catalog::Catalog;
pub use checkpoint::Checkpoint;
pub use fault::Fault;
pub use formats::Quantizer;
pub use frozen::Frozen;
pub use layout::{Format, Layout};
pub use place::Place;
pub use progress::{byte_progress, human_bytes};
pub use shards::StoredTensor;
pub use source::Source;
pub use spec::{Quantization, Role, Schema, Storage, TensorSpec};
pub use tensor_file::{Array, TensorFile};
pub use weight::LogicalWeight;
