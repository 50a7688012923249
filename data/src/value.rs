//! A record's content, whatever file it came from. Unlike `serde_json`'s, it keeps bytes and numbers' spelling.

use std::fmt;

use anyhow::{Result, ensure};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::limits::{NESTING, RECORD_VALUES};

/// Carries `Infinity` through the parser.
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

/// Where a walk through JSON text stands.
#[derive(Default)]
pub(crate) struct Nesting {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    deepest: usize,
    commas: usize,
}

impl Nesting {
    pub(crate) fn pass(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'"' => self.is_in_string ^= true,
            _ if self.is_in_string => self.is_escaped = byte == b'\\',
            b'[' | b'{' => (self.depth, self.deepest) = (self.depth + 1, self.deepest.max(self.depth + 1)),
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            b',' => self.commas += 1,
            _ => {}
        }
    }

    pub(crate) fn is_in_plain_text(&self) -> bool {
        self.is_in_string && !self.is_escaped
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.depth == 0 && !self.is_in_string
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.deepest <= NESTING, "the JSON is nested deeper than the limit of {NESTING} levels; flatten it");
        ensure!(self.commas < RECORD_VALUES, "the JSON has more than the limit of {RECORD_VALUES} values; split it");
        Ok(())
    }
}

impl Value {
    pub(crate) fn parse(json: &str) -> Result<Self> {
        let mut nesting = Nesting::default();
        json.bytes().for_each(|byte| nesting.pass(byte));
        nesting.check()?;
        Ok(match serde_json::from_str(json) {
            Ok(raw) => Self::from_raw(raw)?,
            Err(_) => Self::from_raw(serde_json::from_str(&without_pythons_numbers(json))?)?,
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

    /// None unless it is an object.
    pub(crate) fn members(&self) -> &[(String, Self)] {
        if let Self::Object(members) = self { members } else { &[] }
    }

    /// Null where there is no such key.
    pub(crate) fn get(&self, key: &str) -> &Self {
        self.members().iter().rfind(|(member, _)| member == key).map_or(&Self::Null, |(_, value)| value)
    }

    /// The first of `keys` that is not null. Tables give every row every key.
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

    /// Whether this, or anything in it, passes `test`.
    pub(crate) fn holds(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self)
            || match self {
                Self::List(items) => items.iter().any(|item| item.holds(test)),
                Self::Object(members) => members.iter().any(|(_, value)| value.holds(test)),
                _ => false,
            }
    }

    /// About what it takes in memory.
    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Null => 0,
                Self::Literal(text) | Self::Text(text) => text.len(),
                Self::Bytes(bytes) => bytes.len(),
                Self::List(items) => items.iter().map(Self::bytes).sum(),
                Self::Object(members) => members.iter().map(|(key, value)| key.len() + value.bytes()).sum(),
            }
    }
}

/// Python's `json.dumps` writes `NaN`, which is how pandas has a missing value, and `Infinity`. JSON has neither.
fn without_pythons_numbers(json: &str) -> String {
    let mut nesting = Nesting::default();
    let mut mended = String::new();
    let mut copied = 0;
    for (at, byte) in json.bytes().enumerate() {
        nesting.pass(byte);
        for (word, number) in [("NaN", "null"), ("Infinity", INFINITY_IN_JSON)] {
            if !nesting.is_in_string && at >= copied && json.as_bytes()[at..].starts_with(word.as_bytes()) {
                mended.extend([&json[copied..at], number]);
                copied = at + word.len();
            }
        }
    }
    mended + &json[copied..]
}

/// JSON as Python's `json.dumps` spaces it, and with letters unescaped: the same however the file was laid out.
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

/// The start of a user's text, for a message.
pub(crate) fn excerpt(text: impl fmt::Display) -> String {
    const SHOWN: usize = 200;
    let mut text = text.to_string();
    if text.len() > SHOWN {
        text.replace_range(text.floor_char_boundary(SHOWN).., "…");
    }
    text
}

/// An object's members in their order, repeated keys included.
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
