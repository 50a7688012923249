//! A workbook's sheet, read as a CSV file would be. A child process decodes it, under limits, into a temporary file.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use calamine::{Data, DataRef, Reader, SheetType, SheetVisible, Sheets, Xlsx};
use serde::{Deserialize, Serialize};

use super::cell_text::CellFormats;
use super::data_file::{DataFile, Record, Records};
use super::header;
use super::splits::{Split, sheet_of};
use crate::limits::{MIB, RECORD_BYTES, RECORD_VALUES, WORKBOOK_BYTES, WORKBOOK_EXPANSION};
use crate::value::excerpt;
use crate::{ReadOptions, isolation};

const REMEDY: &str = "save the sheet as CSV";

/// A line of the temporary file. Empty rows have none.
#[derive(Default, Serialize, Deserialize)]
struct Row {
    /// As the sheet shows it, from 1.
    number: u32,
    cells: Vec<String>,
    fault: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Summary {
    sheet: String,
    other_sheets: usize,
    has_regional_date: bool,
}

/// Gathers cells, which come row by row, into the lines of the temporary file.
struct RowWriter<'a> {
    out: BufWriter<&'a File>,
    row: Row,
    row_bytes: usize,
    total_bytes: u64,
    limit: u64,
    /// For the first cell of each range that is merged downwards, by row and column, the range's last row.
    merged: HashMap<(u32, u32), u32>,
    /// By column, the text and the last row of the merged range that the current row may be in.
    running: BTreeMap<u32, (String, u32)>,
}

pub(super) fn open(path: &Path, split: Split, options: &ReadOptions) -> Result<DataFile> {
    let file_bytes = path.metadata()?.len();
    let limit = WORKBOOK_BYTES + WORKBOOK_EXPANSION * file_bytes;
    let rows = tempfile::tempfile().context("cannot make a temporary file; point TMPDIR at a folder with room")?;
    let summary = isolation::run(file_bytes as usize, REMEDY, |_| {
        // An earlier attempt may have been stopped halfway.
        rows.set_len(0)?;
        (&rows).rewind()?;
        decode(path, split, RowWriter::new(&rows, limit))
    })?;
    let name = path.display();
    if summary.other_sheets > 0 {
        log::info!(
            "{name}: reading the sheet {:?}, and not the other {}",
            excerpt(&summary.sheet),
            summary.other_sheets
        );
    }
    if summary.has_regional_date {
        log::warn!(
            "{name} has dates whose format follows each computer's region, so they are read as 2024-12-31; for another \
             spelling, give their cells a format of its own, such as dd/mm/yyyy"
        );
    }
    let options = options.clone();
    let read = move || {
        records(rows.try_clone()?, &options).map_err(|error| match summary.other_sheets {
            0 => error,
            _ => anyhow!(
                "{error:#}. If the labels are not in {:?}, move their sheet to the front",
                excerpt(&summary.sheet)
            ),
        })
    };
    Ok(DataFile { is_sheet: true, ..DataFile::new(path, "a workbook", read) })
}

fn records(mut file: File, options: &ReadOptions) -> Result<Records> {
    file.rewind()?;
    let mut rows = BufReader::new(file).lines().map(|line| Ok(serde_json::from_str::<Row>(&line?)?));
    let mut start = rows.by_ref().take(header::START_ROWS).collect::<Result<Vec<_>>>()?;
    let texts = Vec::from_iter(start.iter().map(|row| Vec::from_iter(row.cells.iter().map(String::as_str))));
    let Some(first) = texts.first() else { return Ok(Box::new(std::iter::empty())) };
    let index = header::find(&texts, options).ok_or_else(|| header::missing(&first.join(",")))?.index;
    let names = header::names(&texts[index]);
    let below = start.split_off(index + 1).into_iter().map(Ok).chain(rows);
    Ok(Box::new(below.map(move |row| {
        let Row { number, cells, fault } = row?;
        let unnamed = cells.iter().skip(names.len()).position(|cell| !cell.trim().is_empty());
        let value = match (fault, unnamed.map(|offset| cell_name((number - 1, (names.len() + offset) as u32)))) {
            (Some(fault), _) => Err(anyhow!(fault)),
            (None, Some(cell)) => {
                Err(anyhow!("{cell} is in a column without a name; name the column, or clear the cell"))
            }
            (None, None) => Ok(header::record(&names, cells.into_iter())),
        };
        Ok(Record { place: format!(", row {number}"), value })
    })))
}

/// Such as `B3`, from a row and a column that count from 0.
fn cell_name((row, column): (u32, u32)) -> String {
    let letters = std::iter::successors(Some(column), |rest| (rest / 26).checked_sub(1));
    let letters = Vec::from_iter(letters.map(|rest| char::from(b'A' + (rest % 26) as u8)));
    format!("{}{}", String::from_iter(letters.iter().rev()), u64::from(row) + 1)
}

fn expands_too_far(limit: u64) -> String {
    format!("it unpacks to more than the limit of {} MiB for a workbook of its size; {REMEDY}", limit / MIB as u64)
}

