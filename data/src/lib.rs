//! From a data file to packed batches: records, conversations, the chat template, images, labels and packing.
//!
//! This crate knows no model and no device. A family gives it an [`ImageProcessor`].

pub mod answer;
mod batch;
mod conversation;
mod dataset;
mod faults;
mod foreign;
#[doc(hidden)]
pub mod fuzzing;
pub mod image;
mod isolation;
mod labels;
mod layout;
mod limits;
mod processor;
mod prompt;
pub mod random;
mod reading;
mod records;
mod spill_file;
mod split;
mod template;
pub mod text;
mod texts;
mod tokenized;
mod tokenizer;
mod value;

pub use batch::{MicroBatch, PlacedTile, Sequence};
pub use dataset::{Dataset, Example};
pub use faults::Faults;
pub use image::{ImageFile, ImageProcessor, Piece, SizeLimit, Tile};
pub use layout::IMAGE_MARKER;
pub use processor::Processor;
pub use prompt::Question;
pub use reading::ReadOptions;
pub use records::Split;
pub use split::Digests;
pub use template::{TemplateSettings, chat_templates};
pub use texts::Request;
pub use tokenizer::{TokenizerClass, TokenizerSpec};
