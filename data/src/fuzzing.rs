//! Entry points for the targets in tests/fuzz. They parse their input, and open no file that it names.

use crate::conversation::expand_pages;
use crate::image::Document;
use crate::{ReadOptions, layout, records};

/// The number of good records in a text file whose name is `name`.
pub fn records(name: &str, bytes: &[u8]) -> usize {
    let options = ReadOptions { prompt: Some("Read it.".into()), ..ReadOptions::default() };
    let Ok(file) = records::open_bytes(bytes, name.as_ref(), &options) else { return 0 };
    let context = layout::Context { options: &options, markers: &Default::default(), is_sheet: file.is_sheet };
    let conversations = file.values().into_iter().flatten().flat_map(|value| layout::conversation(value, &context));
    conversations
        .flat_map(|mut conversation| expand_pages(&mut conversation.messages, &vec![2; conversation.images.len()]))
        .count()
}

/// The number of good pages in an image file.
pub fn pages(bytes: &[u8]) -> usize {
    let Ok(mut document) = Document::open(bytes.to_vec()) else { return 0 };
    (0..document.pages()).flat_map(|index| document.page(index)).count()
}
