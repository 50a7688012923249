//! Finds the row of a sheet that names its columns, and makes records of the rows below it.

use std::cmp::Reverse;

use anyhow::{Error, anyhow};

use crate::ReadOptions;
use crate::columns::{is_image_column, is_known_column, is_messages_column};
use crate::image::Source;
use crate::value::{Value, excerpt};

/// The header must lie within this many rows of the sheet's start.
pub(super) const START_ROWS: usize = 50;

/// The least is the likeliest header.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    known_names: Reverse<usize>,
    is_above_image: Reverse<bool>,
    pub(super) index: usize,
    cells: Reverse<usize>,
}

fn is_filled(cell: &str) -> bool {
    !cell.trim().is_empty()
}

/// The header is the first row that names two known columns, or else one that names one, or else a row of three names
/// or more above the first image. A row that names an image is a record, whatever its other cells say.
pub(super) fn find(rows: &[Vec<&str>], options: &ReadOptions) -> Option<Rank> {
    let mut widest = 0;
    let mut has_passed_image = false;
    let mut ranks = Vec::new();
    for (index, cells) in rows.iter().enumerate() {
        let known = cells.iter().filter(|cell| is_known_column(cell, options)).count();
        let width = cells.iter().filter(|cell| is_filled(cell)).count();
        let has_image = cells.iter().any(|cell| Source::names_image(cell));
        let next = rows[index + 1..].iter().find(|row| row.iter().any(|cell| is_filled(cell)));
        let mut below = cells.iter().zip(next.into_iter().flatten());
        let is_above_image =
            !has_passed_image && below.any(|(name, cell)| is_filled(name) && Source::names_image(cell));
        // One known name in a row that is no wider than an earlier row is a cell's text, such as the answer "Text".
        // A messages column is the exception, as a sheet needs no other.
        let is_header = match known {
            0 => is_above_image && width > widest.max(2),
            1 if is_above_image && cells.iter().any(|cell| is_image_column(cell, options)) => true,
            1 => width == 1 || width > widest || cells.iter().any(|cell| is_messages_column(cell, options)),
            _ => true,
        };
        if is_header && !has_image {
            // A sheet of fields may have only a title with a known name, such as "Images", above its header.
            let known_names = Reverse(known.clamp(usize::from(is_above_image), 2));
            ranks.push(Rank {
                known_names,
                is_above_image: Reverse(is_above_image),
                index,
                cells: Reverse(cells.len()),
            });
        }
        widest = widest.max(width);
        has_passed_image |= has_image;
    }
    ranks.into_iter().min()
}

pub(super) fn missing(first_row: &str) -> Error {
    anyhow!(
        "no row names the columns (the first is {:?}); add a header such as image_path,text, or set \
         data.image_column and data.answer_column",
        excerpt(first_row)
    )
}

/// The header's names, up to the last that is not empty.
pub(super) fn names(cells: &[&str]) -> Vec<String> {
    let named = cells.iter().rposition(|cell| is_filled(cell)).map_or(0, |last| last + 1);
    cells[..named].iter().map(|cell| cell.trim().to_owned()).collect()
}

/// A short row's other cells are empty.
pub(super) fn record(names: &[String], cells: impl Iterator<Item = String>) -> Value {
    Value::Object(names.iter().cloned().zip(cells.chain(std::iter::repeat(String::new())).map(Value::Text)).collect())
}
