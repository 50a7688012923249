//! Arrow files, as `save_to_disk` and Feather write them. Each is rewritten as Parquet, so that one reader spells the
//! values of both.

use std::fs::File;
use std::io::{BufWriter, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result};
use arrow_array::RecordBatchReader;
use arrow_ipc::reader::{FileReader, StreamReader};
use parquet::arrow::ArrowWriter;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use crate::isolation;

const FILE_SIGNATURE: &[u8; 6] = b"ARROW1";
const STREAM_SIGNATURE: [u8; 4] = [0xff; 4];
/// Rows are handed to the writer this many at a time, which bounds its pages where they hold images.
const ROWS_AHEAD: usize = 8;

pub(super) fn is_arrow(start: &[u8]) -> bool {
    start.starts_with(FILE_SIGNATURE) || start.starts_with(&STREAM_SIGNATURE)
}

/// Returns an unnamed temporary file. The work is done in a child process, under its limits.
pub(super) fn to_parquet(path: &Path) -> Result<File> {
    let parquet = tempfile::tempfile().context("cannot make a temporary file; point TMPDIR at a folder with room")?;
    let remedy = "save the data set again with smaller rows, and keep large images in files";
    isolation::run(path.metadata()?.len() as usize, remedy, |_| {
        let damaged = "this Arrow file is cut short or damaged; copy or write it again";
        let batches = batches(path).context(damaged)?;
        let schema = batches.schema();
        // `datasets` keeps its features there, with each `ClassLabel`'s names.
        let notes = schema.metadata().iter().map(|(key, value)| KeyValue::new(key.clone(), value.clone()));
        let properties = WriterProperties::builder()
            .set_key_value_metadata(Some(notes.collect()))
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_write_batch_size(ROWS_AHEAD);
        // An earlier attempt may have been stopped halfway.
        parquet.set_len(0)?;
        (&parquet).rewind()?;
        let mut writer = ArrowWriter::try_new(BufWriter::new(&parquet), schema, Some(properties.build()))?;
        for batch in batches {
            writer.write(&batch.context(damaged)?)?;
            writer.flush()?;
        }
        Ok(writer.close().map(drop)?)
    })?;
    Ok(parquet)
}

fn batches(path: &Path) -> Result<Box<dyn RecordBatchReader>> {
    let mut file = File::open(path)?;
    let mut start = [0; FILE_SIGNATURE.len()];
    file.read_exact(&mut start)?;
    file.rewind()?;
    Ok(match &start {
        FILE_SIGNATURE => Box::new(FileReader::try_new_buffered(file, None)?),
        _ => Box::new(StreamReader::try_new_buffered(file, None)?),
    })
}
