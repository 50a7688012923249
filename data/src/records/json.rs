//! Cuts JSONL, or one JSON array, into its records without holding the file in memory.
//!
//! serde_json parses each record, but its `StreamDeserializer` cannot find them: it stops for good at the first broken
//! record or Python `NaN`, takes a whole array as one value, and has no limit on a record's size.

use std::io::Read;

use anyhow::{Result, anyhow, bail};

use super::data_file::{Record, Records, stream};
use super::scanner::{RecordText, Scanner};
use super::wrapper::keyed_records;
use crate::ReadOptions;
use crate::columns::refuse_table;
use crate::value::{Nesting, Value, excerpt};

struct Reader {
    scanner: Scanner,
    options: ReadOptions,
    is_in_array: bool,
    /// The array is inside an object, whose rest is not read.
    is_wrapped: bool,
    record_count: usize,
    /// The line on which the previous record began.
    last_line: usize,
    /// The records of a file that is one object, with a key for each.
    keyed: std::vec::IntoIter<(String, Value)>,
}

/// `list` is the offset of the records' array, if that is inside an object.
pub(super) fn read(source: Box<dyn Read>, list: Option<u64>, options: &ReadOptions) -> Result<Records> {
    let mut reader = Reader {
        scanner: Scanner::new(source),
        options: options.clone(),
        is_in_array: false,
        is_wrapped: list.is_some(),
        record_count: 0,
        last_line: 0,
        keyed: Default::default(),
    };
    while reader.scanner.offset < list.unwrap_or(0) && reader.scanner.take()?.is_some() {}
    reader.skip_gap()?;
    reader.is_in_array = reader.scanner.take_if(|byte| byte == b'[')?;
    Ok(stream(move || reader.next_record()))
}

impl Reader {
    /// Skips white space, commas, and the byte order marks that concatenated files have between records.
    fn skip_gap(&mut self) -> Result<()> {
        let is_gap = |byte: u8| byte.is_ascii_whitespace() || ",\u{feff}".as_bytes().contains(&byte);
        while self.scanner.take_if(is_gap)? {}
        Ok(())
    }

    fn next_record(&mut self) -> Result<Option<Record>> {
        if let Some((key, value)) = self.keyed.next() {
            return Ok(Some(Record { place: format!(", key {:?}", excerpt(key)), value: Ok(value) }));
        }
        self.skip_gap()?;
        if self.is_in_array && self.scanner.take_if(|byte| byte == b']')? {
            self.is_in_array = false;
            self.skip_gap()?;
        }
        let line = self.scanner.line;
        if self.scanner.peek()?.is_none() || (self.is_wrapped && !self.is_in_array) {
            return if self.is_in_array { bail!("the array has no end; the file is cut short") } else { Ok(None) };
        }
        let (text, nesting) = self.cut()?;
        if self.is_in_array && !nesting.is_closed() {
            let cause = parse(text, line).err().map_or_else(String::new, |cause| format!(": {cause:#}"));
            bail!("the record on line {line} has no end, so the file is cut short or lacks a bracket or quote{cause}");
        }
        self.record_count += 1;
        let shares_line = std::mem::replace(&mut self.last_line, line) == line;
        let place = if shares_line { format!(":{line}, record {}", self.record_count) } else { format!(":{line}") };
        let mut value = parse(text, line);
        if self.record_count == 1 && !self.is_in_array {
            self.skip_gap()?;
            match value {
                Err(cause) if nesting.check_limits().is_err() => {
                    value =
                        Err(anyhow!("{cause:#}. If it holds many records, save them as a list, or one on each line"));
                }
                Ok(ref whole) if self.scanner.peek()?.is_none() => {
                    refuse_table(whole.members(), true, &self.options)?;
                    if let Some(records) = keyed_records(whole, &self.options) {
                        self.keyed = records.into_iter();
                        return self.next_record();
                    }
                }
                _ => {}
            }
        }
        Ok(Some(Record { place, value }))
    }

    /// Outside an array a record ends with its line, unless it is still open and the next line is indented or closes
    /// it. So a broken line does not swallow the records after it.
    fn cut(&mut self) -> Result<(RecordText, Nesting)> {
        let mut text = RecordText::default();
        let mut nesting = Nesting::default();
        let mut last = None;
        while let Some(byte) = self.scanner.peek()? {
            let ends = match (self.is_in_array, nesting.is_closed()) {
                (true, is_closed) => is_closed && matches!(byte, b',' | b']'),
                (false, true) => byte == b'\n' || (byte == b'{' && text.bytes.trim_ascii_end().ends_with(b"}")),
                (false, false) => last == Some(b'\n') && !matches!(byte, b' ' | b'\t' | b'}' | b']'),
            };
            if ends {
                break;
            }
            self.scanner.take()?;
            nesting.advance(byte);
            text.extend(&[byte]);
            if byte != b'\n' && nesting.is_in_plain_text() {
                self.scanner.take_plain(&mut text);
            }
            last = Some(byte);
        }
        Ok((text, nesting))
    }
}

/// `line` is where the record starts in the file. An error's line number is converted to the file's.
fn parse(text: RecordText, line: usize) -> Result<Value> {
    Value::parse(text.into_text()?.trim_end().trim_end_matches(',')).map_err(|error| {
        let Some(syntax) = error.downcast_ref::<serde_json::Error>() else { return error };
        let record_line = format!("line {} ", syntax.line());
        let file_line = if syntax.line() > 1 { format!("line {} ", line + syntax.line() - 1) } else { String::new() };
        anyhow!(
            "this is not JSON ({}); write each record as one whole object",
            syntax.to_string().replace(&record_line, &file_line)
        )
    })
}
