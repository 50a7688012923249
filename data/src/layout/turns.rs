//! The one record type onto which every layout is read.

use std::borrow::Cow;

use anyhow::{Context as _, Result, bail, ensure};

use super::markers::Markers;
use super::piece::{Marker, MarkerKind, Piece, Turn, Which};
use super::{answer, parts};
use crate::ReadOptions;
use crate::columns::{Columns, IMAGES, SYSTEM, is_one_of};
use crate::conversation::{Role, is_list_of_messages};
use crate::image::Source;
use crate::limits::MESSAGES;
use crate::value::{Value, excerpt};

const CONTENT_KEYS: [&str; 3] = ["content", "value", "parts"];
const MESSAGE_KEYS: [&str; 4] = ["role", "from", "weight", "reasoning_content"];
/// With these keys, ms-swift, Axolotl and others leave an answer out of the loss, or scale it.
const LOSS_KEYS: [&str; 6] = ["loss", "loss_scale", "loss_mask", "step_loss_mask", "train", "training"];
const UNTRAINABLE_KEYS: [&str; 6] = ["tool_calls", "function_call", "video", "videos", "audio", "audios"];

/// What a layout knows beyond the record.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) options: &'a ReadOptions,
    pub(crate) markers: &'a Markers,
    /// The record is a row of a CSV file or a workbook.
    pub(crate) is_sheet: bool,
}

/// A conversation as it is being read.
pub(super) struct Turns<'a> {
    pub(super) context: &'a Context<'a>,
    pub(super) turns: Vec<Turn>,
    /// The unused keys inside the messages, such as `messages.name`, with their values.
    pub(super) unused: Vec<(String, Value)>,
    /// The value of [`Turn::is_context`] for the next turns.
    pub(super) is_context: bool,
    /// The record is a list of turns, which may well have no image.
    pub(super) is_conversation: bool,
    /// The question is `data.prompt`, which needs an image to ask about.
    pub(super) needs_image: bool,
    /// See [`crate::conversation::Conversation::has_inferred_fields`].
    pub(super) has_inferred_fields: bool,
    /// A user's message was a list of parts, which leaves no doubt about where the images go.
    pub(super) has_parts: bool,
    /// That list was stored as JSON text, so an answer's may be too.
    has_printed_parts: bool,
}

/// The items of a list, which a table's cell may hold as JSON text.
pub(super) fn items<'a>(list: &'a Value, name: &str) -> Result<Cow<'a, [Value]>> {
    match list {
        Value::List(items) => return Ok(items.into()),
        Value::Text(json) => {
            let remedy =
                || format!("{name:?} is not a list in JSON; write it with `json.dumps`, not as Python prints it");
            if let Value::List(items) = Value::parse(json).with_context(remedy)? {
                return Ok(items.into());
            }
        }
        _ => {}
    }
    bail!("{name:?} must be a list")
}

impl<'a> Turns<'a> {
    pub(super) fn new(context: &'a Context) -> Self {
        Self {
            context,
            turns: Vec::new(),
            unused: Vec::new(),
            is_context: false,
            is_conversation: false,
            needs_image: false,
            has_inferred_fields: false,
            has_parts: false,
            has_printed_parts: false,
        }
    }

    pub(super) fn push_list(&mut self, list: &Value, name: &str) -> Result<()> {
        for (number, message) in (1..).zip(items(list, name)?.iter()) {
            self.push_message(message, name).with_context(|| format!("message {number}"))?;
        }
        Ok(())
    }

    /// `list` is the name of the message's column.
    pub(super) fn push_message(&mut self, message: &Value, list: &str) -> Result<()> {
        let role = Role::of(message)?;
        let is_trained = role == Role::Assistant && !self.is_context;
        let mut images = Vec::new();
        for (key, value) in message.members().iter().filter(|(_, value)| !value.is_blank()) {
            let key = key.as_str();
            ensure!(!UNTRAINABLE_KEYS.contains(&key), "vlft does not train on {key:?}");
            if key == "weight" || (is_trained && LOSS_KEYS.contains(&key)) {
                let weight = value.to_string();
                let is_full_weight = weight == "true" || weight.parse() == Ok(1.0);
                ensure!(is_full_weight, "every answer is trained on; remove {key:?}: {}", excerpt(weight));
            } else if is_one_of(key, IMAGES) {
                images.extend(Source::all_in(value).with_context(|| format!("{key:?}"))?);
            } else if ![&CONTENT_KEYS[..], &MESSAGE_KEYS, &LOSS_KEYS].iter().any(|known| known.contains(&key)) {
                self.unused.push((format!("{list}.{key}"), value.clone()));
            }
        }
        let content = message.first_of(&CONTENT_KEYS);
        let printed = if role == Role::Assistant { parts::printed(content)? } else { None };
        let mut pieces = match printed {
            // A longer list is more likely a page's blocks, unless the question's parts were text too.
            Some(items) if items.len() == 1 => self.pieces(role, &Value::List(items))?,
            _ => self.pieces(role, content)?,
        };
        // LLaVA's layout puts a marker on a line of its own, and its trainers drop that line break.
        if role == Role::User && message.get("value").as_text().is_some() {
            drop_line_breaks(&mut pieces);
        }
        if !images.is_empty() {
            name_places(&mut pieces, images)?;
        }
        let reasoning = message.get("reasoning_content").as_text().map(str::to_owned);
        self.push_turn(Turn { role, pieces, reasoning, is_context: self.is_context })
    }

