//! One image's label, and the record that the two make.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::scanner::RecordText;
use crate::columns::{is_answer_column, is_image_column, is_messages_column, is_question_column};
use crate::conversation::is_list_of_messages;
use crate::image::Source;
use crate::limits::{MIB, TEXT_BYTES};
use crate::value::Value;
use crate::{ReadOptions, text};

/// A label's JSON, or its text without the white space around it.
pub(super) fn read(path: &Path, options: &ReadOptions) -> Result<Value> {
    ensure!(path.metadata()?.is_file(), "this is not a file");
    let mut bytes = Vec::new();
    File::open(path)?.take(TEXT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= TEXT_BYTES, "it is longer than the limit of {} MiB for a label", TEXT_BYTES / MIB);
    ensure!(!vlft_weights::files::is_lfs_pointer(&bytes), "this is a Git LFS pointer; run `git lfs pull`");
    let named = options.encoding.as_deref().map(text::labelled).transpose()?;
    let encoding = text::detect_encoding(&bytes)?.or(named).unwrap_or(encoding_rs::UTF_8);
    let mut utf8 = RecordText::default();
    text::to_utf8(&bytes[..], encoding).read_to_end(&mut utf8.bytes)?;
    let text = Value::Text(utf8.into_text()?.replace("\r\n", "\n").replace('\r', "\n").trim().to_owned());
    let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let label = match text.as_text().filter(|json| is_json && !json.is_empty()) {
        Some(json) => Value::parse(json).context("this is not JSON; correct it, or write it with `json.dumps`")?,
        None => text.nested_json().unwrap_or(text),
    };
    let is_labelme = ["shapes", "imagePath"].iter().all(|key| *label.get(key) != Value::Null);
    ensure!(!is_labelme, "this is LabelMe's list of shapes, and no answer; write what the model is to answer");
    Ok(label)
}

/// The record of an image and its label. The label is the answer, unless it has messages, or a question and an answer,
/// or the config names the keys to take from it.
pub(super) fn record(image: String, label: Value, options: &ReadOptions) -> Value {
    let has = |test: fn(&str, &ReadOptions) -> bool| label.members().iter().any(|(name, _)| test(name, options));
    let has_turns = label.members().iter().any(|(name, list)| is_messages_column(name, options) && list.is_nested());
    let is_record = has_turns || (has(is_question_column) && has(is_answer_column)) || options.names_answer();
    let image_column = options.image_column.clone().unwrap_or("image".into());
    match label {
        Value::Object(mut members) if is_record => {
            members.retain(|(name, value)| {
                !(is_image_column(name, options) && value.holds(&|path| is_same_file(path, &image)))
            });
            members.insert(0, (image_column, Value::Text(image)));
            Value::Object(members)
        }
        label => {
            let (column, answer) = match label {
                _ if is_list_of_messages(&label) => ("messages", label),
                Value::List(_) => ("text", Value::Text(label.to_string())),
                _ => ("text", label),
            };
            Value::object([(&image_column, Value::Text(image)), (column, answer)])
        }
    }
}

fn is_same_file(path: &Value, image: &str) -> bool {
    path.as_text().is_some_and(|path| Source::Path(path.into()).has_name_of(&Source::Path(image.into())))
}
