//! HEIC, as phones save photos. Only the primary image is read: the others are its thumbnail, depth or gain map.

use anyhow::{Context as _, Result, anyhow};
use heic_rs::context::Context;
use heic_rs::hevc::{self, Frame};
use heic_rs::{ChromaFormat, Error, Image, MatrixCoefficients, Nclx, PixelLayout, Range, color, grid, transform};
use image::{RgbImage, RgbaImage};

use super::raster::{CONVERT, DAMAGED, PixelPermit, on_white};
use crate::isolation;
use crate::limits::{PIXELS, TIME_PER_MEGAPIXEL};

/// For a file that states no coding of its colours, as an iPhone's does not. The format prescribes this one, but
/// `heic_rs::decode` assumes the limited range, which would turn faint print white.
const DEFAULT_COLORS: Nclx =
    Nclx { primaries: 1, transfer: 13, matrix: MatrixCoefficients::Bt601, matrix_code: 6, range: Range::Full };

/// Decodes the image in a child process, since a tile may be far larger than the file says, and returns its size.
pub(super) fn check(bytes: &[u8]) -> Result<[u32; 2]> {
    let (width, height) = coded_size(bytes)?;
    let _permit = PixelPermit::acquire((width, height))?;
    isolation::run(bytes.len(), CONVERT, |cpu_limit| {
        cpu_limit.extend(TIME_PER_MEGAPIXEL * (width * height).div_ceil(1_000_000));
        let image = primary_image(bytes).map_err(explain)?;
        Ok([image.width, image.height])
    })
}

pub(super) fn decode(bytes: &[u8]) -> Result<RgbImage> {
    let _permit = PixelPermit::acquire(coded_size(bytes)?)?;
    let Image { data, width, height, layout } = primary_image(bytes).map_err(explain)?;
    if layout.has_alpha() {
        return Ok(on_white(RgbaImage::from_raw(width, height, data).context(DAMAGED)?.into()));
    }
    RgbImage::from_raw(width, height, data).context(DAMAGED)
}

fn coded_size(bytes: &[u8]) -> Result<(u32, u32)> {
    heic_rs::probe(bytes).map(|info| (info.coded_width, info.coded_height)).map_err(explain)
}

/// Cropped and turned as the container says. EXIF's orientation only repeats that.
fn primary_image(bytes: &[u8]) -> heic_rs::Result<Image> {
    let file = Context::open(bytes)?;
    let item = file.meta.primary;
    let properties = file.props(item)?;
    // A grid may leave the coding of its colours to its tiles.
    let first_tile = file.grid(item)?.and_then(|(_, tiles)| tiles.first().copied()).unwrap_or(item);
    let colors = properties.nclx.or(file.props(first_tile)?.nclx).unwrap_or(DEFAULT_COLORS);
    let alpha = file.alpha_item(item)?.map(|alpha| planes(&file, alpha)).transpose()?;
    let layout = if alpha.is_some() { PixelLayout::Rgba8 } else { PixelLayout::Rgb8 };
    let image = color::convert(&planes(&file, item)?, alpha.as_ref(), colors, layout, PIXELS, None)?;
    transform::apply_all(image, &properties.transforms)
}

/// The luma and chroma of an item, which is one picture or a grid of them.
fn planes(file: &Context, item: u32) -> heic_rs::Result<Frame> {
    let picture = |item| {
        let config = file.props(item)?.hvcc.ok_or(Error::Unsupported("a codec other than HEVC"))?;
        let parameters = config.parameter_sets();
        // heic-rs decodes the other formats to wrong colours, at times without an error. Phones do not write them.
        if !matches!(hevc::probe(&parameters)?.chroma, ChromaFormat::Yuv420 | ChromaFormat::Monochrome) {
            return Err(Error::Unsupported("its chroma is 4:2:2 or 4:4:4"));
        }
        let frame = hevc::decode_still(&parameters, &config.split_nals(&file.item_data(item)?)?)?;
        frame.validate().map(|()| frame)
    };
    let Some((layout, tiles)) = file.grid(item)? else { return picture(item) };
    grid::compose(&layout, &tiles.into_iter().map(picture).collect::<heic_rs::Result<Vec<_>>>()?, PIXELS)
}

fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::Unsupported(what) => anyhow!("vlft cannot read this HEIC ({what}); {CONVERT}"),
        other => anyhow!("{other}").context(DAMAGED),
    }
}
