//! Boxes and points in answers: how a family writes them, and how they are recognized.

use std::sync::LazyLock;

use regex::Regex;

/// How a family was trained to point at things. By default it was not.
#[derive(Clone, Copy, Default)]
pub struct Grounding {
    /// The special tokens around a box or its label. In a record's text each is one token, unlike other special tokens.
    pub tokens: &'static [&'static str],
    pub coordinates: Option<Coordinates>,
}

#[derive(Clone, Copy)]
pub enum Coordinates {
    /// Pixels of the resized image, in which a token is a square of this side.
    ResizedPixels { token_side: usize },
    /// From 0 to 1000 along each side, at any image size.
    Thousandths,
}

/// Matches what opens a box or a point, then its numbers: after a key such as `"bbox_2d":`, after a tag such as
/// `<|box_start|>`, or as the whole answer.
static COORDINATES: LazyLock<Regex> = LazyLock::new(|| {
    let key = r#"(?:box|boxes|quad|polygon|points?|coordinates?)(?:_2d)?["']?\s*[:=]\s*["']?[\[(]"#;
    let tag = r"<\|?(?:b?box|quad|point)(?:_start)?\|?>";
    let four_numbers = r"\s*[\[(]+(?:\d[\d.]*[\s,()]+){3}\d[\d.]*[\])]+\s*";
    Regex::new(&format!(r"(?-u)(?:{key}|{tag})([\s\[(]*\d[\d\s.,()\[\]-]*)|^({four_numbers})$"))
        .expect("the pattern is valid")
});

/// Matches other ways to write a place: a key such as `"x1":`, a token such as `<loc0412>`, or a list of two or four
/// numbers. `(1,200.00)` is an amount.
static PLACES: LazyLock<Regex> = LazyLock::new(|| {
    let key =
        r#"(?:\b[xy](?:\d|_?m(?:in|ax))?["']?\s*=|["'](?:c?[xy](?:\d|_?m(?:in|ax))?|left|top)["']\s*:)\s*["']?\d"#;
    let number = r"\s*\d+(?:\.\d+)?\s*";
    let lists =
        format!(r"\[{number},{number}(?:,{number},{number})?\]|\({number},\s{number}[,)]|\(\d+,\d+(?:,\d+,\d+)?\)");
    Regex::new(&format!(r"(?i-u){key}|<loc_?\d+>|{lists}")).expect("the pattern is valid")
});

/// Whether the text may give a place in an image. It errs towards yes.
pub(crate) fn may_have_coordinates(text: &str) -> bool {
    COORDINATES.is_match(text) || PLACES.is_match(text)
}

/// The largest coordinate in an answer, or `None` if it has no box and no point.
pub(crate) fn largest_coordinate(answer: &str) -> Option<u16> {
    if !COORDINATES.is_match(answer) {
        return None;
    }
    let lists = COORDINATES.captures_iter(answer).filter_map(|found| found.get(1).or(found.get(2)));
    let numbers = lists.flat_map(|list| list.as_str().split(|letter: char| !letter.is_ascii_digit() && letter != '.'));
    // The cast saturates.
    numbers.filter_map(|number| number.parse::<f64>().ok()).map(|number| number as u16).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_are_told_from_amounts() {
        let places = [
            r#"{"bbox_2d": [1, 2, 3, 4]}"#,
            r#"{"total": {"text": "5", "region": [0.1, 0.2, 0.3, 0.4]}}"#,
            r#"{"X": 10, "Y": 20}"#,
            r#"{"xmin": "10"}"#,
            r#"<points x1="10" y1="20">stamp</points>"#,
            "<loc0412><loc0100> stamp",
            "Click (120, 48).",
            "(120,48)",
        ];
        assert_eq!(places.into_iter().find(|text| !may_have_coordinates(text)), None);
        let others =
            [r#"{"tax": 6, "qty": 2, "total": "(1,200.00)", "item": "2 x 4.50", "phone": "(03) 1234"}"#, "tax=6"];
        assert_eq!(others.into_iter().find(|text| may_have_coordinates(text)), None);
    }
}
