//! The parts of an answer: its reasoning, and the fields of its JSON.

use serde_json::Value;

/// Splits at `</think>` into the reasoning, which may be empty, and the answer. Both are trimmed.
pub fn split_reasoning(text: &str) -> (&str, &str) {
    let (reasoning, answer) = text.rsplit_once("</think>").unwrap_or(("", text));
    (reasoning.trim_start().trim_start_matches("<think>").trim(), answer.trim())
}

/// The content of a Markdown code fence, if the whole text is one.
pub fn unfenced(text: &str) -> Option<&str> {
    Some(text.strip_prefix("```")?.strip_suffix("```")?.trim_start_matches(char::is_alphabetic))
}

/// Calls `visit` with the name of each leaf of `expected`, and whether `other` has an equal value at the same path.
///
/// Names look like `vendor.name`. All items of a list share a name, such as `items[].price`.
pub fn compare_fields(expected: &Value, other: Option<&Value>, visit: &mut impl FnMut(&str, bool)) {
    compare_under("", expected, other, visit);
}

fn compare_under(name: &str, expected: &Value, other: Option<&Value>, visit: &mut impl FnMut(&str, bool)) {
    match expected {
        Value::Object(fields) if !fields.is_empty() => fields.iter().for_each(|(key, value)| {
            let name = if name.is_empty() { key.clone() } else { format!("{name}.{key}") };
            compare_under(&name, value, other.and_then(|object| object.get(key)), visit);
        }),
        Value::Array(items) if !items.is_empty() => items.iter().enumerate().for_each(|(index, item)| {
            compare_under(&format!("{name}[]"), item, other.and_then(|list| list.get(index)), visit);
        }),
        _ => visit(name, other.is_some_and(|other| are_equal(expected, other))),
    }
}

/// Compares JSON values, ignoring the order of keys and the spelling of numbers.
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
