//! Entry points for the targets in tests/fuzz. They parse their input, and open no file that it names.

use std::io::Cursor;

use crate::conversation::expand_pages;
use crate::image::Document;
use crate::{ReadOptions, layout, records};

/// The number of good records in a text file whose name is `name`.
pub fn records(name: &str, bytes: &[u8]) -> usize {
    let options = ReadOptions { prompt: Some("Read it.".into()), ..ReadOptions::default() };
    let records = records::read_text(Cursor::new(bytes), name.as_ref(), &options).into_iter().flatten();
    let values = records.map_while(Result::ok).flat_map(|record| record.value);
    let conversations = values.flat_map(|value| layout::conversation(value, &options));
    conversations
        .flat_map(|mut conversation| expand_pages(&mut conversation.messages, &vec![2; conversation.images.len()]))
        .count()
}

/// The number of good pages in an image file.
pub fn pages(bytes: &[u8]) -> usize {
    let Ok(mut document) = Document::open(bytes.to_vec()) else { return 0 };
    (0..document.pages()).flat_map(|index| document.page(index)).count()
}
