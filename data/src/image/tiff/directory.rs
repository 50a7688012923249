//! Rewrites a page's tags in place, so that the `tiff` crate sees a kind of page that it reads well.

use tiff::tags::{Tag, Type};

/// An image file directory: a count, the entries, and the offset of the next directory. An entry is a tag and a type,
/// of two bytes each, a count and a value.
pub(super) struct Directory<'a> {
    file: &'a mut [u8],
    offset: usize,
    /// The size of an offset, a count or a value: 8 in a BigTIFF, whose magic number is 43, and otherwise 4.
    width: usize,
}

impl<'a> Directory<'a> {
    /// `file` starts with a TIFF's signature.
    pub(super) fn at(file: &'a mut [u8], offset: u64) -> Self {
        let width = if file[2..4].contains(&43) { 8 } else { 4 };
        let offset = file.len().min(offset as usize);
        Self { file, offset, width }
    }

    /// The offset of the file's first directory.
    pub(super) fn first(file: &mut [u8]) -> Option<u64> {
        let header = Directory::at(file, 0);
        header.read(header.width, header.width)
    }

    pub(super) fn next(&self) -> Option<u64> {
        let end = self.entries().last()? + self.entry_bytes();
        self.read(end, self.width).filter(|&offset| offset > 0)
    }

    /// Points the file's header here.
    pub(super) fn make_first(&mut self) {
        self.write(self.width, self.width, self.offset as u64);
    }

    pub(super) fn has(&self, tag: Tag) -> bool {
        !self.find(tag).is_empty()
    }

    pub(super) fn rename(&mut self, tag: Tag, new: Tag) {
        for entry in self.find(tag) {
            self.write(entry, 2, new.to_u16().into());
        }
    }

    /// Replaces the tag's value, if the page has the tag.
    pub(super) fn set(&mut self, tag: Tag, value: u32) {
        for entry in self.find(tag) {
            self.write(entry + 2, 2, Type::LONG.to_u16().into());
            self.write(entry + 4, self.width, 1);
            self.write(entry + 4 + self.width, 4, value.into());
        }
    }

    fn entry_bytes(&self) -> usize {
        4 + 2 * self.width
    }

    /// The offsets of the entries that lie within the file.
    fn entries(&self) -> impl Iterator<Item = usize> {
        let count_bytes = if self.width == 8 { 8 } else { 2 };
        let count = self.read(self.offset, count_bytes).unwrap_or(0).min(u16::MAX.into());
        let offsets = (self.offset + count_bytes..).step_by(self.entry_bytes()).take(count as usize);
        offsets.take_while(|entry| entry + self.entry_bytes() <= self.file.len())
    }

    fn find(&self, tag: Tag) -> Vec<usize> {
        self.entries().filter(|&entry| self.read(entry, 2) == Some(tag.to_u16().into())).collect()
    }

    fn is_little_endian(&self) -> bool {
        self.file[0] == b'I'
    }

    fn read(&self, at: usize, length: usize) -> Option<u64> {
        let bytes = self.file.get(at..at + length)?.iter();
        let append = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
        Some(if self.is_little_endian() { bytes.rfold(0, append) } else { bytes.fold(0, append) })
    }

    fn write(&mut self, at: usize, length: usize, number: u64) {
        let bytes =
            if self.is_little_endian() { &number.to_le_bytes()[..length] } else { &number.to_be_bytes()[8 - length..] };
        self.file[at..at + length].copy_from_slice(bytes);
    }
}
