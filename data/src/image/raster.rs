//! JPEG, PNG, WebP and BMP, and the limits and final steps that all formats share.

use std::io::Cursor;
use std::sync::{Condvar, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage};

use crate::limits::{PAGES, PIXELS};

pub(super) const DAMAGED: &str = "the file is cut short or damaged; copy or save it again";

pub(super) fn decode(bytes: &[u8], format: ImageFormat) -> Result<RgbImage> {
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder().context(DAMAGED)?;
    let _permit = PixelPermit::acquire(decoder.dimensions())?;
    // The JPEG and WebP decoders accept a truncated file, and make up the missing pixels.
    let is_whole = match format {
        ImageFormat::Jpeg => jpeg_is_whole(bytes),
        ImageFormat::WebP => {
            bytes[4..].first_chunk().is_some_and(|&size| u32::from_le_bytes(size) as usize + 7 <= bytes.len())
        }
        _ => true,
    };
    ensure!(is_whole, DAMAGED);
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok(upright_on_white(DynamicImage::from_decoder(decoder).context(DAMAGED)?, orientation))
}

pub(super) fn upright_on_white(mut image: DynamicImage, orientation: Orientation) -> RgbImage {
    image.apply_orientation(orientation);
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    })
}

/// Walks the markers to the end-of-image one. Segments are skipped whole, since a thumbnail has an end marker too.
fn jpeg_is_whole(mut bytes: &[u8]) -> bool {
    while let Some(at) = bytes.iter().position(|&byte| byte == 0xff) {
        let skipped = match bytes[at + 1..] {
            [0xd9, ..] => return true,
            // Stuffing, padding, restarts and the start of the image have no length.
            [0x00 | 0x01 | 0xd0..=0xd8 | 0xff, ..] => 1,
            [_, high, low, ..] => 2 + usize::from(u16::from_be_bytes([high, low])),
            _ => return false,
        };
        bytes = bytes.get(at + skipped..).unwrap_or_default();
    }
    false
}

pub(super) fn check_pages(count: usize) -> Result<()> {
    ensure!(count <= PAGES, "it has more than the limit of {PAGES} pages; split it");
    Ok(())
}

pub(super) fn check_pixels((width, height): (u32, u32)) -> Result<u64> {
    let pixels = u64::from(width) * u64::from(height);
    let limit = PIXELS / 1_000_000;
    ensure!(pixels > 0, "it has no pixels");
    ensure!(pixels <= PIXELS, "at {width} x {height} it is over the limit of {limit} million pixels; scale it down");
    Ok(pixels)
}

/// A semaphore permit. All threads together decode at most [`PIXELS`] at a time, so more cores need no more memory.
pub(super) struct PixelPermit(u64);

static FREE_PIXELS: Mutex<u64> = Mutex::new(PIXELS);
static FREED: Condvar = Condvar::new();

impl PixelPermit {
    pub(super) fn acquire(size: (u32, u32)) -> Result<Self> {
        let pixels = check_pixels(size)?;
        let free = FREE_PIXELS.lock().unwrap_or_else(PoisonError::into_inner);
        *FREED.wait_while(free, |free| *free < pixels).unwrap_or_else(PoisonError::into_inner) -= pixels;
        Ok(Self(pixels))
    }
}

impl Drop for PixelPermit {
    fn drop(&mut self) {
        *FREE_PIXELS.lock().unwrap_or_else(PoisonError::into_inner) += self.0;
        FREED.notify_all();
    }
}
