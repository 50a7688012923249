//! From a data file to packed batches: records, conversations, the chat template, images, labels and packing.
//!
//! This crate knows no model and no device. A family gives it an [`ImageProcessor`].

mod batch;
mod conversation;
mod dataset;
mod drafts;
pub mod image;
mod processor;
mod prompt;
pub mod random;
mod records;
mod template;
mod tokenizer;

pub use batch::{Batch, PlacedTile, Sequence};
pub use dataset::{Dataset, Example};
pub use image::{ImageFile, ImageProcessor, Piece, SizeLimit, Tile};
pub use processor::Processor;
pub use prompt::Question;
