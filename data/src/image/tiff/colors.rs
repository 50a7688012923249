//! From a page's samples to its colours.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use image::codecs::tiff::TiffDecoder;
use image::{DynamicImage, ImageDecoder, Limits, Rgb, RgbImage, Rgba, RgbaImage};
use tiff::ColorType;
use tiff::tags::{CompressionMethod, PhotometricInterpretation as Photometric, SampleFormat, Tag};

use super::page::{Decoder, Page, numbers};

/// CMYK and alpha.
const MOST_CHANNELS: usize = 5;

/// Whether the `image` crate reads the page, and reads it right.
pub(super) fn is_common(page: &Page, decoder: &mut Decoder) -> bool {
    let color = decoder.colortype();
    let is_known =
        matches!(color, Ok(ColorType::Gray(1 | 8 | 16) | ColorType::RGB(_) | ColorType::RGBA(_) | ColorType::CMYK(_)));
    is_known && !page.is_planar && page.extra_channel != Some(0)
}

pub(super) fn decode_common(file: &[u8]) -> Result<DynamicImage> {
    let mut decoder = TiffDecoder::new(Cursor::new(file))?;
    let mut limits = Limits::default();
    limits.max_alloc = limits.max_alloc.map(|limit| limit + 2 * decoder.total_bytes());
    decoder.set_limits(limits)?;
    Ok(DynamicImage::from_decoder(decoder)?)
}

/// Decodes any other page. It must have been relabelled as grey, which makes `decoder` return its samples as they are.
pub(super) fn decode_relabelled(page: &Page, decoder: &mut Decoder) -> Result<RgbaImage> {
    let colors = match page.photometric {
        Photometric::WhiteIsZero | Photometric::BlackIsZero | Photometric::RGBPalette => 1,
        Photometric::RGB | Photometric::YCbCr => 3,
        Photometric::CMYK => 4,
        other => bail!("its colours are {other:?}"),
    };
    let is_subsampled = page.photometric == Photometric::YCbCr && page.subsampling != [1, 1];
    ensure!(!is_subsampled || page.compression == CompressionMethod::ModernJPEG, "its colours are subsampled YCbCr");
    let samples = Samples::read(page, decoder, colors)?;
    // All reds, then all greens, then all blues.
    let palette = numbers(decoder, Tag::ColorMap)?;
    let is_indexed = page.photometric == Photometric::RGBPalette;
    ensure!(!is_indexed || palette.len() == 3 << samples.bits, "its palette has the wrong length");
    let has_alpha = samples.channels > colors && page.extra_channel != Some(0);
    let pixel = |x, y| {
        let level = |channel| samples.level(x, y, channel);
        let [red, green, blue] = match page.photometric {
            Photometric::RGB => [0, 1, 2].map(level),
            Photometric::YCbCr => from_ycbcr([0, 1, 2].map(level)),
            Photometric::CMYK => [0, 1, 2]
                .map(|ink| (u32::from(!level(ink)) * u32::from(!level(3)) + 127) / 255)
                .map(|light| light as u8),
            Photometric::RGBPalette => {
                [0, 1, 2].map(|channel| (palette[(channel << samples.bits) + samples.get(x, y, 0)] >> 8) as u8)
            }
            Photometric::WhiteIsZero => [!level(0); 3],
            _ => [level(0); 3],
        };
        Rgba([red, green, blue, if has_alpha { level(colors) } else { 255 }])
    };
    let (width, height) = decoder.dimensions()?;
    Ok(RgbaImage::from_fn(width, height, pixel))
}

pub(super) fn premultiplied_on_white(image: &RgbaImage) -> RgbImage {
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image[(x, y)].0;
        Rgb([red, green, blue].map(|channel| channel.saturating_add(!alpha)))
    })
}

struct Samples {
    bytes: Vec<u8>,
    bits: usize,
    channels: usize,
    /// The bits from one pixel, row and channel to the next.
    strides: [usize; 3],
}

impl Samples {
    fn read(page: &Page, decoder: &mut Decoder, least_channels: usize) -> Result<Self> {
        let color = decoder.colortype()?;
        let bits = usize::from(color.bit_depth());
        let channels = usize::from(color.num_samples());
        ensure!((least_channels..=MOST_CHANNELS).contains(&channels), "it has {channels} channels");
        ensure!([1, 2, 4, 8, 16].contains(&bits), "its samples have {bits} bits");
        let layout = decoder.image_buffer_layout()?;
        ensure!(layout.sample_format == SampleFormat::Uint, "its samples are {:?}", layout.sample_format);
        let mut bytes = vec![0; layout.complete_len];
        decoder.read_image_bytes(&mut bytes)?;
        let (row, plane) = layout.row_stride.zip(layout.plane_stride).context("it has no pixels")?;
        let [pixel, channel] = if page.is_planar { [bits, 8 * plane.get()] } else { [channels * bits, bits] };
        Ok(Self { bytes, bits, channels, strides: [pixel, 8 * row.get(), channel] })
    }

    fn get(&self, x: u32, y: u32, channel: usize) -> usize {
        let bit = x as usize * self.strides[0] + y as usize * self.strides[1] + channel * self.strides[2];
        match self.bits {
            16 => u16::from_ne_bytes([self.bytes[bit / 8], self.bytes[bit / 8 + 1]]).into(),
            bits => usize::from(self.bytes[bit / 8] >> (8 - bits - bit % 8)) & ((1 << bits) - 1),
        }
    }

    /// The sample, scaled to a byte.
    fn level(&self, x: u32, y: u32, channel: usize) -> u8 {
        let sample = self.get(x, y, channel);
        match self.bits {
            8 | 16 => (sample >> (self.bits - 8)) as u8,
            bits => (sample * 255 / ((1 << bits) - 1)) as u8,
        }
    }
}

/// Converts YCbCr to RGB with JPEG's coefficients.
fn from_ycbcr(levels: [u8; 3]) -> [u8; 3] {
    let [luma, blue, red] = levels.map(f32::from);
    let blue = blue - 128.0;
    let red = red - 128.0;
    [1.402 * red, -0.344136 * blue - 0.714136 * red, 1.772 * blue].map(|chroma| (luma + chroma).round() as u8)
}
