//! The text to train on, from an answer that is a string, a number, an object or a list.

use std::borrow::Cow;
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use regex::Regex;

use crate::ReadOptions;
use crate::value::{Value, excerpt};

/// Matches a dict or a list of strings as Python prints it.
static PRINTED_BY_PYTHON: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)^(?:\[?\{(?:'[^'\n]*'|[0-9]+): .*\}\]?|\['.*'\])$").expect("the pattern is valid")
});

const SPREADSHEET_ERRORS: [&str; 7] = ["#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!", "#SPILL!"];

pub(super) fn text(answer: &Value, options: &ReadOptions) -> Result<String> {
    if let Some(wrapper) = donut_wrapper(answer) {
        return match (wrapper.get("gt_parse"), wrapper.get("gt_parses").items()) {
            (Value::Null, [parse]) => text(parse, options),
            (Value::Null, _) => bail!("\"gt_parses\" has several answers; keep one, or make each a record"),
            (parse, _) => text(parse, options),
        };
    }
    match answer {
        Value::Text(string) | Value::Literal(string) => {
            refuse_python(string, options)?;
            Ok(string.clone())
        }
        Value::List(items) if items.iter().all(|item| item.as_text().is_some()) => match &items[..] {
            [only] => text(only, options),
            _ => bail!("a list of strings may be one answer or several; write the answer as a string"),
        },
        _ => {
            ensure!(
                !answer.holds(&|value| matches!(value, Value::Bytes(_))),
                "the answer holds bytes; it must be text"
            );
            Ok(answer.to_string())
        }
    }
}

/// Donut's data sets wrap the answer with their `meta` and word boxes, in an object that is often stored as JSON text.
pub(super) fn donut_wrapper(answer: &Value) -> Option<Cow<'_, Value>> {
    let object = match answer {
        Value::Text(text) if text.contains("\"gt_parse") => Cow::Owned(answer.nested_json()?),
        Value::Object(_) => Cow::Borrowed(answer),
        _ => return None,
    };
    (*object.first_of(&["gt_parse", "gt_parses"]) != Value::Null).then_some(object)
}

pub(super) fn refuse_python(text: &str, options: &ReadOptions) -> Result<()> {
    let text = text.trim();
    let may_be_python = text.starts_with(['{', '[']) && !text.starts_with("{\"") && !options.keeps_broken_json;
    ensure!(
        !(may_be_python && PRINTED_BY_PYTHON.is_match(text)),
        "the answer is not JSON; write it with `json.dumps`, not as Python prints it"
    );
    Ok(())
}

/// A sheet's export has a failed formula's error as the cell's text.
pub(super) fn refuse_spreadsheet_error(cell: &Value, name: &str) -> Result<()> {
    match cell.as_text().filter(|text| SPREADSHEET_ERRORS.contains(text)) {
        Some(error) => bail!("{:?} shows the error {error}; correct it", excerpt(name)),
        None => Ok(()),
    }
}
