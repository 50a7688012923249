//! Chooses an image size that leaves the user's scans as large as they are, so that small print stays legible.

use serde::Deserialize;

/// 2,048 tokens of 32 x 32 pixels, which is half of the default `data.max_length`: about A4 at 150 dpi.
const LARGEST_AREA: u32 = 1 << 21;
/// Four tiles of 512: the size that the recipes' tiled model is published with.
const LARGEST_SIDE: u32 = 2048;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum SizeKey {
    MaxPixels,
    LongestEdge,
}

#[derive(Debug, PartialEq)]
pub(super) struct ImageSize {
    pub(super) key: &'static str,
    pub(super) value: u32,
    /// The images need twice the default `data.max_length`.
    pub(super) doubles_length: bool,
    /// How many of the images are larger.
    pub(super) shrunk: usize,
}

impl SizeKey {
    /// The smallest size that nine images in ten are within, up to a limit. `None` without images.
    pub(super) fn suited_to(self, images: &[[u32; 2]], can_double_length: bool) -> Option<ImageSize> {
        let (key, step, most) = match self {
            Self::MaxPixels => ("max_pixels", 1 << 18, LARGEST_AREA << u32::from(can_double_length)),
            Self::LongestEdge => ("longest_edge", 512, LARGEST_SIDE),
        };
        let measure = |&[width, height]: &[u32; 2]| match self {
            Self::MaxPixels => width.saturating_mul(height),
            Self::LongestEdge => width.max(height),
        };
        let mut sizes = Vec::from_iter(images.iter().map(measure));
        let (_, &mut size, _) = sizes.select_nth_unstable((images.len() * 9).div_ceil(10).checked_sub(1)?);
        let value = size.min(most).next_multiple_of(step);
        let shrunk = sizes.iter().filter(|&&size| size > value).count();
        Some(ImageSize { key, value, doubles_length: value > LARGEST_AREA, shrunk })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_large_scan_in_ten_shrinks_and_two_raise_the_size() {
        let chosen = |large| {
            let images = [vec![[700, 1540]; large], vec![[1000, 400]; 10 - large]].concat();
            SizeKey::LongestEdge.suited_to(&images, false).map(|size| (size.value, size.shrunk))
        };
        assert_eq!([1, 2].map(chosen), [Some((1024, 1)), Some((2048, 0))]);
        assert_eq!(SizeKey::LongestEdge.suited_to(&[], true), None);
    }

    #[test]
    fn a4_at_200_dpi_keeps_its_size_where_examples_may_be_twice_as_long() {
        let chosen = |key: SizeKey, image, can_double_length| {
            let size = key.suited_to(&[image], can_double_length).unwrap();
            (size.value, size.doubles_length, size.shrunk)
        };
        let [small, a4, photo] = [[600, 1500], [1654, 2339], [6000, 8000]];
        assert_eq!(chosen(SizeKey::MaxPixels, a4, true), (3_932_160, true, 0));
        assert_eq!(chosen(SizeKey::MaxPixels, a4, false), (2_097_152, false, 1));
        assert_eq!(chosen(SizeKey::MaxPixels, small, true), (1_048_576, false, 0));
        assert_eq!(chosen(SizeKey::MaxPixels, photo, true), (4_194_304, true, 1));
        assert_eq!(chosen(SizeKey::LongestEdge, photo, true), (2048, false, 1));
    }
}
