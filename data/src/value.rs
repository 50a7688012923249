//! A record's content, whatever file it came from. Unlike `serde_json::Value`, it can hold bytes,
//! and keeps repeated keys and the spelling of numbers.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use regex::{Captures, Regex};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::limits::{NESTING, RECORD_VALUES};

/// Stands for `Infinity` while serde_json parses the text.
const INFINITY_IN_JSON: &str = "1e999999";

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Value {
    #[default]
    Null,
    /// A number, `true` or `false`, as it was written.
    Literal(String),
    Text(String),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Object(Vec<(String, Value)>),
}

/// Tracks brackets and strings in JSON text, byte by byte. Unlike a parser, it goes on after a syntax error.
#[derive(Default)]
pub(crate) struct Nesting {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    deepest: usize,
    commas: usize,
}

impl Nesting {
    pub(crate) fn advance(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'"' => self.is_in_string ^= true,
            _ if self.is_in_string => self.is_escaped = byte == b'\\',
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            b',' => self.commas += 1,
            _ => {}
        }
        self.deepest = self.deepest.max(self.depth);
    }

    /// Whether the next byte is inside a string, and does not follow a backslash.
    pub(crate) fn is_in_plain_text(&self) -> bool {
        self.is_in_string && !self.is_escaped
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.depth == 0 && !self.is_in_string
    }

    pub(crate) fn check_limits(&self) -> Result<()> {
        ensure!(self.deepest <= NESTING, "the JSON is nested deeper than the limit of {NESTING} levels; flatten it");
        ensure!(self.commas < RECORD_VALUES, "the JSON has more than the limit of {RECORD_VALUES} values; split it");
        Ok(())
    }
}

impl Value {
    pub(crate) fn parse(json: &str) -> Result<Self> {
        let mut nesting = Nesting::default();
        json.bytes().for_each(|byte| nesting.advance(byte));
        nesting.check_limits()?;
        Ok(match serde_json::from_str(json) {
            Ok(raw) => Self::from_raw(raw)?,
            Err(_) => Self::from_raw(serde_json::from_str(&replace_python_numbers(json))?)?,
        })
    }

    fn from_raw(raw: &RawValue) -> serde_json::Result<Self> {
        let json = raw.get();
        Ok(match json.bytes().next() {
            Some(b'"') => Self::Text(serde_json::from_str(json)?),
            Some(b'[') => {
                let items: Vec<&RawValue> = serde_json::from_str(json)?;
                Self::List(items.into_iter().map(Self::from_raw).collect::<Result<_, _>>()?)
            }
            Some(b'{') => {
                let members = serde_json::Deserializer::from_str(json).deserialize_map(Members)?.into_iter();
                let members = members.map(|(key, raw)| Self::from_raw(raw).map(|value| (key, value)));
                Self::Object(members.collect::<Result<_, _>>()?)
            }
            Some(b'n') => Self::Null,
            _ => Self::Literal(json.replace(INFINITY_IN_JSON, "Infinity")),
        })
    }

    pub(crate) fn object<const N: usize>(members: [(&str, Self); N]) -> Self {
        Self::Object(members.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
    }

    /// The object or list that this text holds as JSON, as a table's cell may.
    pub(crate) fn nested_json(&self) -> Option<Self> {
        Self::parse(self.as_text().filter(|text| text.trim_start().starts_with(['{', '[']))?).ok()
    }

    pub(crate) fn is_nested(&self) -> bool {
        matches!(self, Self::List(_) | Self::Object(_))
    }

    /// Empty unless the value is an object.
    pub(crate) fn members(&self) -> &[(String, Self)] {
        if let Self::Object(members) = self { members } else { &[] }
    }

    /// Empty unless the value is a list.
    pub(crate) fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { &[] }
    }

    /// Returns `Null` for a missing key.
    pub(crate) fn get(&self, key: &str) -> &Self {
        self.members().iter().rfind(|(member, _)| member == key).map_or(&Self::Null, |(_, value)| value)
    }

    /// The first value under `keys` that is not null. Nulls are skipped since Parquet gives every row every key.
    pub(crate) fn first_of(&self, keys: &[&str]) -> &Self {
        keys.iter().map(|key| self.get(key)).find(|value| **value != Self::Null).unwrap_or(&Self::Null)
    }

    pub(crate) fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub(crate) fn is_blank(&self) -> bool {
        match self {
            Self::Null => true,
            Self::Text(text) => text.trim().is_empty(),
            Self::List(items) => items.is_empty(),
            _ => false,
        }
    }

    /// Whether this value, or any value nested in it, passes `test`.
    pub(crate) fn holds(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self)
            || self.items().iter().any(|item| item.holds(test))
            || self.members().iter().any(|(_, value)| value.holds(test))
    }

    /// An estimate of the value's size in memory.
    pub(crate) fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Null => 0,
                Self::Literal(text) | Self::Text(text) => text.len(),
                Self::Bytes(bytes) => bytes.len(),
                Self::List(items) => items.iter().map(Self::memory_bytes).sum(),
                Self::Object(members) => members.iter().map(|(key, value)| key.len() + value.memory_bytes()).sum(),
            }
    }
}

/// Python's `json.dumps` writes `NaN`, which is pandas' missing value, and `Infinity`. JSON has neither.
fn replace_python_numbers(json: &str) -> Cow<'_, str> {
    // Strings are matched too, so that the same words inside them stay.
    static STRING_OR_NUMBER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|NaN|Infinity"#).expect("the pattern is valid"));
    STRING_OR_NUMBER.replace_all(json, |found: &Captures| match &found[0] {
        "NaN" => "null".to_owned(),
        "Infinity" => INFINITY_IN_JSON.to_owned(),
        string => string.to_owned(),
    })
}

/// Writes JSON as `json.dumps(value, ensure_ascii=False)` does, whatever the spacing in the file was.
impl fmt::Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let quoted = |text: &str| serde_json::Value::from(text);
        match self {
            Self::Null => out.write_str("null"),
            Self::Literal(spelling) => out.write_str(spelling),
            Self::Text(text) => quoted(text).fmt(out),
            Self::Bytes(bytes) => write!(out, "<{} bytes>", bytes.len()),
            Self::List(items) => write!(out, "[{}]", Vec::from_iter(items.iter().map(Self::to_string)).join(", ")),
            Self::Object(members) => {
                let members = members.iter().map(|(key, value)| format!("{}: {value}", quoted(key)));
                write!(out, "{{{}}}", Vec::from_iter(members).join(", "))
            }
        }
    }
}

/// Shortens a user's text for an error message.
pub(crate) fn excerpt(text: impl fmt::Display) -> String {
    const SHOWN: usize = 200;
    let mut text = text.to_string();
    if text.len() > SHOWN {
        text.replace_range(text.floor_char_boundary(SHOWN).., "…");
    }
    text
}

/// Collects an object's members in their order, repeated keys included.
struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
