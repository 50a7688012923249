//! From a data file to packed batches: records, conversations, the chat template, images, labels and packing.
//!
//! This crate knows no model and no device. A family gives it an [`ImageProcessor`].

mod batch;
mod conversation;
mod dataset;
mod drafts;
mod foreign;
#[doc(hidden)]
pub mod fuzzing;
pub mod image;
mod layout;
mod limits;
mod processor;
mod prompt;
pub mod random;
mod reading;
mod records;
mod shelf;
mod template;
pub mod text;
mod tokenizer;
mod value;

pub use batch::{Batch, PlacedTile, Sequence};
pub use dataset::{Dataset, Example};
pub use image::{ImageFile, ImageProcessor, Piece, SizeLimit, Tile};
pub use processor::Processor;
pub use prompt::Question;
pub use reading::{Faults, ReadOptions};
pub use records::Split;
