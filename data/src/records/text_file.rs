//! Tells JSON from CSV, and decodes either.

use std::cell::Cell;
use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Result, ensure};
use encoding_rs::UTF_8;
use infer::archive::{is_gz, is_zst};
use vlft_weights::files::is_lfs_pointer;

use super::data_file::DataFile;
use super::splits::Split;
use super::{json, table, wrapper};
use crate::{ReadOptions, text};

pub(super) fn open(mut source: BufReader<File>, path: &Path, split: Split, options: &ReadOptions) -> Result<DataFile> {
    let start = source.fill_buf()?.to_vec();
    let is_pipe = !source.get_ref().metadata()?.is_file();
    let pipe = Cell::new(is_pipe.then_some(source));
    let own_path = path.to_owned();
    let bytes = move || -> Result<Box<dyn BufRead>> {
        if let Some(pipe) = pipe.take() {
            return Ok(Box::new(pipe));
        }
        ensure!(!is_pipe, "it has to be read twice, which a pipe cannot be; save it as a file");
        Ok(Box::new(BufReader::new(File::open(&own_path)?)))
    };
    with_source(bytes, &start, path, (!is_pipe).then_some(split), options)
}

/// A text file that is in memory.
pub(crate) fn open_bytes(bytes: &[u8], path: &Path, options: &ReadOptions) -> Result<DataFile> {
    let shared = Rc::<[u8]>::from(bytes);
    with_source(move || Ok(Box::new(Cursor::new(shared.clone()))), bytes, path, Some(Split::Train), options)
}

/// Records are looked for inside a wrapping object only if there is a `split` to look for.
fn with_source(
    bytes: impl Fn() -> Result<Box<dyn BufRead>> + 'static,
    start: &[u8],
    path: &Path,
    split: Option<Split>,
    options: &ReadOptions,
) -> Result<DataFile> {
    let detected = text::detect_encoding(start)?;
    if detected.is_none() {
        refuse_binary(start)?;
    }
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let first = detected.unwrap_or(UTF_8).decode(start).0.trim_start().chars().next();
    let is_json = match (first, extension.as_str()) {
        (None | Some('{'), _) | (_, "json" | "jsonl" | "ndjson") => true,
        (Some(first), _) => first == '[' && !matches!(extension.as_str(), "csv" | "tsv"),
    };
    let encoding = detected.or(options.encoding.as_deref().map(text::labelled).transpose()?).unwrap_or(UTF_8);
    let utf8 = move || -> Result<Box<dyn Read>> { Ok(Box::new(text::to_utf8(bytes()?, encoding))) };
    let options = options.clone();
    if !is_json {
        return Ok(DataFile { is_sheet: true, ..DataFile::new(path, "CSV", move || table::read(utf8()?, &options)) });
    }
    let list = match split {
        Some(split) if first == Some('{') => wrapper::find_list(utf8()?, path, split, &options)?,
        _ => None,
    };
    let format = if list.is_some() { "JSON inside an object" } else { "JSON" };
    Ok(DataFile::new(path, format, move || json::read(utf8()?, list, &options)))
}

/// Tests for single formats, since `infer::get` would take a sheet that starts with "BM" or "MZ" for a binary file.
fn refuse_binary(start: &[u8]) -> Result<()> {
    ensure!(!is_gz(start) && !is_zst(start), "this is compressed; unpack it");
    ensure!(!is_lfs_pointer(start), "this is a Git LFS pointer; run `git lfs pull`");
    ensure!(!start.iter().take(16).any(|&byte| byte == 0), "this is not JSON, CSV, a workbook, Parquet or Arrow");
    Ok(())
}
