//! A record's top-level keys, or columns, and their usual names. Case and punctuation in a name are ignored.

use anyhow::{Result, bail, ensure};

use crate::ReadOptions;
use crate::image::Source;
use crate::value::{Value, excerpt};

pub(crate) const MESSAGES: &[&str] = &["messages", "conversations", "conversation"];
pub(crate) const QUESTIONS: &[&str] = &["prompt", "question", "query", "instruction"];
pub(crate) const ANSWERS: &[&str] = &["text", "completion", "answer", "response", "output", "caption", "ground_truth"];
/// Lists of answers, any of which is right. They count only where none of [`ANSWERS`] does.
pub(crate) const ALTERNATIVES: &[&str] = &["answers", "captions"];
pub(crate) const SYSTEM: &[&str] = &["system", "system_prompt", "system_message", "system_instruction"];
pub(crate) const IMAGES: &[&str] =
    &["images", "image_path", "image", "image_paths", "image_file", "image_file_name", "image_url", "img", "img_path"];
/// These may name an image, or only the file that a text came from.
pub(crate) const FILES: &[&str] = &["file_name", "file_names", "file_path", "file", "path", "pdf"];

pub(crate) fn is_known_column(name: &str, options: &ReadOptions) -> bool {
    let named = [&options.image_column, &options.prompt_column, &options.answer_column, &options.messages_column];
    let named = named.into_iter().flatten().chain(&options.field_columns);
    [MESSAGES, QUESTIONS, ANSWERS, ALTERNATIVES, IMAGES, FILES].iter().any(|usual| is_one_of(name, usual))
        || named.filter(|known| !known.is_empty()).any(|known| is_same_name(name, known))
}

pub(crate) fn is_one_of(name: &str, names: &[&str]) -> bool {
    names.iter().any(|known| is_same_name(name, known))
}

/// Whether `name` is the column that the config has `named`, or, if it names none, a `usual` one.
fn is_among(name: &str, named: Option<&str>, usual: &[&[&str]]) -> bool {
    named.map_or_else(|| usual.iter().any(|names| is_one_of(name, names)), |named| is_same_name(name, named))
}

/// Whether the column holds the answer, or a field of it that the config names.
pub(crate) fn is_answer_column(name: &str, options: &ReadOptions) -> bool {
    match &options.field_columns[..] {
        [] => is_among(name, options.answer_column.as_deref(), &[ANSWERS, ALTERNATIVES]),
        fields => fields.iter().any(|field| is_same_name(name, field)),
    }
}

pub(crate) fn is_question_column(name: &str, options: &ReadOptions) -> bool {
    is_among(name, options.prompt_column.as_deref(), &[QUESTIONS])
}

pub(crate) fn is_messages_column(name: &str, options: &ReadOptions) -> bool {
    is_among(name, options.messages_column.as_deref(), &[MESSAGES])
}

pub(crate) fn is_image_column(name: &str, options: &ReadOptions) -> bool {
    is_among(name, options.image_column.as_deref(), &[IMAGES, FILES])
}

/// Whether the name alone suggests an image, as `photo_id` does.
pub(crate) fn suggests_image(name: &str) -> bool {
    let name = name.to_lowercase();
    ["image", "img", "picture", "photo"].iter().any(|word| name.starts_with(word))
}

fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase)
}

pub(crate) fn is_same_name(a: &str, b: &str) -> bool {
    // Each record takes hundreds of these comparisons. Nearly all end within the names' common start.
    let mut rest = (a.as_bytes(), b.as_bytes());
    loop {
        match rest {
            ([], []) => return true,
            ([x, xs @ ..], [y, ys @ ..]) if *x == *y => rest = (xs, ys),
            ([b'_', xs @ ..], ys) | (xs, [b'_', ys @ ..]) => rest = (xs, ys),
            ([b'a'..=b'z', ..], [] | [b'a'..=b'z', ..]) | ([], [b'a'..=b'z', ..]) => return false,
            _ => return letters(a).eq(letters(b)),
        }
    }
}

/// Whether the value is one of Label Studio's tasks.
pub(crate) fn is_task(members: &[(String, Value)]) -> bool {
    let is_annotations = |name: &str| name == "annotations" || name == "completions";
    members.iter().any(|(name, value)| matches!(value, Value::Object(_)) && name == "data")
        && members.iter().any(|(name, value)| matches!(value, Value::List(_)) && is_annotations(name))
}

/// Whether a nested value is a whole record. One known key is not enough: a part, or a line of an answer, has a "text".
pub(crate) fn is_record(value: &Value, options: &ReadOptions) -> bool {
    let members = value.members();
    let has = |test: fn(&str, &ReadOptions) -> bool| members.iter().any(|(name, _)| test(name, options));
    let has_image =
        members.iter().any(|(name, value)| is_image_column(name, options) && value.holds(&Source::is_image));
    // A message or a pair of turns may have an image of its own.
    let is_inside_record = ["content", "value", "parts", "assistant"].iter().any(|key| *value.get(key) != Value::Null)
        && ["role", "from", "user", "human"].iter().any(|key| *value.get(key) != Value::Null);
    has(is_messages_column)
        || (has(is_answer_column) && (has(is_question_column) || has(is_image_column)))
        || (has_image && members.len() > 1 && !is_inside_record)
        || is_task(members)
}

/// Refuses an object that has a list for each column, as `Dataset.to_dict` and pandas' `to_json` write a table.
///
/// Unless it `is_whole_file`, one with `images` is a record whose answer happens to have an item for each image.
pub(crate) fn refuse_table(members: &[(String, Value)], is_whole_file: bool, options: &ReadOptions) -> Result<()> {
    let rows = |column: &Value| match column {
        Value::Object(cells) if cells.iter().all(|(index, _)| index.parse::<usize>().is_ok()) => cells.len(),
        _ => column.items().len(),
    };
    let is_images = |name: &str| is_image_column(name, options) && (is_whole_file || !name.ends_with('s'));
    let Some((images, paths)) = members.iter().find(|(name, _)| is_images(name)) else { return Ok(()) };
    // Messages and parts are lists too, but belong to one record.
    let is_of_one_record = |item: &Value| ["role", "from", "assistant"].iter().any(|key| *item.get(key) != Value::Null);
    let answers = members.iter().find(|(name, _)| is_answer_column(name, options) || is_messages_column(name, options));
    let column = answers.or(members.iter().find(|(name, _)| name != images).filter(|_| is_whole_file));
    if let Some((name, cells)) = column
        && rows(paths) > 1
        && rows(cells) == rows(paths)
        && !cells.items().iter().any(is_of_one_record)
    {
        bail!(
            "this is a table of columns, with {} rows in {:?} and {:?}; write a record for each row, as \
             `to_json(orient=\"records\")` does. If it is one example, write its answer as a string",
            rows(paths),
            excerpt(images),
            excerpt(name)
        );
    }
    Ok(())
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
        self.unused.iter().find_map(|(column, value)| is_same_name(column, name).then_some(value))
    }

    pub(crate) fn has_any(&self, names: &[&str]) -> bool {
        self.unused.iter().any(|(column, _)| is_one_of(column, names))
    }

    pub(crate) fn is_filled(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| !value.is_blank())
    }

    /// The first of `names` whose column is filled.
    pub(crate) fn first_filled<'a>(&self, names: &[&'a str]) -> Option<&'a str> {
        names.iter().copied().find(|name| self.is_filled(name))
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
