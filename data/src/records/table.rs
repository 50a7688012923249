//! CSV and TSV. The `csv` crate accepts a stray or missing quote without an error, which would join or cut answers.

use std::cmp::Reverse;
use std::io::{Cursor, Read};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use super::scanner::{RecordText, Scanner};
use super::{Record, Records};
use crate::ReadOptions;
use crate::columns::{is_known_column, is_messages_column};
use crate::image::Source;
use crate::limits::RECORD_VALUES;
use crate::value::{Value, excerpt};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header must lie within this many bytes and rows of the file's start.
const START_BYTES: u64 = 1 << 16;
const START_ROWS: usize = 50;

struct Cell {
    text: String,
    is_quoted: bool,
}

struct Row {
    line: usize,
    cells: Result<Vec<Cell>>,
}

struct Rows<'a> {
    scanner: Scanner<'a>,
    separator: u8,
}

struct Header {
    names: Vec<String>,
    separator: u8,
    rows_above: usize,
    /// The names have spaces around them, as in `image, text`. Then all unquoted cells are trimmed.
    is_padded: bool,
}

pub(super) fn read<'a>(mut source: Box<dyn Read + 'a>, options: &ReadOptions) -> Result<Records<'a>> {
    let mut start = Vec::new();
    source.by_ref().take(START_BYTES).read_to_end(&mut start)?;
    let header = find_header(&start, options)?;
    let mut rows =
        Rows { scanner: Scanner::new(Box::new(Cursor::new(start).chain(source))), separator: header.separator };
    for _ in 0..=header.rows_above {
        rows.next_row()?;
    }
    Ok(super::stream(move || {
        while let Some(Row { line, cells }) = rows.next_row()? {
            if !cells.as_ref().is_ok_and(|cells| cells.iter().all(Cell::is_blank)) {
                let value = cells.and_then(|cells| header.record(cells));
                return Ok(Some(Record { place: format!(":{line}"), value }));
            }
        }
        Ok(None)
    }))
}

/// The header is the first row that names two known columns, or else the first that names one, under any separator.
/// A row that names an image is a record, whatever its other cells say.
fn find_header(start: &[u8], options: &ReadOptions) -> Result<Header> {
    let mut candidates = Vec::new();
    for separator in SEPARATORS {
        let mut rows = Rows { scanner: Scanner::new(Box::new(start)), separator };
        let mut widest = 0;
        for (above, row) in std::iter::from_fn(|| rows.next_row().ok()?).take(START_ROWS).enumerate() {
            let cells = row.cells.unwrap_or_default();
            let known = cells.iter().filter(|cell| is_known_column(&cell.text, options)).count();
            let width = cells.iter().filter(|cell| !cell.is_blank()).count();
            // One known name in a row that is no wider than an earlier row is a cell's text, such as the answer "Text".
            // A messages column is the exception, as a sheet needs no other.
            let is_lone = known == 1 && !cells.iter().any(|cell| is_messages_column(&cell.text, options));
            let is_record = (is_lone && width > 1 && width <= widest)
                || cells.iter().any(|cell| Source::is_image(&Value::Text(cell.text.clone())));
            widest = widest.max(width);
            if known > 0 && !is_record {
                let rank = (Reverse(known.min(2)), above, Reverse(cells.len()));
                candidates.push((rank, Header::new(&cells, separator, above)));
            }
        }
    }
    candidates.into_iter().min_by_key(|(rank, _)| *rank).map(|(_, header)| header).with_context(|| {
        format!(
            "no row names the columns (the first is {:?}); add a header such as image_path,text, or set \
             data.image_column and data.answer_column",
            excerpt(String::from_utf8_lossy(start).trim_start().lines().next().unwrap_or_default())
        )
    })
}

impl Cell {
    fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }
}

impl Header {
    fn new(cells: &[Cell], separator: u8, rows_above: usize) -> Self {
        let named = cells.iter().rposition(|cell| !cell.is_blank()).map_or(0, |last| last + 1);
        let is_padded = cells.iter().any(|cell| !cell.is_quoted && cell.text.trim() != cell.text);
        let names = cells[..named].iter().map(|cell| cell.text.trim().to_owned()).collect();
        Self { names, separator, rows_above, is_padded }
    }

    fn record(&self, cells: Vec<Cell>) -> Result<Value> {
        ensure!(
            cells.iter().skip(self.names.len()).all(Cell::is_blank),
            "the row has {} cells and the header {}; put quotes around a cell that holds the separator",
            cells.len(),
            self.names.len()
        );
        let text = |cell: Cell| if self.is_padded && !cell.is_quoted { cell.text.trim().to_owned() } else { cell.text };
        let texts = cells.into_iter().map(text).chain(std::iter::repeat(String::new()));
        Ok(Value::Object(self.names.iter().cloned().zip(texts.map(Value::Text)).collect()))
    }
}

impl Rows<'_> {
    fn next_row(&mut self) -> Result<Option<Row>> {
        if self.scanner.peek()?.is_none() {
            return Ok(None);
        }
        let line = self.scanner.line;
        let mut text = RecordText::default();
        let mut spans = Vec::new();
        let mut start = 0;
        let mut is_quoted = false;
        let mut has_only_spaces = true;
        let mut has_stray_quote = false;
        loop {
            match self.scanner.take()? {
                Some(b'"') if has_only_spaces => {
                    text.bytes.truncate(start);
                    self.take_quoted(&mut text)?;
                    is_quoted = true;
                    has_only_spaces = false;
                }
                Some(byte) if byte != self.separator && byte != b'\n' => {
                    has_only_spaces &= byte == b' ';
                    if is_quoted { has_stray_quote |= byte != b' ' } else { text.extend(&[byte]) }
                }
                end => {
                    if spans.len() <= RECORD_VALUES {
                        spans.push((start..text.bytes.len(), is_quoted));
                    }
                    if end != Some(self.separator) {
                        break;
                    }
                    text.extend(&[self.separator]);
                    start = text.bytes.len();
                    is_quoted = false;
                    has_only_spaces = true;
                }
            }
        }
        // The quote that ended the cell may have been meant to open one, rows further down.
        ensure!(
            !has_stray_quote || !text.bytes.contains(&b'\n'),
            "a quote that opens in the row on line {line} closes in the middle of a later cell; close it, and write \
             each quote inside a cell as \"\""
        );
        let cells = text.into_text().and_then(|text| {
            ensure!(!has_stray_quote, "a quoted cell goes on after its closing quote; write a quote inside it as \"\"");
            ensure!(spans.len() <= RECORD_VALUES, "the row has more than the limit of {RECORD_VALUES} cells");
            let cell =
                |(span, is_quoted): (Range<usize>, _)| Some(Cell { text: text.get(span)?.to_owned(), is_quoted });
            spans.into_iter().map(cell).collect::<Option<_>>().context("this is not UTF-8")
        });
        Ok(Some(Row { line, cells }))
    }

    /// Reads the rest of a quoted cell, whose opening quote has been taken. `""` stands for one quote.
    fn take_quoted(&mut self, text: &mut RecordText) -> Result<()> {
        let line = self.scanner.line;
        while let Some(byte) = self.scanner.take()? {
            if byte == b'"' && !self.scanner.take_if(|next| next == b'"')? {
                return Ok(());
            }
            text.extend(&[byte]);
            self.scanner.take_plain(text);
        }
        bail!("the quote that opens on line {line} is never closed; close it, unless the file is cut short")
    }
}
