//! From a record, in any of the layouts that people keep, to a conversation.
//!
//! Each of the [`LAYOUTS`] is a small adapter that moves a record's columns into [`Turns`]. What they share is in the
//! other modules: a message's [`parts`], the image [`markers`] in its text, an [`answer`]'s text, and [`placement`],
//! which gives each place its image.

mod answer;
mod donut;
mod fields;
mod image_columns;
mod label_studio;
mod markers;
mod messages;
mod parts;
mod piece;
mod placement;
pub(crate) mod predictions;
mod question;
mod question_answer;
mod refusals;
mod turn_pairs;
mod turns;

use anyhow::{Result, ensure};

use crate::columns::Columns;
use crate::conversation::{self, Conversation, Message, Role};
use crate::value::{Value, excerpt};
pub(crate) use markers::Markers;
pub(crate) use turns::Context;
use turns::Turns;

struct Layout {
    /// As `check` prints it.
    name: &'static str,
    fits: fn(&Columns, &Context) -> bool,
    read: fn(&mut Columns, &mut Turns) -> Result<()>,
}

/// The first that fits a record reads it. docs/data.md has the same list.
const LAYOUTS: [Layout; 5] = [
    Layout { name: "Label Studio's tasks", fits: label_studio::fits, read: label_studio::read },
    Layout { name: "pairs of turns", fits: turn_pairs::fits, read: turn_pairs::read },
    Layout { name: "messages", fits: messages::fits, read: messages::read },
    Layout { name: "Donut's ground truth", fits: donut::fits, read: donut::read },
    Layout { name: "a column for each field", fits: fields::fits, read: fields::read },
];
/// Reads any other record, or says what it lacks.
const LAST_LAYOUT: Layout = Layout { name: "an answer column", fits: |_, _| true, read: question_answer::read };

pub(crate) fn conversation(record: Value, context: &Context) -> Result<Conversation> {
    let mut columns = Columns::new(record)?;
    let predictions::Unwrapped { options, is_cut_off } = predictions::unwrap(&mut columns, context)?;
    let context = &Context { options: options.as_ref().unwrap_or(context.options), ..*context };
    refusals::of_columns(&columns, context)?;
    let layout = LAYOUTS.iter().find(|layout| (layout.fits)(&columns, context)).unwrap_or(&LAST_LAYOUT);
    let mut turns = Turns::new(context);
    (layout.read)(&mut columns, &mut turns)?;
    refusals::of_box_placeholders(&columns, &turns)?;

    let expects_image = image_columns::are_expected(&columns, &turns);
    let listed = image_columns::take(&mut columns, &turns)?;
    let mut placed = placement::place(std::mem::take(&mut turns.turns), listed, turns.has_parts, context.options)?;
    columns.unused.retain(|(_, value)| !value.is_blank());
    image_columns::refuse_unused(&columns, &turns, &placed.images)?;
    ensure!(
        !(turns.needs_image && placed.images.is_empty()),
        "the record has no image for data.prompt to ask about; add it, or set data.image_column"
    );
    if context.options.ignores_answers {
        placed.messages.pop_if(|last| last.role == Role::Assistant);
        placed.messages.push(Message::placeholder());
    }
    conversation::check(&placed.messages, placed.images.len())?;
    Ok(Conversation {
        layout: layout.name,
        is_cut_off,
        has_inferred_fields: turns.has_inferred_fields,
        ignored_keys: columns.unused.iter().chain(&turns.unused).map(|(name, _)| excerpt(name)).collect(),
        may_lack_image: placed.images.is_empty() && expects_image,
        messages: placed.messages,
        images: placed.images,
        mentioned_images: placed.mentioned_images,
        stray_marker: placed.stray_marker,
    })
}

/// The messages that ask `prompt`, in the syntax of `data.prompt`, about `image_count` image files.
pub(crate) fn question(system: Option<&str>, prompt: &str, image_count: usize) -> Vec<Message> {
    let mut messages = Vec::from_iter(system.map(|text| Message::of_text(Role::System, text)));
    messages.push(Message::new(Role::User, markers::split_prompt(prompt).into_iter().map(piece::Piece::into_part)));
    placement::open_with_images(&mut messages, image_count);
    messages
}
