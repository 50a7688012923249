//! Merges adapters into checkpoints, and converts them between layouts. Both work from tensor names, so they also take
//! architectures that vlft does not train.

mod convert;
mod encode;
mod gguf;
mod layouts;
mod merge;
mod vllm;

pub use crate::adapter::stored::{AdapterLayout, LeftOut, Lora, Update};
pub use convert::{Conversion, Converted};
pub use gguf::{GGUF_ADAPTER, to_gguf};
pub use layouts::ModelLayout;
pub use merge::{ImageSize, InferenceFiles, Merge, MergeFormat, Merged, check_fit};
pub use vllm::{VllmFit, vllm_fit};
