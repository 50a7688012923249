//! Walks through UTF-8 text, counting lines.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Result, anyhow, ensure};

use crate::limits::{MIB, RECORD_BYTES};

/// Returns `\n` for each of the line ends `\n`, `\r\n` and `\r`.
pub(super) struct Scanner {
    reader: BufReader<Box<dyn Read>>,
    pub(super) line: usize,
    /// The number of bytes that have been taken.
    pub(super) offset: u64,
}

impl Scanner {
    pub(super) fn new(source: Box<dyn Read>) -> Self {
        Self { reader: BufReader::new(source), line: 1, offset: 0 }
    }

    fn consume(&mut self, bytes: usize) {
        self.reader.consume(bytes);
        self.offset += bytes as u64;
    }

    pub(super) fn peek(&mut self) -> io::Result<Option<u8>> {
        Ok(self.reader.fill_buf()?.first().map(|&byte| if byte == b'\r' { b'\n' } else { byte }))
    }

    pub(super) fn take(&mut self) -> io::Result<Option<u8>> {
        let Some(&byte) = self.reader.fill_buf()?.first() else { return Ok(None) };
        self.consume(1);
        if byte == b'\r' && self.reader.fill_buf()?.starts_with(b"\n") {
            self.consume(1);
        }
        let is_line_end = matches!(byte, b'\r' | b'\n');
        self.line += usize::from(is_line_end);
        Ok(Some(if is_line_end { b'\n' } else { byte }))
    }

    /// Takes all buffered bytes before the next quote, backslash or line end. This is the fast path for base64 images.
    pub(super) fn take_plain(&mut self, text: &mut RecordText) {
        let bytes = self.reader.buffer();
        let length = bytes.iter().position(|byte| matches!(byte, b'"' | b'\\' | b'\r' | b'\n')).unwrap_or(bytes.len());
        text.extend(&bytes[..length]);
        self.consume(length);
    }

    pub(super) fn take_if(&mut self, test: impl Fn(u8) -> bool) -> io::Result<bool> {
        let is_match = self.peek()?.is_some_and(test);
        if is_match {
            self.take()?;
        }
        Ok(is_match)
    }
}

/// A record's text. Bytes past the size limit are dropped, so that the next record can still be found.
#[derive(Default)]
pub(super) struct RecordText {
    pub(super) bytes: Vec<u8>,
    is_too_long: bool,
}

impl RecordText {
    pub(super) fn extend(&mut self, bytes: &[u8]) {
        self.is_too_long |= self.bytes.len() + bytes.len() > RECORD_BYTES;
        if !self.is_too_long {
            self.bytes.extend_from_slice(bytes);
        }
    }

    pub(super) fn into_text(self) -> Result<String> {
        let limit = RECORD_BYTES / MIB;
        ensure!(!self.is_too_long, "the record is longer than the limit of {limit} MiB; keep large images in files");
        String::from_utf8(self.bytes).map_err(|error| {
            let bytes = error.as_bytes();
            let at = error.utf8_error().valid_up_to();
            let around = String::from_utf8_lossy(&bytes[at.saturating_sub(30)..bytes.len().min(at + 30)]);
            anyhow!(
                "this is not UTF-8, or not what data.encoding says: {around:?}; save the file as UTF-8, or name its \
                 encoding in data.encoding, such as \"windows-1252\""
            )
        })
    }
}
