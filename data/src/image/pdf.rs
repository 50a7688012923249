//! A PDF's pages, drawn by hayro.

use std::sync::{Arc, LazyLock, OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hayro::hayro_interpret::{InterpreterSettings, InterpreterWarning};
use hayro::hayro_syntax::object::Object;
use hayro::hayro_syntax::page::Page;
use hayro::hayro_syntax::{self, LoadPdfError};
use hayro::vello_cpu::color::palette::css::WHITE;
use hayro::{PixmapSettings, RenderCache, RenderSettings};
use image::RgbImage;
use regex::bytes::Regex;

use super::pdf_losses::{FallbackFonts, check_annotations};
use super::raster::{DAMAGED, PixelPermit, check_pages, check_pixels};
use crate::isolation;
use crate::limits::TIME_PER_PAGE;

const DOTS_PER_POINT: f32 = 200.0 / 72.0;
/// A page that would exceed these sizes, such as a poster, is drawn at a lower resolution.
const PAGE_PIXELS: f32 = 16e6;
const PAGE_SIDE: f32 = 16384.0;

pub(crate) struct Pdf(hayro_syntax::Pdf);

impl Pdf {
    pub(super) fn open(bytes: Vec<u8>) -> Result<Self> {
        Self::parse(without_tail(bytes)?)
    }

    fn parse(bytes: Arc<Vec<u8>>) -> Result<Self> {
        let pdf = hayro_syntax::Pdf::new(bytes).map_err(|error| match error {
            LoadPdfError::Decryption(_) => anyhow!("the PDF needs a password; save a copy without one"),
            LoadPdfError::Invalid => anyhow!(DAMAGED),
        })?;
        check_pages(pdf.pages().len())?;
        ensure!(!pdf.pages().is_empty(), "it has no pages");
        Ok(Self(pdf))
    }

    pub(super) fn pages(&self) -> usize {
        self.0.pages().len()
    }

    /// Draws each page in a child process, under its limits on memory and time, and returns the pages' sizes.
    pub(super) fn check(bytes: Vec<u8>) -> Result<Vec<[u32; 2]>> {
        let bytes = without_tail(bytes)?;
        isolation::run(bytes.len(), "print the PDF to a new one, or save its pages as images", |cpu_limit| {
            let pdf = Self::parse(bytes.clone())?;
            pdf.check_images()?;
            let size = |(page, number): (&Page, usize)| {
                cpu_limit.extend(TIME_PER_PAGE);
                let image = Self::draw(page);
                let image = if pdf.pages() > 1 { image.with_context(|| format!("page {number}")) } else { image };
                Ok(image?.dimensions().into())
            };
            pdf.0.pages().iter().zip(1..).map(size).collect::<Result<Vec<_>>>()
        })
    }

    fn check_images(&self) -> Result<()> {
        for stream in self.0.objects().into_iter().filter_map(Object::into_stream) {
            let side = |key: &str| stream.dict().get::<u32>(key.as_bytes()).filter(|&side| side > 0);
            side("Width").zip(side("Height")).map(check_pixels).transpose().context("an image in the PDF")?;
        }
        Ok(())
    }

    pub(super) fn page(&self, index: usize) -> Result<RgbImage> {
        let page = self.0.pages().get(index).context(DAMAGED)?;
        let _permit = PixelPermit::acquire(Self::size(page).map(|side| side as u32).into())?;
        Self::draw(page)
    }

    /// Width and height in pixels.
    fn size(page: &Page) -> [f32; 2] {
        let (width, height) = page.render_dimensions();
        let scale = DOTS_PER_POINT.min((PAGE_PIXELS / width / height).sqrt()).min(PAGE_SIDE / width.max(height));
        [width, height].map(|side| (side * scale).round().max(1.0))
    }

    fn draw(page: &Page) -> Result<RgbImage> {
        let (width, height) = page.render_dimensions();
        let [columns, rows] = Self::size(page);
        check_annotations(page)?;
        let fallback_fonts = FallbackFonts::default();
        let missing = Arc::new(OnceLock::new());
        let noted = missing.clone();
        let warning_sink = Arc::new(move |warning| match warning {
            InterpreterWarning::UnsupportedFont => _ = noted.set("a font"),
            InterpreterWarning::ImageDecodeFailure => _ = noted.set("an image"),
            _ => {}
        });
        // hayro rounds the size down, so a product that falls a hair short would lose a pixel.
        let x_scale = (columns + 0.01) / width;
        let y_scale = (rows + 0.01) / height;
        let pixmap = hayro::render(
            page,
            &RenderCache::new(),
            &InterpreterSettings { warning_sink, ..fallback_fonts.recording_settings() },
            &RenderSettings::default(),
            &PixmapSettings { x_scale, y_scale, bg_color: WHITE },
        );
        if let Some(part) = missing.get() {
            bail!("{part} in the PDF cannot be drawn; save its pages as images");
        }
        fallback_fonts.check(page)?;
        check_pixels((pixmap.width().into(), pixmap.height().into()))?;
        let pixels = pixmap.data().iter().flat_map(|pixel| [pixel.r, pixel.g, pixel.b]).collect();
        RgbImage::from_raw(pixmap.width().into(), pixmap.height().into(), pixels).context(DAMAGED)
    }
}

/// Drops what follows the last end marker, such as padding, or the web page that a server sent after the file.
///
/// hayro would draw a truncated file without an error. So there must be a marker, and no part of a PDF after it: that
/// would be a later revision or, in a linearized file, all but its first page.
fn without_tail(mut bytes: Vec<u8>) -> Result<Arc<Vec<u8>>> {
    const END: &[u8] = b"%%EOF";
    static PDF_SYNTAX: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?-u)\d\s+\d+\s+obj\b|\bend(obj|stream)\b|^\s*xref\b").expect("the pattern is valid")
    });
    let end = bytes.windows(END.len()).rposition(|window| window == END).context(DAMAGED)? + END.len();
    ensure!(!PDF_SYNTAX.is_match(&bytes[end..]), DAMAGED);
    bytes.truncate(end);
    Ok(Arc::new(bytes))
}
