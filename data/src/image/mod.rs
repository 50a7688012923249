//! Decoding images, and the trait and the building blocks of a family's image processor.

mod augment;
mod document;
mod file;
mod heic;
mod jpeg;
mod loader;
mod margins;
mod orientation;
mod pdf;
mod pdf_losses;
mod pixels;
mod png;
mod raster;
mod source;
mod tiff;

use anyhow::Result;
pub use image::RgbImage;

pub use augment::{MOST_VIEWS, Variant};
pub(crate) use document::Document;
pub use file::{ImageFile, Origin, is_image_file};
pub(crate) use loader::ImageLoader;
pub use margins::Crop;
pub use pixels::{Patches, PixelSettings, read_settings};
pub use source::locate;
pub(crate) use source::{Source, UPLOADS, has_image_extension};

/// One input of the vision tower: a whole image, or a crop of one.
pub struct Tile {
    /// Rows and columns of tokens.
    pub grid: [usize; 2],
    /// [patches, values in a patch]. The patches of one token are consecutive.
    pub patches: Vec<f32>,
}

/// In a sequence, an image expands to runs of image tokens, with text such as tile separators between them.
#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    /// Rows and columns of image tokens.
    Tile([usize; 2]),
}

/// How a family's image size is set.
#[derive(Clone, Copy)]
pub struct SizeLimit {
    /// The key in the config's `data` section.
    pub key: &'static str,
    /// What the number measures.
    pub unit: &'static str,
    pub default: u32,
    /// The smallest value that the model is made for.
    pub least: u32,
}

pub trait ImageProcessor: Send + Sync {
    fn size_limit(&self) -> SizeLimit;
    /// The next lower limit that is worth trying.
    fn smaller(&self, limit: u32) -> Option<u32>;
    /// The budget of tokens that `limit` stands for, where transformers' processor takes that in place of a size.
    fn soft_tokens(&self, _limit: u32) -> Option<u32> {
        None
    }
    /// The same, where it takes the most tokens of an image.
    fn most_tokens(&self, _limit: u32) -> Option<u32> {
        None
    }
    /// The pieces that an image of this width and height expands to, under the size `limit`.
    fn layout(&self, size: [u32; 2], limit: u32) -> Result<Vec<Piece>>;
    /// The image at the size at which the model sees it.
    fn resize(&self, image: &RgbImage, limit: u32) -> Result<RgbImage>;
    /// The pixels of each [`Piece::Tile`] of the layout, in order.
    fn tiles(&self, resized: &RgbImage) -> Result<Vec<Tile>>;
}
