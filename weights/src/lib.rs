//! Checkpoints on disk: finding a model, reading its shards into run-time layouts, and reading and merging adapters.
//!
//! From the bottom up, each module building only on those before it:
//!
//! - `display`, `files`, `staging` and `tensors` read and write files, and know nothing of models.
//! - `names`, `layout` and `schema` say what a model's tensors are called, and how they are held in memory.
//! - `frozen` is a weight as the kernels read it. `weight` is one as it is stored, which a reader in `formats` finds.
//! - `catalog` has all the weights of a folder, and `checkpoint` the same once they match a model's schema.
//! - `hub` downloads, and `source` turns a model's id into a folder.
//! - `adapter` reads and writes LoRA adapters, and `export` merges and converts them.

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
mod schema;
mod source;
mod staging;
mod tensors;
mod weight;

pub use adapter::{Adapter, AdapterSettings, Factors, Target};
pub use catalog::{Catalog, Fault, Packaging};
pub use checkpoint::Checkpoint;
pub use display::{OF_THIS_MACHINE, byte_progress, human_bytes};
pub use formats::Quantizer;
pub use frozen::Frozen;
pub use hub::tls_config;
pub use layout::{Format, Layout, Storage};
pub use names::{Place, WRAPPED, is_vision, short_target_name, transformers_name};
pub use schema::{Quantization, Role, Schema, TensorSpec};
pub use source::Source;
pub use staging::Staging;
pub use tensors::{Array, StoredTensor, TensorFile};
pub use weight::LogicalWeight;
