//! A TIFF's pages, with the kinds that scanners write and the `image` crate does not read.

use std::io::Cursor;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use hayro_ccitt::{DecodeSettings, DecoderContext, EncodingMode};
use image::codecs::tiff::TiffDecoder;
use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, ImageDecoder, Limits, Rgb, RgbImage, Rgba, RgbaImage};
use tiff::ColorType;
use tiff::decoder::Decoder;
use tiff::tags::Tag;

use super::raster::{DAMAGED, PixelPermit, check_pages, upright_on_white};

const T4_OPTIONS: Tag = Tag::Unknown(292);

// Values of the photometric interpretation.
const WHITE_IS_ZERO: u8 = 0;
const BLACK_IS_ZERO: u8 = 1;
const PALETTE: u8 = 3;

/// The decoders read only a file's first page, and no palette. So `bytes` is patched for each page: the header points
/// to that page, and a palette image is relabelled as grey, which makes the decoder return its indices.
pub(crate) struct Tiff {
    bytes: Vec<u8>,
    /// The offset of each page's image file directory, which holds its tags.
    directories: Vec<u64>,
}

/// The tags that decide how a page is read.
struct Page {
    size: (u32, u32),
    photometric: u8,
    fax: Option<DecodeSettings>,
    strips: Vec<Range<usize>>,
    has_reversed_bits: bool,
    /// All reds, then all greens, then all blues.
    palette: Option<Vec<u16>>,
    is_premultiplied: bool,
    orientation: Orientation,
}

impl Tiff {
    pub(super) fn open(bytes: Vec<u8>) -> Result<Self> {
        let mut decoder = Decoder::new(Cursor::new(&bytes)).context(DAMAGED)?;
        let mut directories = Vec::new();
        for count in 1.. {
            check_pages(count)?;
            // Bit 0 marks a thumbnail and bit 2 a mask. Neither is a page.
            let kind: u32 = decoder.find_tag_unsigned(Tag::NewSubfileType).context(DAMAGED)?.unwrap_or(0);
            if kind & 0b101 == 0 {
                directories.push(decoder.ifd_pointer().context(DAMAGED)?.0);
            }
            if !decoder.more_images() {
                break;
            }
            decoder.next_image().context(DAMAGED)?;
        }
        ensure!(!directories.is_empty(), "it has only a thumbnail, as a camera's raw file does; convert it to JPEG");
        Ok(Self { bytes, directories })
    }

    pub(super) fn pages(&self) -> usize {
        self.directories.len()
    }

    /// Decoding patches the page's bytes, so each page can be decoded only once.
    pub(super) fn page(&mut self, index: usize) -> Result<RgbImage> {
        let directory = *self.directories.get(index).context(DAMAGED)?;
        self.point_header_to(directory);
        let page = Page::read(&mut self.decoder()?).context(DAMAGED)?;
        let _permit = PixelPermit::acquire(page.size)?;
        ensure!(page.strips.iter().all(|strip| strip.end <= self.bytes.len()), DAMAGED);
        ensure!(page.strips.iter().map(Range::len).sum::<usize>() <= self.bytes.len(), DAMAGED);
        for strip in page.strips.iter().filter(|_| page.has_reversed_bits) {
            self.bytes[strip.clone()].iter_mut().for_each(|byte| *byte = byte.reverse_bits());
        }
        if page.palette.is_some() {
            self.relabel_palette_as_grey(directory).context(DAMAGED)?;
        }
        let mut image = match page.fax {
            Some(settings) => self.decode_fax(&page, settings)?.into(),
            None => self.decode(&page).context("this TIFF is damaged or of a rare kind; save it as PNG")?,
        };
        if page.is_premultiplied && image.color().has_alpha() {
            let colors = image.into_rgba8();
            let on_white = |Rgba([red, green, blue, alpha]): Rgba<u8>| {
                [red, green, blue].map(|channel| channel.saturating_add(!alpha))
            };
            image = RgbImage::from_fn(colors.width(), colors.height(), |x, y| Rgb(on_white(colors[(x, y)]))).into();
        }
        Ok(upright_on_white(image, page.orientation))
    }

