//! Finds the print on a page with wide blank margins, such as a receipt on a flatbed scanner.
//!
//! Lengths are shares of the page's [`scale`], and the millimetres beside them are those on A4.

use std::f32::consts::SQRT_2;
use std::ops::RangeInclusive;

use image::{RgbImage, imageops};

/// The page is searched at about this many pixels a side, which averages a scanner's grain away.
const SEARCH_SIDE: f32 = 1000.0;
/// Ink is darker than something near it by more than this, of 255, in some colour.
const LEAST_CONTRAST: u8 = 24;
/// 1.7 mm, the height of a digit at 7 points. A mark of this height or width is print.
const LARGE_MARK: f32 = 1.0 / 170.0;
/// In pixels of the search. A lower mark, unless it is wide, is dust.
const LEAST_HEIGHT: u32 = 3;
/// Between those, a mark is print if it has this share of the usual word's height, as a digit has,
const DIGIT_SHARE: f32 = 0.7;
/// or if this many like it stand above one another.
const SHORTEST_COLUMN: u32 = 4;
/// 3 mm. A mark that lies wholly this near the left or the right edge is the scanner's shadow. At the top and the bottom
/// it is half of that, so that no line of text fits in.
const EDGE: f32 = 0.01;
/// 4.5 mm stay around the print.
const PADDING: f32 = 0.015;
/// A page stays whole unless the print takes at most this share of its area.
const LARGEST_SHARE: f32 = 0.6;

/// A rectangle of an image, in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crop {
    pub corner: [u32; 2],
    pub size: [u32; 2],
}

/// The first and the last pixel along x and y.
#[derive(Clone, Copy)]
struct Bounds {
    first: [u32; 2],
    last: [u32; 2],
}

impl Bounds {
    fn length(self, axis: usize) -> u32 {
        self.last[axis] + 1 - self.first[axis]
    }

    fn columns(self) -> RangeInclusive<usize> {
        self.first[0] as usize..=self.last[0] as usize
    }

    fn union(self, other: Self) -> Self {
        Self {
            first: [0, 1].map(|axis| self.first[axis].min(other.first[axis])),
            last: [0, 1].map(|axis| self.last[axis].max(other.last[axis])),
        }
    }
}

/// `None` if the page is blank, or its margins are narrow.
pub(super) fn printed_area(page: &RgbImage) -> Option<Crop> {
    let size: [u32; 2] = page.dimensions().into();
    let step = ((scale(size) / SEARCH_SIDE).round() as u32).max(1);
    let small = size.map(|length| length.div_ceil(step));
    let side = scale(small);
    let mut marks = marks(&imageops::thumbnail(page, small[0], small[1]));
    marks.retain(|Bounds { first, last }| {
        let is_at_edge = |axis: usize, band: f32| (last[axis] + 1).min(small[axis] - first[axis]) as f32 <= band * side;
        !is_at_edge(0, EDGE) && !is_at_edge(1, EDGE / 2.0)
    });
    let Bounds { first, last } = without_dust(marks, small)?.reduce(Bounds::union)?;
    let padding = (PADDING * side).ceil() as u32;
    let corner = first.map(|at| at.saturating_sub(padding) * step);
    let kept = [0, 1].map(|axis| ((last[axis] + 1 + padding) * step).min(size[axis]) - corner[axis]);
    let area = |[width, height]: [u32; 2]| width as f32 * height as f32;
    (area(kept) <= LARGEST_SHARE * area(size)).then_some(Crop { corner, size: kept })
}

/// The longer side, as far as A4's proportions allow: print is no larger on a longer receipt.
fn scale([width, height]: [u32; 2]) -> f32 {
    (width.max(height) as f32).min(SQRT_2 * width.min(height) as f32)
}

/// `None` if no mark is large. `size` is that of the searched page.
fn without_dust(marks: Vec<Bounds>, size: [u32; 2]) -> Option<impl Iterator<Item = Bounds>> {
    let is_large = |mark: &Bounds| mark.length(0).max(mark.length(1)) as f32 >= LARGE_MARK * scale(size);
    let (mut large, mut small): (Vec<_>, Vec<_>) = marks.into_iter().partition(is_large);
    large.sort_unstable_by_key(|mark| mark.length(1));
    let digit_height = DIGIT_SHARE * large.get(large.len() / 2)?.length(1) as f32;
    let is_digit = move |mark: &Bounds| mark.length(1) as f32 >= digit_height;
    small.retain(|mark| mark.length(1) >= LEAST_HEIGHT);
    let mut stacked = vec![0; size[0] as usize];
    small.iter().filter(|mark| !is_digit(mark)).flat_map(|mark| mark.columns()).for_each(|x| stacked[x] += 1);
    small.retain(|mark| is_digit(mark) || mark.columns().any(|x| stacked[x] >= SHORTEST_COLUMN));
    Some(large.into_iter().chain(small))
}

