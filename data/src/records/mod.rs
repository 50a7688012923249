//! A data file as a stream of records. Each file format has a module, which [`DataFile::open`] chooses by the content.

mod arrow;
mod cell_text;
mod data_file;
mod folder;
mod header;
mod json;
mod label;
mod label_files;
mod parquet;
mod scanner;
mod split_column;
mod splits;
mod table;
mod text_file;
mod workbook;
mod wrapper;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result};
use infer::archive::is_zip;

use crate::ReadOptions;
pub(crate) use data_file::{DataFile, Record};
use folder::Contents;
pub(crate) use split_column::SplitColumn;
pub use splits::Split;
pub(crate) use text_file::open_bytes;

/// The file at `path`, or those that hold the `split` of a folder.
pub(crate) fn open_all(path: &Path, split: Split, options: &ReadOptions) -> Result<Vec<DataFile>> {
    let open = |file: &Path| open(file, split, options).with_context(|| DataFile::unreadable(file));
    if !path.is_dir() {
        return Ok(vec![open(path)?]);
    }
    match folder::contents(path, split, options)? {
        Contents::LabelFiles(labels) => Ok(vec![labels.open(options)]),
        Contents::DataFiles(files) => {
            let more = if files.len() > 1 { format!(" and {} more", files.len() - 1) } else { String::new() };
            log::info!("reading {}{more}", files[0].display());
            let of_split = |file: &Path| {
                splits::by_image_folder(open(file)?, split, options).with_context(|| DataFile::unreadable(file))
            };
            files.iter().map(|file| of_split(file)).collect()
        }
    }
}

fn open(path: &Path, split: Split, options: &ReadOptions) -> Result<DataFile> {
    let mut source = BufReader::new(File::open(path)?);
    match source.fill_buf()? {
        start if start.starts_with(b"PAR1") => parquet::open(source.into_inner(), path, "Parquet", options),
        start if arrow::is_arrow(start) => parquet::open(arrow::to_parquet(path)?, path, "Arrow", options),
        // `is_doc` matches the container of all old Office files, .xls too.
        start if is_zip(start) || infer::doc::is_doc(start) => workbook::open(path, split, options),
        _ => text_file::open(source, path, split, options),
    }
}
