//! A data file as a stream of records. Its format and encoding are known by its content.

mod folder;
mod json;
mod parquet;
mod scanner;
mod table;

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};

use crate::ReadOptions;
use crate::text::{self, Survey};
use crate::value::Value;
pub use folder::Split;
pub(crate) use folder::{data_files, read_split};

pub(crate) struct Record {
    /// What follows the file's name in a message, such as `:12`.
    pub(crate) place: String,
    pub(crate) value: Result<Value>,
}

/// An error here is the file's: the records after it cannot be told apart.
pub(crate) type Records<'a> = Box<dyn Iterator<Item = Result<Record>> + 'a>;

pub(crate) fn read(path: &Path, options: &ReadOptions) -> Result<Records<'static>> {
    let mut source = BufReader::new(File::open(path)?);
    if source.fill_buf()?.starts_with(b"PAR1") {
        return parquet::read(source.into_inner(), path, options);
    }
    read_text(source, path, options)
}

pub(crate) fn read_text<'a>(
    mut source: impl BufRead + Seek + 'a,
    path: &Path,
    options: &ReadOptions,
) -> Result<Records<'a>> {
    let start = source.fill_buf()?.to_vec();
    let evident = text::evident_encoding(&start)?;
    if evident.is_none() {
        refuse_binary(&start)?;
    }
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let first = evident.unwrap_or(UTF_8).decode(&start).0.trim_start().chars().next();
    let is_json = match (first, extension.as_str()) {
        (None | Some('{'), _) | (_, "json" | "jsonl" | "ndjson") => true,
        (Some(first), _) => first == '[' && !matches!(extension.as_str(), "csv" | "tsv"),
    };
    let encoding = match evident {
        Some(encoding) => encoding,
        None if is_json && options.encoding.is_none() => UTF_8,
        None => unmarked_encoding(&mut source, path, options)?,
    };
    let utf8: Box<dyn Read> = Box::new(text::to_utf8(source, encoding));
    if is_json { json::read(utf8) } else { table::read(utf8, options) }
}

fn refuse_binary(start: &[u8]) -> Result<()> {
    match start {
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            bail!("this is a workbook or an archive; save the sheet as CSV, or unpack the archive")
        }
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => bail!("this is compressed; unpack it"),
        [0xff, 0xff, 0xff, 0xff, ..] | [b'A', b'R', b'R', b'O', b'W', b'1', ..] => {
            bail!("this is an Arrow file; save the data set with `to_parquet`")
        }
        _ if vlft_weights::files::is_lfs_pointer(start) => bail!("this is a Git LFS pointer; run `git lfs pull`"),
        _ => ensure!(!start.iter().take(16).any(|&byte| byte == 0), "this is not JSON, CSV, TSV or Parquet"),
    }
    Ok(())
}

/// Where no guess is safe, the file is read as UTF-8, which refuses each record that is not.
fn unmarked_encoding(
    source: &mut (impl BufRead + Seek),
    path: &Path,
    options: &ReadOptions,
) -> Result<&'static Encoding> {
    let survey = Survey::of(&mut *source)?;
    source.rewind().context("its encoding cannot be told from a pipe; save it to a file")?;
    match &options.encoding {
        Some(label) if survey.has_malformed_utf8 => text::labelled(label),
        None if survey.has_malformed_utf8 && !survey.is_unlike_windows_1252 => {
            let path = path.display();
            log::warn!("{path} is not UTF-8, and is read as Windows-1252; if it is not that either, set data.encoding");
            Ok(WINDOWS_1252)
        }
        _ => Ok(UTF_8),
    }
}

/// Calls `next` until it has no record, or has failed.
fn stream<'a>(mut next: impl FnMut() -> Result<Option<Record>> + 'a) -> Records<'a> {
    let mut has_failed = false;
    Box::new(std::iter::from_fn(move || {
        let record = if has_failed { None } else { next().transpose() };
        record.inspect(|record| has_failed = record.is_err())
    }))
}
