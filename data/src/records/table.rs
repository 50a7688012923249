//! CSV and TSV. The `csv` crate accepts a stray or missing quote without an error, which would join or cut answers.

use std::io::{Cursor, Read};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use super::data_file::{Record, Records, stream};
use super::header;
use super::scanner::{RecordText, Scanner};
use crate::ReadOptions;
use crate::limits::RECORD_VALUES;
use crate::text_formula::unprotect;
use crate::value::Value;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header must lie within this many bytes of the file's start.
const START_BYTES: u64 = 1 << 16;

struct Cell {
    text: String,
    is_quoted: bool,
}

struct Row {
    line: usize,
    cells: Result<Vec<Cell>>,
}

struct Rows {
    scanner: Scanner,
    separator: u8,
}

struct Header {
    names: Vec<String>,
    separator: u8,
    rows_above: usize,
    /// The names have spaces around them, as in `image, text`. Then all unquoted cells are trimmed.
    is_padded: bool,
}

pub(super) fn read(mut source: Box<dyn Read>, options: &ReadOptions) -> Result<Records> {
    let mut start = Vec::new();
    source.by_ref().take(START_BYTES).read_to_end(&mut start)?;
    let header = find_header(&start, options)?;
    let mut rows =
        Rows { scanner: Scanner::new(Box::new(Cursor::new(start).chain(source))), separator: header.separator };
    for _ in 0..=header.rows_above {
        rows.next_row()?;
    }
    Ok(stream(move || {
        while let Some(Row { line, cells }) = rows.next_row()? {
            if !cells.as_ref().is_ok_and(|cells| cells.iter().all(Cell::is_blank)) {
                let value = cells.and_then(|cells| header.record(cells));
                return Ok(Some(Record { place: format!(":{line}"), value }));
            }
        }
        Ok(None)
    }))
}

/// The likeliest header under any separator.
fn find_header(start: &[u8], options: &ReadOptions) -> Result<Header> {
    let candidates = SEPARATORS.into_iter().filter_map(|separator| {
        let mut rows = Rows { scanner: Scanner::new(Box::new(Cursor::new(start.to_vec()))), separator };
        let rows = std::iter::from_fn(|| rows.next_row().ok()?).take(header::START_ROWS);
        let rows = Vec::from_iter(rows.map(|row| row.cells.unwrap_or_default()));
        let texts =
            Vec::from_iter(rows.iter().map(|cells| Vec::from_iter(cells.iter().map(|cell| cell.text.as_str()))));
        let rank = header::find(&texts, options)?;
        let rows_above = rank.index;
        let is_padded = rows[rows_above].iter().any(|cell| !cell.is_quoted && cell.text.trim() != cell.text);
        let names = header::names(&texts[rows_above]).into_iter().map(unprotect).collect();
        Some((rank, Header { names, separator, rows_above, is_padded }))
    });
    let best = candidates.min_by(|(a, _), (b, _)| a.cmp(b)).map(|(_, header)| header);
    best.ok_or_else(|| header::missing(String::from_utf8_lossy(start).trim_start().lines().next().unwrap_or_default()))
}

impl Cell {
    fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }
}

impl Header {
    fn record(&self, cells: Vec<Cell>) -> Result<Value> {
        ensure!(
            cells.iter().skip(self.names.len()).all(Cell::is_blank),
            "the row has {} cells and the header {}; put quotes around a cell that holds the separator",
            cells.len(),
            self.names.len()
        );
        let text = |cell: Cell| if self.is_padded && !cell.is_quoted { cell.text.trim().to_owned() } else { cell.text };
        Ok(header::record(&self.names, cells.into_iter().map(text).map(unprotect)))
    }
}

impl Rows {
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
