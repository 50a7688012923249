//! A data file as a stream of records. Its format is known by its content.

mod folder;
mod json;
mod parquet;
mod scanner;
mod table;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use encoding_rs::UTF_8;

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

/// An error here is the file's: the records after it cannot be told apart.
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
    let encoding = evident.or(options.encoding.as_deref().map(text::labelled).transpose()?).unwrap_or(UTF_8);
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

/// Calls `next` until it has no record, or has failed.
fn stream<'a>(mut next: impl FnMut() -> Result<Option<Record>> + 'a) -> Records<'a> {
    let mut has_failed = false;
    Box::new(std::iter::from_fn(move || {
        let record = if has_failed { None } else { next().transpose() };
        record.inspect(|record| has_failed = record.is_err())
    }))
}