fn decode(path: &Path, split: Split, mut writer: RowWriter) -> Result<Summary> {
    // An archive that understates its sizes meets the limits of time and memory instead.
    if let Ok(archive) = zip::ZipArchive::new(BufReader::new(File::open(path)?)) {
        let is_small = archive.decompressed_size().is_none_or(|bytes| bytes <= u128::from(writer.limit));
        ensure!(is_small, expands_too_far(writer.limit));
    }
    let mut workbook = calamine::open_workbook_auto(path).map_err(|cause| {
        anyhow!("this is an archive, or a workbook that is damaged or has a password ({cause}); unpack it, or {REMEDY}")
    })?;
    let sheets = workbook.sheets_metadata().iter();
    let shown = sheets.filter(|sheet| sheet.typ == SheetType::WorkSheet && sheet.visible == SheetVisible::Visible);
    let names = Vec::from_iter(shown.map(|sheet| sheet.name.clone()));
    let sheet = sheet_of(&names, split).context("it has no sheet that is not hidden")?.clone();
    let damaged = || format!("cannot read the sheet {:?}", excerpt(&sheet));
    let has_regional_date = match &mut workbook {
        Sheets::Xlsx(workbook) => write_shown(workbook, &sheet, &mut writer).with_context(damaged)?,
        other => write_texts(other, &sheet, &mut writer).with_context(damaged).map(|()| false)?,
    };
    writer.end_row()?;
    writer.out.flush()?;
    Ok(Summary { sheet, other_sheets: names.len() - 1, has_regional_date })
}

/// Writes each cell as the sheet shows it. Returns whether a date's format was regional.
fn write_shown(workbook: &mut Xlsx<impl Read + Seek>, sheet: &str, writer: &mut RowWriter) -> Result<bool> {
    let ranges = workbook.merge_cells_by_sheet_name(sheet)?.into_iter().filter(|range| range.end.0 > range.start.0);
    writer.merged = ranges.map(|range| (range.start, range.end.0)).collect();
    let has_1904_epoch = workbook.has_1904_epoch();
    let mut cells = workbook.worksheet_cells_reader(sheet)?;
    let mut formats = CellFormats::new(cells.styles(), has_1904_epoch);
    let mut has_empty_cell = false;
    while let Some((cell, style)) = cells.next_cell_with_style_id()? {
        has_empty_cell |= *cell.get_value() == DataRef::Empty;
        writer.push(cell.get_position(), formats.text(cell.get_value(), style))?;
    }
    drop(cells);
    // calamine gives either a cell's style or its formula.
    let mut cells = workbook.worksheet_cells_reader(sheet)?;
    while has_empty_cell && let Some(cell) = cells.next_cell_with_formula()? {
        ensure!(
            cell.formula.is_none() || cell.value != DataRef::Empty,
            "the formula in {} has no stored result; open the workbook in a spreadsheet, and save it",
            cell_name(cell.pos)
        );
    }
    Ok(formats.has_regional_date)
}

/// For .xls, .xlsb and .ods, calamine does not tell a cell's format, so only text can be read as the sheet shows it.
fn write_texts(workbook: &mut Sheets<impl Read + Seek>, sheet: &str, writer: &mut RowWriter) -> Result<()> {
    let range = workbook.worksheet_range(sheet)?;
    let (top, left) = range.start().unwrap_or_default();
    for (row, column, cell) in range.used_cells() {
        let position = (top + row as u32, left + column as u32);
        let Data::String(text) = cell else {
            bail!(
                "{} is not text, and only .xlsx tells how it is shown; save the workbook as .xlsx",
                cell_name(position)
            );
        };
        writer.push(position, Ok(text.replace("\r\n", "\n")))?;
    }
    Ok(())
}

impl<'a> RowWriter<'a> {
    fn new(file: &'a File, limit: u64) -> Self {
        let out = BufWriter::new(file);
        Self {
            out,
            row: Row::default(),
            row_bytes: 0,
            total_bytes: 0,
            limit,
            merged: HashMap::new(),
            running: BTreeMap::new(),
        }
    }

    fn push(&mut self, position @ (row, column): (u32, u32), text: Result<String>) -> Result<()> {
        let number = row.saturating_add(1);
        if number != self.row.number {
            ensure!(
                number > self.row.number,
                "its rows are out of order; open the workbook in a spreadsheet, and save it"
            );
            self.end_row()?;
            self.row.number = number;
        }
        match text {
            Ok(text) if text.is_empty() => Ok(()),
            Ok(text) => {
                self.running.extend(self.merged.remove(&position).map(|last| (column, (text.clone(), last))));
                self.set(column, text)
            }
            Err(cause) => {
                self.row.fault.get_or_insert_with(|| format!("{}: {cause:#}", cell_name(position)));
                Ok(())
            }
        }
    }

    fn set(&mut self, column: u32, text: String) -> Result<()> {
        let column = column as usize;
        let number = self.row.number;
        ensure!(column < RECORD_VALUES, "row {number} has more than the limit of {RECORD_VALUES} cells");
        let added = (column + 1).saturating_sub(self.row.cells.len());
        // Each cell takes two quotes and a comma.
        self.row_bytes += text.len() + 3 * added;
        ensure!(self.row_bytes <= RECORD_BYTES, "row {number} is over the limit of {} MiB", RECORD_BYTES / MIB);
        self.row.cells.resize(self.row.cells.len() + added, String::new());
        self.row.cells[column] = text;
        Ok(())
    }

    /// A merged cell shows its text beside each of its rows.
    fn end_row(&mut self) -> Result<()> {
        if self.row.fault.is_some() || self.row.cells.iter().any(|cell| !cell.trim().is_empty()) {
            let number = self.row.number;
            self.running.retain(|_, (_, last)| *last >= number - 1);
            for (column, (text, _)) in self.running.clone() {
                self.set(column, text)?;
            }
            self.total_bytes += self.row_bytes as u64;
            ensure!(self.total_bytes <= self.limit, expands_too_far(self.limit));
            serde_json::to_writer(&mut self.out, &self.row)?;
            self.out.write_all(b"\n")?;
        }
        self.row_bytes = 0;
        self.row = Row::default();
        Ok(())
    }
}
