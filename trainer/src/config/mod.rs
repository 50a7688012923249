//! The user's config: its keys, and how they are read and checked.

mod keys;
mod load;
mod rules;
mod sections;
mod values;
mod write;

pub(crate) use keys::{Kind, Scope};
pub use load::Config;
pub(crate) use sections::{
    DataSettings, GenerateSettings, LoraSettings, ModelSettings, Settings, TrainSettings, in_message,
};
pub(crate) use values::{Device, OneOrMany, Parallel, Precision, Quantize, Schedule, SchemaSource, Select, When};
pub(crate) use write::as_toml;
