//! The limits and final steps that all formats share.

use std::sync::{Condvar, Mutex, PoisonError};

use anyhow::{Result, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, Rgb, RgbImage};

use crate::limits::{PAGES, PIXELS};

pub(super) const DAMAGED: &str = "the file is cut short or damaged; copy or save it again";
/// The remedy for a sound file of a kind that is not read. The command leaves the file as it is.
pub(super) const CONVERT: &str =
    "convert it to PNG, such as with ImageMagick's `mogrify -colorspace sRGB -format png FILE`";

pub(super) fn upright(image: RgbImage, orientation: Orientation) -> RgbImage {
    let mut image = DynamicImage::from(image);
    image.apply_orientation(orientation);
    image.into_rgb8()
}

pub(super) fn on_white(image: DynamicImage) -> RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    })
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
