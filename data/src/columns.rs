//! A record's top-level keys, or columns, and their usual names. Case and punctuation in a name are ignored.

use anyhow::{Result, bail, ensure};

use crate::ReadOptions;
use crate::value::{Value, excerpt};

pub(crate) const MESSAGES: &[&str] = &["messages", "conversations", "conversation"];
pub(crate) const QUESTIONS: &[&str] = &["prompt", "question", "query", "instruction"];
pub(crate) const ANSWERS: &[&str] = &["text", "completion", "answer", "response", "output", "caption", "ground_truth"];
pub(crate) const IMAGES: &[&str] =
    &["images", "image_path", "image", "image_paths", "image_file", "image_file_name", "image_url", "img", "img_path"];
/// These may name an image, or only the file that a text came from.
pub(crate) const FILES: &[&str] = &["file_name", "file_names", "file_path", "file", "path", "pdf"];

pub(crate) fn is_known_column(name: &str, options: &ReadOptions) -> bool {
    let named = [&options.image_column, &options.prompt_column, &options.answer_column, &options.messages_column];
    let usual = [MESSAGES, QUESTIONS, ANSWERS, IMAGES, FILES].into_iter().flatten().copied();
    usual
        .chain(named.into_iter().filter_map(Option::as_deref))
        .any(|known| !known.is_empty() && is_same_name(name, known))
}

/// Whether `name` is the column that the config has `named`, or, if it names none, a `usual` one.
fn is_among(name: &str, named: Option<&str>, usual: &[&str]) -> bool {
    named.map_or_else(|| usual.iter().any(|known| is_same_name(name, known)), |named| is_same_name(name, named))
}

pub(crate) fn is_answer_column(name: &str, options: &ReadOptions) -> bool {
    is_among(name, options.answer_column.as_deref(), ANSWERS)
}

pub(crate) fn is_messages_column(name: &str, options: &ReadOptions) -> bool {
    is_among(name, options.messages_column.as_deref(), MESSAGES)
}

pub(crate) fn is_image_column(name: &str, options: &ReadOptions) -> bool {
    is_among(name, options.image_column.as_deref(), &[IMAGES, FILES].concat())
}

fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase)
}

pub(crate) fn is_same_name(a: &str, b: &str) -> bool {
    letters(a).eq(letters(b))
}

pub(crate) struct Columns {
    /// The columns that have not been taken yet.
    pub(crate) unused: Vec<(String, Value)>,
    all_names: Vec<String>,
}

impl Columns {
    pub(crate) fn new(record: Value) -> Result<Self> {
        let Value::Object(unused) = record else { bail!("this is not a JSON object; write each record as one") };
        Ok(Self { all_names: unused.iter().map(|(name, _)| name.clone()).collect(), unused })
    }

    /// All the record's column names, for an error message.
    pub(crate) fn names(&self) -> String {
        excerpt(format_args!("{:?}", self.all_names))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Value> {
        self.unused.iter().find(|(column, _)| is_same_name(column, name)).map(|(_, value)| value)
    }

    pub(crate) fn is_filled(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| !value.is_blank())
    }

    /// Removes a column and returns its value, or `Null` if it is missing. An exact match of the name is preferred.
    pub(crate) fn take(&mut self, name: &str) -> Result<Value> {
        let has_exact = self.unused.iter().any(|(column, _)| column == name);
        let is_meant =
            |(column, _): &mut (String, Value)| if has_exact { column == name } else { is_same_name(column, name) };
        let mut found = Vec::from_iter(self.unused.extract_if(.., is_meant));
        ensure!(found.len() < 2, "{name:?} stands twice in the record; keep one");
        Ok(found.pop().map(|(_, value)| value).unwrap_or_default())
    }

    /// The column that is `named` in the config's `data.{key}`, or else the only one with a `usual` name.
    pub(crate) fn choose<'a>(&self, key: &str, named: Option<&'a str>, usual: &[&'a str]) -> Result<Option<&'a str>> {
        if let Some(name) = named {
            ensure!(self.get(name).is_some(), "data.{key} is {name:?}, but the record has {}", self.names());
            return Ok(named);
        }
        let present = Vec::from_iter(usual.iter().copied().filter(|name| self.get(name).is_some()));
        ensure!(present.len() < 2, "any of {present:?} may be meant; set data.{key} to one of them");
        Ok(present.first().copied())
    }
}
