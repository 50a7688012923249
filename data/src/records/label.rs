//! One image's label, and the record that the two make.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::scanner::RecordText;
use super::splits::split_name;
use crate::columns::{
    is_answer_column, is_image_column, is_messages_column, is_question_column, is_same_name, is_task,
};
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

/// The record of an image and its label. The label is the answer, unless it is a record already.
pub(super) fn record(image: String, mut label: Value, options: &ReadOptions) -> Value {
    if let Some(task) = task_of(&label, &image) {
        return task;
    }
    let is_record = is_record(&label, &image, options);
    let image_column = options.image_column.clone().unwrap_or("image".into());
    match label {
        Value::Object(mut members) if is_record => {
            members.retain(|(name, value)| {
                !(is_image_column(name, options) && value.holds(&|path| is_same_file(path, &image)))
            });
            members.insert(0, (image_column, Value::Text(image)));
            Value::Object(members)
        }
        _ => {
            let is_split = |(name, value): &mut (String, Value)| {
                is_same_name(name, "split") && value.as_text().and_then(split_name).is_some()
            };
            let split = match &mut label {
                Value::Object(members) => members.extract_if(.., is_split).last(),
                _ => None,
            };
            let (column, answer) = match label {
                _ if is_list_of_messages(&label) => ("messages", label),
                _ if label.items().first().is_some_and(is_turn_pair) => ("messages", label),
                Value::List(_) => ("text", Value::Text(label.to_string())),
                _ => ("text", label),
            };
            Value::Object(
                [(image_column, Value::Text(image)), (column.into(), answer)].into_iter().chain(split).collect(),
            )
        }
    }
}

/// A record has turns, or an answer beside its question or its image's name, or the keys that the config names.
fn is_record(label: &Value, image: &str, options: &ReadOptions) -> bool {
    let has = |test: &dyn Fn(&str, &Value) -> bool| label.members().iter().any(|(name, value)| test(name, value));
    let is_donuts = |answer: &Value| {
        *answer.nested_json().as_ref().unwrap_or(answer).first_of(&["gt_parse", "gt_parses"]) != Value::Null
    };
    // Among more keys, these are fields: a person's name has a prefix and a suffix too.
    let is_short = label.members().len() <= 3;
    let has_question = has(&|name, _| is_question_column(name, options));
    let has_own_name = has(&|name, value| is_image_column(name, options) && is_same_file(value, image));
    let has_prefix_and_suffix = ["prefix", "suffix"].iter().all(|key| !label.get(key).is_blank());
    options.names_answer()
        || has(&|name, list| is_messages_column(name, options) && list.is_nested())
        || has(&|name, answer| {
            is_answer_column(name, options) && (has_question || (is_short && has_own_name) || is_donuts(answer))
        })
        || (is_short && (has_prefix_and_suffix || is_turn_pair(label)))
}

fn is_turn_pair(value: &Value) -> bool {
    !value.first_of(&["user", "human"]).is_blank() && !value.get("assistant").is_blank()
}

/// Label Studio's task about `image`, if the label is one, or is an annotation as its storages save them.
fn task_of(label: &Value, image: &str) -> Option<Value> {
    let (data, annotations) = match label.get("task").get("data") {
        _ if is_task(label.members()) => (label.get("data"), label.first_of(&["annotations", "completions"]).clone()),
        data @ Value::Object(_) if label.get("result").is_nested() => (data, Value::List(vec![label.clone()])),
        _ => return None,
    };
    let mut data = data.members().to_vec();
    let mut paths = Vec::from_iter(data.iter_mut().map(|(_, value)| value).filter(|value| Source::is_image(value)));
    if let [only] = &mut paths[..] {
        **only = Value::Text(image.into());
    }
    Some(Value::object([("data", Value::Object(data)), ("annotations", annotations)]))
}

fn is_same_file(path: &Value, image: &str) -> bool {
    path.as_text().is_some_and(|path| Source::Path(path.into()).has_name_of(&Source::Path(image.into())))
}
