//! Limits on the time and memory that a bad file can take. docs/data.md states each.

use std::fmt;
use std::time::Duration;

pub(crate) const MIB: usize = 1 << 20;

/// The size of one line or row, with its embedded images.
pub(crate) const RECORD_BYTES: usize = 64 * MIB;
/// The number of JSON values or cells in a record.
pub(crate) const RECORD_VALUES: usize = 100_000;
pub(crate) const NESTING: usize = 64;
/// The size of a conversation's text: about a million tokens.
pub(crate) const TEXT_BYTES: usize = 4 * MIB;
pub(crate) const MESSAGES: usize = 1000;
/// The number of bad records before the first good one.
pub(crate) const LEADING_FAULTS: usize = 100_000;
/// What a workbook's XML, and the text of its cells, may each unpack to: this, and so many times the file's size.
pub(crate) const WORKBOOK_BYTES: u64 = 64 * MIB as u64;
pub(crate) const WORKBOOK_EXPANSION: u64 = 100;
/// The number of entries in a folder of label files with its subfolders, and how deep those lie.
pub(crate) const FOLDER_ENTRIES: usize = 2_000_000;
pub(crate) const FOLDER_DEPTH: usize = 8;

pub(crate) const IMAGE_BYTES: usize = 512 * MIB;
pub(crate) const PIXELS: u64 = 250_000_000;
pub(crate) const PAGES: usize = 500;

/// The memory for decoding a PDF, a HEIC, a binary data file or a template. Four times the file's size is added.
pub(crate) const DECODING_BYTES: usize = 1024 * MIB;
/// The CPU time for decoding one, and what each MiB, PDF page or megapixel of a HEIC adds. A debug build gets more.
pub(crate) const DECODING_TIME: Duration = Duration::from_secs(if cfg!(debug_assertions) { 8 } else { 4 });
pub(crate) const TIME_PER_MIB: Duration = Duration::from_secs(if cfg!(debug_assertions) { 8 } else { 1 });
pub(crate) const TIME_PER_PAGE: Duration = Duration::from_millis(if cfg!(debug_assertions) { 2000 } else { 250 });
pub(crate) const TIME_PER_MEGAPIXEL: Duration = TIME_PER_PAGE;

/// The size of a chat template. Its output may be this much longer than twice the conversation's text.
pub(crate) const TEMPLATE_BYTES: usize = MIB;
/// minijinja's fuel for one rendering. An instruction costs one unit, and so do 64 bytes of data.
pub(crate) const TEMPLATE_FUEL: u64 = 2_000_000;

/// Marks an error that is not the record's fault. Reading stops, even with `data.skip_bad_records`.
#[derive(Debug)]
pub(crate) struct Fatal(pub(crate) String);

impl fmt::Display for Fatal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}