    pub(super) fn push(&mut self, role: Role, content: &Value) -> Result<()> {
        let pieces = self.pieces(role, content)?;
        self.push_pieces(role, pieces)
    }

    pub(super) fn push_pieces(&mut self, role: Role, pieces: Vec<Piece>) -> Result<()> {
        self.push_turn(Turn { role, pieces, reasoning: None, is_context: false })
    }

    fn push_turn(&mut self, turn: Turn) -> Result<()> {
        ensure!(self.turns.len() < MESSAGES, "there are more than the limit of {MESSAGES} messages; split them");
        self.turns.push(turn);
        Ok(())
    }

    /// A list in an answer column is a JSON answer, even if its items have "type" and "text", as layout blocks do.
    pub(super) fn push_answer(&mut self, answer: &Value, name: &str) -> Result<()> {
        let pushed = match answer {
            _ if is_list_of_messages(answer) => return self.push_list(answer, name),
            Value::List(items) if items.len() > 1 || !items.iter().all(parts::is_bare_text) => {
                let text = answer::text(answer, self.context.options);
                text.and_then(|text| self.push_pieces(Role::Assistant, vec![Piece::Text(text)]))
            }
            _ => self.push(Role::Assistant, answer),
        };
        pushed.with_context(|| format!("{name:?}"))
    }

    fn pieces(&mut self, role: Role, content: &Value) -> Result<Vec<Piece>> {
        let is_answer = role == Role::Assistant;
        if (!is_answer || self.has_printed_parts)
            && let Some(items) = parts::printed(content)?
        {
            self.has_printed_parts = true;
            return self.pieces(role, &Value::List(items));
        }
        Ok(match content {
            Value::Text(text) if role == Role::User => self.context.markers.split_string(text)?,
            Value::Text(text) | Value::Literal(text) if !is_answer => vec![Piece::Text(text.clone())],
            _ if is_answer && content.is_blank() => Vec::new(),
            Value::List(items) if !is_answer || parts::are_parts(items) => {
                self.has_parts |= role == Role::User;
                self.parts(role, items)?
            }
            _ if parts::is_bare_text(content) => self.parts(role, std::slice::from_ref(content))?,
            _ if is_answer => vec![Piece::Text(answer::text(content, self.context.options)?)],
            _ => bail!("the content must be a string or a list of parts"),
        })
    }

    fn parts(&mut self, role: Role, items: &[Value]) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        for item in items {
            match (role, parts::read(item, &mut self.unused)?) {
                (Role::User, Piece::Text(text)) => pieces.extend(self.context.markers.split_part(&text)?),
                (Role::Assistant, Piece::Text(text)) => {
                    pieces.push(Piece::Text(answer::text(&Value::Text(text), self.context.options)?));
                }
                (_, piece) => pieces.push(piece),
            }
        }
        Ok(pieces)
    }

    /// Puts a column's system message first, unless the messages have their own.
    pub(super) fn open_with_system(&mut self, columns: &mut Columns) -> Result<()> {
        if let Some(name) = columns.first_filled(SYSTEM).filter(|_| !self.has_system()) {
            let system = columns.take(name)?;
            // Google's is a message of its own.
            let content = Some(system.first_of(&CONTENT_KEYS)).filter(|content| !content.is_blank());
            self.push(Role::System, content.unwrap_or(&system)).with_context(|| format!("{name:?}"))?;
            self.turns.rotate_right(1);
        }
        Ok(())
    }

    pub(super) fn has_system(&self) -> bool {
        self.turns.iter().any(|turn| turn.role == Role::System)
    }
}

/// Removes one line break from each side of each place.
fn drop_line_breaks(pieces: &mut Vec<Piece>) {
    for at in 0..pieces.len() {
        let is_place =
            matches!(pieces[at], Piece::Image(Which::Next) | Piece::Marker(Marker { kind: MarkerKind::Place(_), .. }));
        if let Some(Piece::Text(after)) = pieces.get_mut(at + 1).filter(|_| is_place)
            && after.starts_with('\n')
        {
            after.remove(0);
        }
        if let Some(Piece::Text(before)) = pieces[..at].last_mut().filter(|_| is_place)
            && before.ends_with('\n')
        {
            before.pop();
        }
    }
    if pieces.len() > 1 {
        pieces.retain(|piece| piece.text() != Some(""));
    }
}

/// Gives a message's own `images` to its places, or else puts them before its text.
fn name_places(pieces: &mut Vec<Piece>, images: Vec<Source>) -> Result<()> {
    let is_named = |piece: &Piece| matches!(piece, Piece::Image(Which::Named(_)));
    ensure!(!pieces.iter().any(is_named), "name its images either in its content or beside it");
    let count = images.len();
    let named = images.into_iter().map(|source| Piece::Image(Which::Named(source)));
    let places = pieces.iter().filter(|piece| piece.is_image()).count();
    if places == 0 {
        pieces.splice(..0, named);
        return Ok(());
    }
    ensure!(
        places == count,
        "it has places for {places} images, but names {count}; give each image one <image> or one image part"
    );
    pieces.iter_mut().filter(|piece| piece.is_image()).zip(named).for_each(|(place, image)| *place = image);
    Ok(())
}
