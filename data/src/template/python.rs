//! The functions, filters and operators that a template has in transformers, and that minijinja lacks.

use std::fmt::Write;
use std::sync::LazyLock;

use anyhow::Result;
use chrono::{DateTime, Local};
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use regex::{Captures, Regex};

use crate::limits::TEXT_BYTES;
use crate::tokenizer::LITERAL_GUARD;

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// `now` is in seconds since 1970.
pub(super) fn add_to(environment: &mut Environment, now: i64) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| -> Result<(), Error> { Err(invalid(message)) });
    environment.add_function("strftime_now", move |format: &str| {
        let now = DateTime::from_timestamp(now, 0).unwrap_or_default().with_timezone(&Local);
        let mut text = String::new();
        write!(text, "{}", now.format(&format.replace("%f", "%6f")))
            .map_err(|_| invalid(format!("{format:?} is no format of a time")))?;
        Ok::<_, Error>(text)
    });
    environment.add_filter("tojson", to_json);
    environment.add_filter("percent_format", |state: &mut State, format: Value, values: Value| {
        let values = if values.kind() == ValueKind::Seq { values.try_iter()?.collect() } else { vec![values] };
        state.apply_filter("format", &[vec![format], values].concat())
    });
    environment.add_global("tools", Value::from(()));
    environment.add_global("documents", Value::from(()));
}

/// `json.dumps`, with the arguments that transformers passes on to it.
fn to_json(value: Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments = arguments.into_values();
    let (positional, named): (&[Value], Kwargs) = minijinja::value::from_args(&arguments)?;
    let argument = |place: usize, name: &str| {
        let given = if place < positional.len() { Ok(positional.get(place).cloned()) } else { named.get(name) };
        given.map(|argument| argument.filter(|value| !value.is_none()))
    };
    let indent = argument(1, "indent")?
        .map(|indent| indent.as_usize().map_or_else(|| indent.to_string(), |spaces| " ".repeat(spaces.min(1024))));
    let [item_separator, key_separator] = match argument(2, "separators")? {
        Some(pair) => [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()],
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let is_ascii = argument(0, "ensure_ascii")?.is_some_and(|flag| flag.is_true());
    let mut json = serde_json::to_value(&value).map_err(|error| invalid(error.to_string()))?;
    if argument(3, "sort_keys")?.is_some_and(|flag| flag.is_true()) {
        json.sort_all_objects();
    }
    named.assert_all_used()?;
    // serde_json's pretty form has two spaces for each level. Strings are matched only so that their content stays.
    static SPACING: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|,|: |\n *"#).expect("the pattern is valid"));
    let pretty = format!("{json:#}");
    let text = SPACING.replace_all(&pretty, |found: &Captures| match &found[0] {
        "," => item_separator.clone(),
        ": " => key_separator.clone(),
        string if string.starts_with('"') => string.to_owned(),
        line_start => {
            indent.as_ref().map_or(String::new(), |level| format!("\n{}", level.repeat(line_start.len() / 2)))
        }
    });
    if text.len() > 4 * TEXT_BYTES {
        return Err(Error::from(ErrorKind::OutOfFuel));
    }
    Ok(if is_ascii { text.chars().map(ascii_escaped).collect() } else { text.into_owned() })
}

/// Escapes as `ensure_ascii` does. The tokenizer's guard characters stay, so that it can remove them later.
fn ascii_escaped(letter: char) -> String {
    if (letter.is_ascii() && letter != '\x7f') || LITERAL_GUARD.contains(letter) {
        return letter.into();
    }
    letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

/// minijinja's `%` takes only numbers. This rewrites `format % values` to `format|percent_format(values)` wherever
/// `format` is a string literal, or a variable that is set to one.
pub(super) fn with_percent_filter(source: &str, syntax: SyntaxConfig) -> Result<String> {
    let (tokens, spans): (Vec<_>, Vec<_>) = tokenize(source, false, syntax).collect::<Result<_, _>>()?;
    let is_string = |token: &Token| matches!(token, Token::Str(_) | Token::String(_));
    let formats = tokens.windows(4).filter_map(|window| match window {
        [Token::Ident("set"), Token::Ident(name), Token::Assign, value] if is_string(value) => Some(*name),
        _ => None,
    });
    let formats: std::collections::BTreeSet<_> = formats.collect();
    let mut edits = Vec::new();
    for at in (1..tokens.len()).filter(|&at| matches!(tokens[at], Token::Mod)) {
        if is_string(&tokens[at - 1]) || matches!(tokens[at - 1], Token::Ident(name) if formats.contains(name)) {
            let end = spans[at + operand_length(&tokens[at + 1..])].end_offset as usize;
            edits.extend([(spans[at].start_offset as usize, 1, "|percent_format("), (end, 0, ")")]);
        }
    }
    edits.sort_unstable();
    let mut text = String::new();
    let mut copied = 0;
    for (at, replaced, new) in edits {
        text.extend([&source[copied..at], new]);
        copied = at + replaced;
    }
    Ok(text + &source[copied..])
}

/// How many of `tokens` make one value, with its attributes, items, calls and filters.
fn operand_length(tokens: &[Token]) -> usize {
    let mut depth = 0;
    let mut wants_value = true;
    let is_part = |token: &&Token| match token {
        Token::VariableEnd | Token::BlockEnd => false,
        Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => {
            depth += 1;
            wants_value = false;
            true
        }
        Token::ParenClose | Token::BracketClose | Token::BraceClose => {
            depth -= 1;
            depth >= 0
        }
        _ if depth > 0 => true,
        Token::Dot | Token::Pipe => {
            wants_value = true;
            true
        }
        Token::Minus => wants_value,
        _ => std::mem::take(&mut wants_value),
    };
    tokens.iter().take_while(is_part).count()
}