    fn decoder(&self) -> Result<Decoder<Cursor<&[u8]>>> {
        Decoder::new(Cursor::new(&self.bytes[..])).context(DAMAGED)
    }

    /// The size of an offset: 8 in a BigTIFF, whose magic number is 43, and otherwise 4.
    fn offset_bytes(&self) -> usize {
        if self.bytes[2..4].contains(&43) { 8 } else { 4 }
    }

    /// The first `length` bytes of `number`, in the file's byte order.
    fn encoded(&self, number: u64, length: usize) -> Vec<u8> {
        if self.bytes[0] == b'I' {
            number.to_le_bytes()[..length].into()
        } else {
            number.to_be_bytes()[8 - length..].into()
        }
    }

    fn point_header_to(&mut self, directory: u64) {
        let width = self.offset_bytes();
        let pointer = self.encoded(directory, width);
        self.bytes[width..2 * width].copy_from_slice(&pointer);
    }

    /// A directory is a count and entries. An entry is a tag and a type, of two bytes each, a count and a value.
    fn relabel_palette_as_grey(&mut self, directory: u64) -> Option<()> {
        let width = self.offset_bytes();
        let tag = self.encoded(Tag::PhotometricInterpretation.to_u16().into(), 2);
        let entries = self.bytes.get_mut(directory as usize + if width == 8 { 8 } else { 2 }..)?;
        let entry = entries.chunks_exact_mut(4 + 2 * width).find(|entry| entry.starts_with(&tag))?;
        *entry[4 + width..].iter_mut().find(|byte| **byte == PALETTE)? = BLACK_IS_ZERO;
        Some(())
    }

    fn decode_fax(&self, page: &Page, settings: DecodeSettings) -> Result<GrayImage> {
        let (width, height) = page.size;
        let white = if page.photometric == WHITE_IS_ZERO { 255 } else { 0 };
        let mut rows = FaxRows { pixels: Vec::new(), width: width as usize, missing: 0, white };
        let mut left = height;
        for strip in &page.strips {
            let count = settings.rows.min(left);
            left -= count;
            rows.missing = count;
            let mut context = DecoderContext::new(DecodeSettings { rows: count, ..settings });
            let outcome = hayro_ccitt::decode(&self.bytes[strip.clone()], &mut rows, &mut context);
            ensure!(outcome.is_ok() && rows.missing == 0, DAMAGED);
        }
        GrayImage::from_raw(width, height, rows.pixels).context(DAMAGED)
    }

    fn decode(&self, page: &Page) -> Result<DynamicImage> {
        let mut decoder = self.decoder()?;
        ensure!(decoder.dimensions()? == page.size, "its strips overlap its tags");
        let color = decoder.colortype()?;
        let is_rare = matches!(color, ColorType::Gray(2 | 4) | ColorType::YCbCr(8) | ColorType::Multiband { .. });
        if !is_rare && page.palette.is_none() {
            let mut decoder = TiffDecoder::new(Cursor::new(&self.bytes))?;
            let mut limits = Limits::default();
            limits.max_alloc = limits.max_alloc.map(|limit| limit + 2 * decoder.total_bytes());
            decoder.set_limits(limits)?;
            return Ok(DynamicImage::from_decoder(decoder)?);
        }
        let bits = usize::from(color.bit_depth());
        let channels = usize::from(color.num_samples());
        let layout = decoder.image_buffer_layout()?;
        let is_known = channels <= 2 || color == ColorType::YCbCr(8);
        ensure!(is_known && [1, 2, 4, 8].contains(&bits) && layout.planes == 1, "its pixels are {color:?}");
        let mut samples = vec![0; layout.complete_len];
        let (width, height) = page.size;
        decoder.read_image_bytes(&mut samples)?;

        let stride = layout.row_stride.context(DAMAGED)?.get();
        let max_sample = (1 << bits) - 1;
        ensure!(
            page.palette.as_ref().is_none_or(|palette| palette.len() == 3 << bits),
            "its palette has the wrong length"
        );
        let pixel = |x: u32, y: u32| {
            let sample = |channel: usize| {
                let bit = (x as usize * channels + channel) * bits;
                usize::from(samples[y as usize * stride + bit / 8] >> (8 - bits - bit % 8)) & max_sample
            };
            let level = |channel| (sample(channel) * 255 / max_sample) as u8;
            let [red, green, blue] = match &page.palette {
                Some(palette) => [0, 1, 2].map(|channel| (palette[(channel << bits) + sample(0)] >> 8) as u8),
                None if channels == 3 => from_ycbcr([0, 1, 2].map(level)),
                None => [level(0); 3],
            };
            Rgba([red, green, blue, if channels == 2 { level(1) } else { 255 }])
        };
        Ok(RgbaImage::from_fn(width, height, pixel).into())
    }
}

