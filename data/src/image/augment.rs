//! Varied copies of a document's image, as another scan of it might look. A copy has the same size and the whole page.

use anyhow::Result;
use fast_image_resize::FilterType;
use image::codecs::jpeg::JpegEncoder;
use image::{ImageFormat, Rgb, RgbImage, imageops};

use super::pixels::resized;
use crate::random;

/// In radians: two degrees.
const LARGEST_ANGLE: f32 = 0.035;
/// A long page turns less, so that it grows no wider than by this share.
const LARGEST_WIDENING: f32 = 0.04;
/// Of each side, beyond what the rotation needs. It makes the room for the shift.
const LARGEST_SHRINK: f32 = 0.08;
/// Of each side, in the first four views. That moves print by about half a token against the model's grid.
const VIEW_SHRINK: f32 = 0.06;
/// The image itself, and two sizes in each of four corners.
pub const MOST_VIEWS: u32 = 9;

/// Which form of an image the model sees. Copies and views are numbered from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Variant {
    #[default]
    Original,
    /// For training.
    Copy(u32),
    /// For a vote. It is only moved, and as sharp as the image.
    View(u32),
}

impl Variant {
    /// `image` has the size at which the model sees it, which blur and JPEG are measured for. `digest` is its file's.
    pub(crate) fn of(self, image: RgbImage, digest: &[u8]) -> Result<RgbImage> {
        match self {
            Self::Original => Ok(image),
            // Without the run's seed, so that runs can share the copies' features.
            Self::Copy(copy) => {
                varied(&image, digest.iter().fold(copy.into(), |key, &byte| random::hash(&[key, byte.into()])))
            }
            Self::View(view) => in_corner(&image, view - 1),
        }
    }
}

/// Shrinks the page into a corner, so that tiles and patches cut its print in other places.
fn in_corner(image: &RgbImage, number: u32) -> Result<RgbImage> {
    let (width, height) = image.dimensions();
    let room = [width, height].map(|length| (length as f32 * VIEW_SHRINK * (1 + number / 4) as f32) as u32);
    let [right, down] = [[0, 0], [1, 1], [1, 0], [0, 1]][number as usize % 4];
    let mut view = RgbImage::from_pixel(width, height, border_color(image));
    let page = resized(image, [width - room[0], height - room[1]], FilterType::Lanczos3)?;
    imageops::replace(&mut view, &page, (right * room[0]).into(), (down * room[1]).into());
    Ok(view)
}

/// The copy that `key` seeds.
fn varied(image: &RgbImage, key: u64) -> Result<RgbImage> {
    let draw = |purpose: &str| (random::uniform(random::key(key, purpose), 0) + 1.0) / 2.0;
    let mut copy = moved(image, draw);

    // The curve rises throughout, so faint print is never clipped to the paper's white.
    let [black, white] = [40.0 * draw("black"), 255.0 - 40.0 * draw("white")];
    let gamma = 1.35f32.powf(2.0 * draw("gamma") - 1.0);
    let curve: [u8; 256] =
        std::array::from_fn(|value| (black + (white - black) * (value as f32 / 255.0).powf(gamma)).round() as u8);
    copy.iter_mut().for_each(|value| *value = curve[usize::from(*value)]);

    if draw("blurs") < 0.3 {
        copy = imageops::blur(&copy, 0.4 + 0.4 * draw("sigma"));
    }
    if draw("compresses") < 0.5 {
        let mut bytes = Vec::new();
        JpegEncoder::new_with_quality(&mut bytes, 50 + (40.0 * draw("quality")) as u8).encode_image(&copy)?;
        copy = image::load_from_memory_with_format(&bytes, ImageFormat::Jpeg)?.into_rgb8();
    }
    Ok(copy)
}

/// Rotates the page, shrinks it until it fits, and shifts it within the room that is left. `draw` is uniform in [0, 1).
fn moved(image: &RgbImage, draw: impl Fn(&str) -> f32) -> RgbImage {
    // Between the centres of the outermost pixels.
    let [width, height] = [image.width(), image.height()].map(|length| (length - 1).max(1) as f32);
    let largest = LARGEST_ANGLE.min(LARGEST_WIDENING * width.min(height) / width.max(height));
    let (sin, cos) = (largest * (2.0 * draw("angle") - 1.0)).sin_cos();
    // Along one axis: the scale, and where the page's centre goes.
    let place = |length: f32, across: f32, shrink: f32, shift: f32| {
        let used = length * (1.0 - LARGEST_SHRINK * shrink);
        (used / (length * cos + across * sin.abs()), used / 2.0 + (length - used) * shift)
    };
    let (scale_x, centre_x) = place(width, height, draw("width"), draw("left"));
    let (scale_y, centre_y) = place(height, width, draw("height"), draw("top"));
    let background = border_color(image);
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [x, y] = [(x as f32 - centre_x) / scale_x, (y as f32 - centre_y) / scale_y];
        imageops::interpolate_bilinear(image, width / 2.0 + x * cos + y * sin, height / 2.0 - x * sin + y * cos)
            .unwrap_or(background)
    })
}

/// The median of the outermost pixels: the paper, or what it lies on.
fn border_color(image: &RgbImage) -> Rgb<u8> {
    let (width, height) = image.dimensions();
    let rows = (0..width).flat_map(|x| [(x, 0), (x, height - 1)]);
    let border = rows.chain((0..height).flat_map(|y| [(0, y), (width - 1, y)]));
    Rgb([0, 1, 2].map(|channel| {
        let mut values = Vec::from_iter(border.clone().map(|(x, y)| image.get_pixel(x, y)[channel]));
        let middle = values.len() / 2;
        *values.select_nth_unstable(middle).1
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A mark in each corner, each of another size, so that a crop or a mirror would show.
    #[test]
    fn every_corner_stays_whole_and_in_its_place() {
        const SIDES: [u32; 4] = [8, 11, 15, 20];
        let variants = (1..=12).map(Variant::Copy).chain((1..MOST_VIEWS).map(Variant::View));
        for (variant, [width, height]) in variants.zip([[96, 96], [64, 256], [256, 64]].into_iter().cycle()) {
            let corner = |x, y| usize::from(x >= width / 2) + 2 * usize::from(y >= height / 2);
            let page = RgbImage::from_fn(width, height, |x, y| {
                let is_marked = x.min(width - 1 - x).max(y.min(height - 1 - y)) < SIDES[corner(x, y)];
                Rgb([if is_marked { 0 } else { 255 }; 3])
            });
            let [copy, again] = [(); 2].map(|()| variant.of(page.clone(), &[]).unwrap());
            assert!(copy.dimensions() == page.dimensions() && copy != page && copy == again);
            let mut areas = [0; 4];
            copy.enumerate_pixels().for_each(|(x, y, pixel)| areas[corner(x, y)] += u32::from(pixel[0] < 128));
            for (area, side) in areas.into_iter().zip(SIDES) {
                // A side shrinks by 12% at most, and loses up to a pixel at its ends.
                let least = (0.88 * side as f32 - 1.0).powi(2) as u32;
                assert!(
                    (least..=(side + 1).pow(2)).contains(&area),
                    "{variant:?} has {area} pixels of a side of {side}"
                );
            }
        }
    }

    #[test]
    fn the_smallest_images_can_be_varied() {
        for (key, (width, height)) in (0..24).zip([(1, 1), (1, 9), (2, 1)].into_iter().cycle()) {
            let image = RgbImage::new(width, height);
            for variant in [varied(&image, key), in_corner(&image, key as u32 % 8)] {
                assert_eq!(variant.unwrap().dimensions(), (width, height));
            }
        }
    }
}