/// The connected groups of ink pixels. Gaps of two pixels along a line are bridged, which joins the letters of a word.
fn marks(page: &RgbImage) -> Vec<Bounds> {
    let (width, height) = page.dimensions();
    let shifted = |[x, y]: [u32; 2], [right, down]: [i32; 2]| {
        Some([x.checked_add_signed(right).filter(|&x| x < width)?, y.checked_add_signed(down).filter(|&y| y < height)?])
    };
    let is_ink = |(x, y, pixel): (u32, u32, &image::Rgb<u8>)| {
        let near = [[-2, 0], [2, 0], [0, -2], [0, 2]].into_iter().filter_map(|offset| shifted([x, y], offset));
        near.flat_map(|[x, y]| page[(x, y)].0.into_iter().zip(pixel.0))
            .any(|(paper, own)| paper.saturating_sub(own) > LEAST_CONTRAST)
    };
    let mut unvisited = Vec::from_iter(page.enumerate_pixels().map(is_ink));
    let mut visit = |&[x, y]: &[u32; 2]| std::mem::take(&mut unvisited[(y * width + x) as usize]);
    let mut marks = Vec::new();
    for start in (0..height).flat_map(|y| (0..width).map(move |x| [x, y])) {
        if !visit(&start) {
            continue;
        }
        let mut mark = Bounds { first: start, last: start };
        let mut pending = vec![start];
        while let Some(at) = pending.pop() {
            mark = mark.union(Bounds { first: at, last: at });
            let offsets = (-1..=1).flat_map(|down| (-3..=3).map(move |right| [right, down]));
            pending.extend(offsets.filter_map(|offset| shifted(at, offset)).filter(&mut visit));
        }
        marks.push(mark);
    }
    marks
}

#[cfg(test)]
mod tests {
    use image::Rgb;

    use super::*;

    /// Left, top, width and height.
    type Mark = ([u32; 4], [u8; 3]);
    const BLACK: [u8; 3] = [0; 3];
    const RECEIPT: Mark = ([250, 200, 200, 400], BLACK);

    /// A4 at 0.3 mm a pixel.
    fn area(paper: u8, marks: &[Mark]) -> Option<Crop> {
        let mut page = RgbImage::from_pixel(707, 1000, Rgb([paper; 3]));
        for &([left, top, width, height], colour) in marks {
            imageops::replace(&mut page, &RgbImage::from_pixel(width, height, Rgb(colour)), left.into(), top.into());
        }
        printed_area(&page)
    }

    #[test]
    fn dust_and_a_scanners_shadow_go_with_the_margins() {
        let dirt = [[40, 900, 3, 3], [600, 30, 2, 4], [702, 0, 5, 1000], [0, 0, 707, 3]].map(|place| (place, BLACK));
        let expected = Crop { corner: [235, 185], size: [230, 430] };
        assert_eq!(area(255, &[&[RECEIPT][..], &dirt[..3]].concat()), Some(expected));
        assert_eq!(area(200, &[RECEIPT, dirt[3]]), Some(expected));
    }

    #[test]
    fn a_lone_digit_stays_even_if_it_is_faint_or_light() {
        for (paper, colour) in [(255, BLACK), (255, [225; 3]), (255, [255, 255, 0]), (90, [255; 3])] {
            let Crop { corner, size } = area(paper, &[RECEIPT, ([500, 800, 1, 6], colour)]).unwrap();
            assert!(corner[0] + size[0] > 501 && corner[1] + size[1] > 806, "{colour:?} on {paper}");
        }
        let header = area(255, &[RECEIPT, ([250, 0, 100, 7], BLACK)]).unwrap();
        assert_eq!(header.corner[1], 0);
    }

    #[test]
    fn small_digits_stay_in_a_column_or_beside_print_of_their_size() {
        let right_edge = |marks: &[Mark]| area(255, marks).map(|crop| crop.corner[0] + crop.size[0]);
        let lines = |left, width, height| [200, 220, 240, 260].map(|top| ([left, top, width, height], BLACK));
        let [words, small_words, digits] = [lines(250, 40, 9), lines(250, 40, 5), lines(600, 2, 4)];
        assert_eq!(right_edge(&[&words[..], &digits[..1]].concat()), Some(305));
        assert_eq!(right_edge(&[words, digits].concat()), Some(617));
        assert_eq!(right_edge(&[&small_words[..], &digits[..1]].concat()), Some(617));
    }

    #[test]
    fn a_long_receipt_keeps_its_last_digit() {
        let mut page = RgbImage::from_pixel(300, 4000, Rgb([255; 3]));
        imageops::replace(&mut page, &RgbImage::new(200, 900), 50, 50);
        imageops::replace(&mut page, &RgbImage::new(3, 12), 50, 1500);
        assert!(printed_area(&page).is_some_and(|crop| crop.corner[1] + crop.size[1] > 1512));
    }

    #[test]
    fn blank_full_and_tiny_pages_stay_whole() {
        assert_eq!([area(255, &[]), area(255, &[([60, 60, 590, 880], BLACK)])], [None; 2]);
        for (width, height) in [(1, 1), (1, 9000), (9000, 2)] {
            assert_eq!(printed_area(&RgbImage::from_fn(width, height, |x, y| Rgb([(40 * (x + y)) as u8; 3]))), None);
        }
    }
}
