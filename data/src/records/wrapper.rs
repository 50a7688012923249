//! Finds the records in a file that is one object, such as `{"version": 2, "data": [...]}`, as a stream.

use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::label;
use super::scanner::{RecordText, Scanner};
use super::splits::{Split, split_name};
use crate::ReadOptions;
use crate::columns::{
    SYSTEM, is_answer_column, is_image_column, is_known_column, is_messages_column, is_one_of, is_record,
};
use crate::image::Source;
use crate::value::{Nesting, Value, excerpt};

/// How many objects may lie around the list.
const DEEPEST: usize = 3;
/// The search ends after this many keys.
const MOST_KEYS: usize = 1000;

struct List {
    keys: Vec<String>,
    /// Of its `[`, in the decoded text.
    offset: u64,
}

struct Search<'a> {
    scanner: Scanner,
    options: &'a ReadOptions,
    lists: Vec<List>,
    other_keys: Vec<String>,
}

enum Verdict {
    /// The object is a record, or has something that each of its records would lack, such as a prompt.
    Record,
    Broken,
    Whole,
}

/// The offset of the list that holds the `split`'s records, or `None` if the file is no wrapper.
pub(super) fn find_list(
    source: Box<dyn Read>,
    path: &Path,
    split: Split,
    options: &ReadOptions,
) -> Result<Option<u64>> {
    let mut search = Search { scanner: Scanner::new(source), options, lists: Vec::new(), other_keys: Vec::new() };
    let verdict = search.object(&[])?;
    if search.lists.is_empty() || matches!(verdict, Verdict::Record) {
        return Ok(None);
    }
    let line = search.scanner.line;
    let is_whole = matches!(verdict, Verdict::Whole);
    ensure!(is_whole, "the object around the records breaks off on line {line}; the file is cut short, or is not JSON");
    if search.next()?.is_some() {
        return Ok(None);
    }
    let Search { lists, other_keys, .. } = search;
    let of_split = |name: &str| {
        Vec::from_iter(lists.iter().filter(|list| list.keys.iter().any(|key| split_name(key) == Some(name))))
    };
    let chosen = split.names().iter().map(|name| of_split(name)).find(|lists| !lists.is_empty());
    let is_held_out = |list: &List| list.keys.iter().any(|key| split.excludes(key)) && split == Split::Train;
    let list = match (chosen.as_deref(), &lists[..]) {
        (Some(&[list]), _) => list,
        (None, [list]) if !is_held_out(list) => list,
        _ => bail!(
            "it has records under {}, and none or several of those are {:?}; save the list that is meant as a file",
            excerpt(format_args!("{:?}", Vec::from_iter(lists.iter().map(|list| list.keys.join("."))))),
            split.names()[0]
        ),
    };
    let others = excerpt(format_args!("{other_keys:?}"));
    let beside = if other_keys.is_empty() { String::new() } else { format!(", and nothing of {others}") };
    log::info!("{}: reading the records under {:?}{beside}", path.display(), excerpt(list.keys.join(".")));
    Ok(Some(list.offset))
}

/// The records of `{"a.png": answer, ...}`, or of an object that has each record under an id, each with its key.
pub(super) fn keyed_records(object: &Value, options: &ReadOptions) -> Option<Vec<(String, Value)>> {
    let members = Some(object.members()).filter(|members| !members.is_empty())?;
    let record = |(key, value): &(String, Value)| {
        let record = if is_record(value, options) && !is_known_column(key, options) && !Source::names_image(key) {
            value.clone()
        } else {
            label::record(Source::names_image(key).then(|| key.clone())?, value.clone(), options)
        };
        Some((key.clone(), record))
    };
    members.iter().map(record).collect()
}

impl Search<'_> {
    /// The next byte that is not white space, which stays untaken.
    fn next(&mut self) -> Result<Option<u8>> {
        while self.scanner.take_if(|byte| byte.is_ascii_whitespace())? {}
        Ok(self.scanner.peek()?)
    }

    fn take(&mut self, expected: u8) -> Result<bool> {
        self.next()?;
        Ok(self.scanner.take_if(|byte| byte == expected)?)
    }

    /// Takes a key or a value, and parses it if it `is_needed`. One that is not JSON is null.
    fn value(&mut self, is_needed: bool) -> Result<Value> {
        let mut text = RecordText::default();
        let mut nesting = Nesting::default();
        while let Some(byte) = self.scanner.peek()?.filter(|byte| !(nesting.is_closed() && b",:]}".contains(byte))) {
            self.scanner.take()?;
            nesting.advance(byte);
            text.extend(&[byte]);
            if nesting.is_in_plain_text() {
                self.scanner.take_plain(&mut text);
            }
        }
        let text = text.into_text().ok().filter(|_| is_needed);
        Ok(text.and_then(|text| Value::parse(&text).ok()).unwrap_or_default())
    }

    fn object(&mut self, outer_keys: &[String]) -> Result<Verdict> {
        self.take(b'{')?;
        while !self.take(b'}')? {
            let Value::Text(key) = self.value(true)? else { return Ok(Verdict::Broken) };
            if !self.take(b':')? {
                return Ok(Verdict::Broken);
            }
            let keys = [outer_keys, std::slice::from_ref(&key)].concat();
            let is_of_record = is_known_column(&key, self.options) || is_one_of(&key, SYSTEM);
            let lists_before = self.lists.len();
            let first = match self.next()? {
                Some(b'[') => self.list(keys)?,
                Some(b'{') if keys.len() < DEEPEST && !is_of_record && !is_metadata(&key) => {
                    match self.object(&keys)? {
                        Verdict::Whole => Value::Null,
                        verdict => return Ok(verdict),
                    }
                }
                _ => self.value(true)?,
            };
            if self.lists.len() == lists_before {
                let names_image = Source::is_image(&first) || Source::names_image(&key);
                if is_of_record || names_image || self.other_keys.len() == MOST_KEYS {
                    return Ok(Verdict::Record);
                }
                self.other_keys.push(key);
            }
            if !self.take(b',')? && self.next()? != Some(b'}') {
                return Ok(Verdict::Broken);
            }
        }
        Ok(Verdict::Whole)
    }

    /// Takes a list, notes it if it is one of records, and returns its first item.
    fn list(&mut self, keys: Vec<String>) -> Result<Value> {
        let offset = self.scanner.offset;
        self.take(b'[')?;
        let first = self.value(true)?;
        // Under a known key are a record's own turns, or COCO's `images`, whose answers are in another list.
        let has =
            |test: fn(&str, &ReadOptions) -> bool| first.members().iter().any(|(name, _)| test(name, self.options));
        let is_whole = match keys.last().filter(|key| is_known_column(key, self.options)) {
            Some(key) => has(is_messages_column) || (is_image_column(key, self.options) && has(is_answer_column)),
            None => is_record(&first, self.options),
        };
        if is_whole {
            self.lists.push(List { keys, offset });
        }
        while self.take(b',')? {
            self.value(false)?;
        }
        self.take(b']')?;
        Ok(first)
    }
}

/// An object under such a key describes the data set, and may have a "path" or a "prompt" that belongs to no record.
fn is_metadata(key: &str) -> bool {
    is_one_of(key, &["meta", "metadata", "info", "schema", "config", "features"])
}
