//! From a data file to packed batches: records, conversations, the chat template, images, labels and packing.
//!
//! This crate knows no model and no device. A family gives it an [`ImageProcessor`].

pub mod answer;
mod batch;
mod columns;
mod conversation;
mod dataset;
#[doc(hidden)]
pub mod fuzzing;
pub mod image;
mod isolation;
mod layout;
mod limits;
mod panics;
mod processor;
mod prompt;
pub mod random;
mod records;
mod spill_file;
mod template;
pub mod text;
mod texts;
mod tokenized;
mod tokenizer;
mod value;

pub use batch::{MicroBatch, PlacedTile, Sequence};
pub use dataset::{Dataset, Digests, Example, Faults, ReadOptions};
pub use image::{ImageFile, ImageProcessor, Piece, SizeLimit, Tile};
pub use layout::IMAGE_MARKER;
pub use processor::Processor;
pub use prompt::Question;
pub use records::Split;
pub use template::{TemplateSettings, chat_templates};
pub use texts::Request;
pub use tokenizer::{TokenizerClass, TokenizerSpec};
