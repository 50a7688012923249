//! The parts of an answer: its reasoning, and the fields of its JSON.

use serde_json::Value;

/// A Thinking model's reasoning, which may be empty, and the answer itself. Neither has space around it.
pub fn split_reasoning(text: &str) -> (&str, &str) {
    let (reasoning, answer) = text.rsplit_once("</think>").unwrap_or(("", text));
    (reasoning.trim_start().trim_start_matches("<think>").trim(), answer.trim())
}

/// What stands in a code fence, if the text is one.
pub fn unfenced(text: &str) -> Option<&str> {
    Some(text.strip_prefix("```")?.strip_suffix("```")?.trim_start_matches(char::is_alphabetic))
}

/// Tells `judge` the name of each value in `expected`, and whether `other` has it in the same place.
///
/// A name is such as `vendor.name` or, for all of a list's items, `items[].price`.
pub fn compare_fields(expected: &Value, other: Option<&Value>, judge: &mut impl FnMut(&str, bool)) {
    compare_under("", expected, other, judge);
}

fn compare_under(name: &str, expected: &Value, other: Option<&Value>, judge: &mut impl FnMut(&str, bool)) {
    match expected {
        Value::Object(fields) if !fields.is_empty() => fields.iter().for_each(|(key, value)| {
            let name = if name.is_empty() { key.clone() } else { format!("{name}.{key}") };
            compare_under(&name, value, other.and_then(|object| object.get(key)), judge);
        }),
        Value::Array(items) if !items.is_empty() => items.iter().enumerate().for_each(|(index, item)| {
            compare_under(&format!("{name}[]"), item, other.and_then(|list| list.get(index)), judge);
        }),
        _ => judge(name, other.is_some_and(|other| are_equal(expected, other))),
    }
}

/// Neither the order of keys nor a number's spelling matters.
pub fn are_equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| are_equal(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| are_equal(a, b)))
        }
        _ => a == b,
    }
}
