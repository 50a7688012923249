//! What bounds the time and memory that a bad file can take. docs/data.md states each.

use std::fmt;
use std::time::Duration;

pub(crate) const MIB: usize = 1 << 20;

/// Of a line or row, its embedded images included.
pub(crate) const RECORD_BYTES: usize = 64 * MIB;
/// Of JSON values or cells in a record.
pub(crate) const RECORD_VALUES: usize = 100_000;
pub(crate) const NESTING: usize = 64;
/// Of a conversation's text: about a million tokens.
pub(crate) const TEXT_BYTES: usize = 4 * MIB;
pub(crate) const MESSAGES: usize = 1000;

pub(crate) const IMAGE_BYTES: usize = 512 * MIB;
pub(crate) const PIXELS: u64 = 250_000_000;
pub(crate) const PAGES: usize = 500;

/// Of the memory for decoding a PDF, a Parquet file or a template, beside four times the file's size.
pub(crate) const DECODING_BYTES: usize = 1024 * MIB;
/// Of the processor time for decoding one of them. A development build takes several times as long.
pub(crate) const DECODING_TIME: Duration = Duration::from_secs(if cfg!(debug_assertions) { 8 } else { 4 });
/// What each MiB of the file adds to that, and each page of a PDF.
pub(crate) const TIME_PER_MIB: Duration = Duration::from_secs(if cfg!(debug_assertions) { 8 } else { 1 });
pub(crate) const TIME_PER_PAGE: Duration = Duration::from_millis(if cfg!(debug_assertions) { 2000 } else { 250 });
/// Of the bad records before the first good one.
pub(crate) const LEADING_FAULTS: usize = 100_000;

/// Of a chat template, and of what it may add to twice the conversation's text.
pub(crate) const TEMPLATE_BYTES: usize = MIB;
/// For one rendering. An instruction costs one, and so do 64 bytes of data.
pub(crate) const TEMPLATE_FUEL: u64 = 2_000_000;

/// An error's context that says that no record is to blame: reading stops, and nothing is skipped for it.
#[derive(Debug)]
pub(crate) struct Fatal(pub(crate) String);

impl fmt::Display for Fatal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}
