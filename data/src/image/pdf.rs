//! A PDF's pages, drawn by hayro.

use std::io::{self, Read};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::read::ZlibDecoder;
use hayro::hayro_interpret::{InterpreterSettings, InterpreterWarning};
use hayro::hayro_syntax::object::{Object, Stream};
use hayro::hayro_syntax::{self, Filter, LoadPdfError};
use hayro::vello_cpu::color::palette::css::WHITE;
use hayro::{PixmapSettings, RenderCache, RenderSettings};
use image::RgbImage;

use super::document::check_pages;
use super::pdf_losses::{Substitutes, check_annotations};
use super::raster::{DAMAGED, Room, check_pixels};
use crate::limits::{MIB, STREAM_BYTES};

const DOTS_PER_POINT: f32 = 200.0 / 72.0;
/// A poster, or a photo that was wrapped at a pixel for each point, is drawn at a lower resolution.
const PAGE_PIXELS: f32 = 16e6;
const PAGE_SIDE: f32 = 16384.0;

pub(crate) struct Pdf(hayro_syntax::Pdf);

impl Pdf {
    pub(super) fn open(bytes: Vec<u8>) -> Result<Self> {
        // hayro would draw what it can still find.
        let mut end = bytes.windows(5).rev().skip_while(|window| window[4] == 0).take(2048);
        ensure!(end.any(|window| window == b"%%EOF"), DAMAGED);
        let pdf = hayro_syntax::Pdf::new(bytes).map_err(|error| match error {
            LoadPdfError::Decryption(_) => anyhow!("the PDF needs a password; save a copy without one"),
            LoadPdfError::Invalid => anyhow!(DAMAGED),
        })?;
        check_pages(pdf.pages().len())?;
        for object in pdf.objects() {
            if let Object::Stream(stream) = object {
                check_stream(&stream)?;
            }
        }
        Ok(Self(pdf))
    }

    pub(super) fn pages(&self) -> usize {
        self.0.pages().len()
    }

    pub(super) fn page(&self, index: usize) -> Result<RgbImage> {
        let page = self.0.pages().get(index).context(DAMAGED)?;
        let (width, height) = page.render_dimensions();
        let scale = DOTS_PER_POINT.min((PAGE_PIXELS / width / height).sqrt()).min(PAGE_SIDE / width.max(height));
        let [columns, rows] = [width, height].map(|side| (side * scale).round().max(1.0));
        let _room = Room::reserve((columns as u32, rows as u32))?;

        check_annotations(page)?;
        let substitutes = Substitutes::default();
        let missing = Arc::new(OnceLock::new());
        let noted = missing.clone();
        let warning_sink = Arc::new(move |warning| match warning {
            InterpreterWarning::UnsupportedFont => _ = noted.set("a font"),
            InterpreterWarning::ImageDecodeFailure => _ = noted.set("an image"),
            _ => {}
        });
        // hayro rounds the size down, so a product that falls a hair short would lose a pixel.
        let (x_scale, y_scale) = ((columns + 0.01) / width, (rows + 0.01) / height);
        let pixmap = hayro::render(
            page,
            &RenderCache::new(),
            &InterpreterSettings { warning_sink, ..substitutes.noting() },
            &RenderSettings::default(),
            &PixmapSettings { x_scale, y_scale, bg_color: WHITE },
        );
        if let Some(part) = missing.get() {
            bail!("{part} in the PDF cannot be drawn; save its pages as images");
        }
        substitutes.check(page)?;
        let (size, pixels) = ((pixmap.width().into(), pixmap.height().into()), pixmap.data().iter());
        check_pixels(size)?;
        RgbImage::from_raw(size.0, size.1, pixels.flat_map(|pixel| [pixel.r, pixel.g, pixel.b]).collect())
            .context(DAMAGED)
    }
}

/// hayro unpacks a stream whole, so its size is counted first.
fn check_stream(stream: &Stream) -> Result<()> {
    let side = |key: &str| stream.dict().get::<u32>(key.as_bytes()).filter(|&side| side > 0);
    let pixels = side("Width").zip(side("Height")).map(check_pixels).transpose().context("an image in the PDF")?;
    // Up to four channels of 16 bits.
    let most = STREAM_BYTES as u64 + 8 * pixels.unwrap_or(0);
    let packed = stream.raw_data();
    // Deflate packs by at most 1,032 to 1.
    let layers = stream.filters().iter().take_while(|filter| matches!(filter, Filter::FlateDecode)).take(8).count();
    if layers == 0 || (layers == 1 && packed.len() as u64 * 1032 <= most) {
        return Ok(());
    }
    let unpacked =
        (0..layers).fold(Box::new(&packed[..]) as Box<dyn Read>, |inner, _| Box::new(ZlibDecoder::new(inner)));
    let length = io::copy(&mut unpacked.take(most + 1), &mut io::sink()).unwrap_or(0);
    ensure!(length <= most, "a part of the PDF unpacks to more than the limit of {} MiB", STREAM_BYTES / MIB);
    Ok(())
}
