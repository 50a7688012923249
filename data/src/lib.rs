//! From a data file to packed batches. A record passes through these modules in order:
//!
//! | Module | Makes |
//! | --- | --- |
//! | `records` | A `Value` for each record of a file. A new file format goes here |
//! | `layout` | A `Conversation` from a record. A new layout of records goes here |
//! | `processor` | An [`Example`]'s tokens and labels from a conversation, with the chat template and the tokenizer |
//! | `dataset` | A checked [`Dataset`] of examples, and its held-out split |
//! | `batch` | [`MicroBatch`]es of packed sequences |
//!
//! A [`Document`] is a question without its answer, and a [`SheetLayout`] turns answers back into records.
//!
//! This crate knows no model family and no device. A family gives it an [`ImageProcessor`], a [`TokenizerSpec`]
//! and its [`Grounding`].

pub mod answer;
mod batch;
mod columns;
mod conversation;
mod dataset;
mod document;
mod example;
#[doc(hidden)]
pub mod fuzzing;
mod grounding;
pub mod image;
mod image_budget;
mod isolation;
mod layout;
mod limits;
mod options;
mod panics;
mod processor;
pub mod random;
mod reasoning;
mod records;
mod sheet;
mod spill_file;
mod template;
pub mod text;
pub mod text_formula;
mod tokenizer;
mod value;

pub use batch::{MicroBatch, PlacedTile, Sequence};
pub use conversation::{IMAGE_MARKER, Role};
pub use dataset::{Dataset, Description, Digests, Documents, Faults, Survey};
pub use document::{ChatMessage, ChatPart, Document};
pub use example::Example;
pub use grounding::{Coordinates, Grounding};
pub use image::{ImageFile, ImageProcessor, Piece, SizeLimit, Tile, Variant};
pub use image_budget::{ImageBudget, OwnImageSizes, images_key};
pub use options::{ReadOptions, Request};
pub use processor::{Processor, Question};
pub use reasoning::ReasoningTags;
pub use records::Split;
pub use sheet::SheetLayout;
pub use template::{TemplateSettings, chat_templates};
pub use tokenizer::{TokenizerClass, TokenizerSpec};
