//! Checkpoints on disk: finding a model, reading its shards into run-time formats, and PEFT adapters.

mod adapter;
mod checkpoint;
pub mod export;
pub mod files;
mod frozen;
mod hub;
mod progress;
mod quantize;
mod shards;
mod source;
mod spec;
mod staged;
mod tensor_file;

pub use adapter::{Adapter, AdapterSettings, Factors, Target};
pub use checkpoint::Checkpoint;
pub use frozen::Frozen;
pub use progress::{byte_progress, human_bytes};
pub use source::Source;
pub use spec::{Quantization, Role, Schema, Storage, TensorSpec};
pub use tensor_file::{Array, TensorFile};