impl Page {
    fn read(decoder: &mut Decoder<Cursor<&[u8]>>) -> Result<Self> {
        let size = decoder.dimensions()?;
        let mut list = |tag| decoder.find_tag_unsigned_vec::<u64>(tag).map(Option::unwrap_or_default);
        let strips = list(Tag::StripOffsets)?.into_iter().zip(list(Tag::StripByteCounts)?);
        let strips =
            Vec::from_iter(strips.map(|(start, length)| start as usize..start.saturating_add(length) as usize));
        let mut number = |tag, default| list(tag).map(|numbers| numbers.first().copied().unwrap_or(default));
        let compression = number(Tag::Compression, 1)?;
        let photometric = number(Tag::PhotometricInterpretation, 0)? as u8;
        let encoding = match compression {
            3 if number(T4_OPTIONS, 0)? & 1 == 1 => Some(EncodingMode::Group3_2D),
            2 | 3 => Some(EncodingMode::Group3_1D),
            4 => Some(EncodingMode::Group4),
            _ => None,
        };
        let rows = number(Tag::RowsPerStrip, u64::MAX)?.min(size.1.into()) as u32;
        // Not strict: a received fax may have a bad line, which should not fail the page.
        let fax = encoding.filter(|_| !strips.is_empty() && photometric != PALETTE).map(|encoding| DecodeSettings {
            columns: size.0,
            rows,
            end_of_block: true,
            end_of_line: compression == 3,
            rows_are_byte_aligned: compression == 2,
            encoding,
            strict: false,
        });
        Ok(Self {
            size,
            photometric,
            fax,
            strips,
            // `FillOrder` does not apply to JPEG data, which is compression 7.
            has_reversed_bits: number(Tag::FillOrder, 1)? == 2 && compression != 7,
            is_premultiplied: number(Tag::ExtraSamples, 0)? == 1,
            orientation: Orientation::from_exif(number(Tag::Orientation, 1)? as u8)
                .unwrap_or(Orientation::NoTransforms),
            palette: (photometric == PALETTE).then(|| decoder.get_tag_u16_vec(Tag::ColorMap)).transpose()?,
        })
    }
}

/// Converts YCbCr to RGB with JPEG's coefficients.
fn from_ycbcr(levels: [u8; 3]) -> [u8; 3] {
    let [luma, blue, red] = levels.map(f32::from);
    let blue = blue - 128.0;
    let red = red - 128.0;
    [1.402 * red, -0.344136 * blue - 0.714136 * red, 1.772 * blue].map(|chroma| (luma + chroma).round() as u8)
}

struct FaxRows {
    pixels: Vec<u8>,
    width: usize,
    /// The rows that the strip still lacks.
    missing: u32,
    /// The grey level of a white run.
    white: u8,
}

impl hayro_ccitt::Decoder for FaxRows {
    fn push_row(&mut self, changes: &[u32]) {
        let Some(missing) = self.missing.checked_sub(1) else { return };
        let start = self.pixels.len();
        let mut level = self.white;
        for end in changes.iter().map(|&end| self.width.min(end as usize)).chain([self.width]) {
            self.pixels.resize(start + end, level);
            level = !level;
        }
        self.missing = missing;
    }
}
