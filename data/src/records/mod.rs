//! A data file as a stream of records. Each file format has a module, which [`read`] chooses by the file's content.

mod folder;
mod json;
mod parquet;
mod scanner;
mod table;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Result, ensure};
use encoding_rs::UTF_8;
use infer::archive::{is_gz, is_zip, is_zst};
use vlft_weights::files::is_lfs_pointer;

use crate::ReadOptions;
use crate::text;
use crate::value::Value;
pub use folder::Split;
pub(crate) use folder::{data_files, read_split};

pub(crate) struct Record {
    /// What follows the file's name in a message, such as `:12`.
    pub(crate) place: String,
    pub(crate) value: Result<Value>,
}

/// An `Err` item is a fault of the whole file, after which the caller must stop: later records cannot be found.
pub(crate) type Records<'a> = Box<dyn Iterator<Item = Result<Record>> + 'a>;

pub(crate) fn read(path: &Path, options: &ReadOptions) -> Result<Records<'static>> {
    let mut source = BufReader::new(File::open(path)?);
    if source.fill_buf()?.starts_with(b"PAR1") {
        return parquet::read(path, options);
    }
    read_text(source, path, options)
}

pub(crate) fn read_text<'a>(mut source: impl BufRead + 'a, path: &Path, options: &ReadOptions) -> Result<Records<'a>> {
    let start = source.fill_buf()?.to_vec();
    let detected = text::detect_encoding(&start)?;
    if detected.is_none() {
        refuse_binary(&start)?;
    }
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let first = detected.unwrap_or(UTF_8).decode(&start).0.trim_start().chars().next();
    let is_json = match (first, extension.as_str()) {
        (None | Some('{'), _) | (_, "json" | "jsonl" | "ndjson") => true,
        (Some(first), _) => first == '[' && !matches!(extension.as_str(), "csv" | "tsv"),
    };
    let encoding = detected.or(options.encoding.as_deref().map(text::labelled).transpose()?).unwrap_or(UTF_8);
    let utf8: Box<dyn Read> = Box::new(text::to_utf8(source, encoding));
    if is_json { json::read(utf8) } else { table::read(utf8, options) }
}

/// Tests for single formats, since `infer::get` would take a sheet that starts with "BM" or "MZ" for a binary file.
fn refuse_binary(start: &[u8]) -> Result<()> {
    // `is_doc` matches the container of all old Office files, .xls too.
    let is_archive = is_zip(start) || infer::doc::is_doc(start);
    ensure!(!is_archive, "this is a workbook or an archive; save the sheet as CSV, or unpack the archive");
    ensure!(!is_gz(start) && !is_zst(start), "this is compressed; unpack it");
    let is_arrow = start.starts_with(&[0xff; 4]) || start.starts_with(b"ARROW1");
    ensure!(!is_arrow, "this is an Arrow file; save the data set with `to_parquet`");
    ensure!(!is_lfs_pointer(start), "this is a Git LFS pointer; run `git lfs pull`");
    ensure!(!start.iter().take(16).any(|&byte| byte == 0), "this is not JSON, CSV, TSV or Parquet");
    Ok(())
}

fn stream<'a>(mut next_record: impl FnMut() -> Result<Option<Record>> + 'a) -> Records<'a> {
    Box::new(std::iter::from_fn(move || next_record().transpose()))
}
