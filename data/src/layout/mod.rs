//! From a record, in any of the layouts that trainers use, to a conversation.
//!
//! A record has either a list of [`messages`], or a [`question_answer`] pair of columns. [`conversation`] chooses.

mod messages;
mod question_answer;

use anyhow::{Context, Result, bail, ensure};

use crate::ReadOptions;
use crate::columns::{Columns, FILES, IMAGES, MESSAGES, is_known_column, is_messages_column};
use crate::conversation::{Conversation, Message, Role};
use crate::image::Source;
use crate::value::{Value, excerpt};
use messages::{Turns, split_at_markers};

pub(crate) fn conversation(record: Value, options: &ReadOptions) -> Result<Conversation> {
    let mut columns = Columns::new(record)?;
    let mut turns = Turns::default();
    refuse_untrainable(&columns)?;
    refuse_wrapped(&columns, options)?;
    let usual = MESSAGES.iter().copied().find(|name| options.answer_column.is_none() && columns.is_filled(name));
    let messages_column = columns.choose("messages_column", options.messages_column.as_deref(), usual.as_slice())?;
    let needs_image = match messages_column {
        Some(name) => {
            turns.push_list(&columns.take(name)?, name)?;
            turns.open_with_system(&mut columns)?;
            false
        }
        None => question_answer::read(&mut columns, &mut turns, options)?,
    };

    // Messages without images are usual. An empty image cell, or a question without an image, may be a mistake.
    let is_empty_cell = |name| columns.get(name).is_some_and(|cell| cell.is_blank() && !matches!(cell, Value::List(_)));
    let expects_image =
        messages_column.is_none() || options.image_column.is_some() || IMAGES.iter().copied().any(is_empty_cell);
    let images = if turns.inline_images.is_empty() {
        let preferred = if messages_column.is_some() { "images" } else { "image_path" };
        take_image_column(&mut columns, options, preferred, needs_image || turns.has_image_part())?
    } else {
        ensure!(!columns.is_filled("images"), "name the images either in the messages or under \"images\"");
        std::mem::take(&mut turns.inline_images)
    };
    columns.unused.retain(|(_, value)| !value.is_blank());
    refuse_unused_images(&columns, &turns, !images.is_empty(), options)?;
    ensure!(
        !(needs_image && images.is_empty()),
        "the record has no image for data.prompt to ask about; add it, or set data.image_column"
    );
    let conversation = Conversation {
        ignored_keys: columns.unused.iter().chain(&turns.unused).map(|(name, _)| excerpt(name)).collect(),
        messages: turns.into_messages(images.len()),
        may_lack_image: images.is_empty() && expects_image,
        images,
    };
    conversation.check()?;
    Ok(conversation)
}

/// The messages that ask `prompt`, in the syntax of `data.prompt`, about `image_count` image files.
pub(crate) fn question(system: Option<&str>, prompt: &str, image_count: usize) -> Vec<Message> {
    let mut turns = Turns::default();
    turns.messages.extend(system.map(|text| Message::of_text(Role::System, text)));
    turns.messages.push(Message::new(Role::User, split_at_markers(prompt)));
    turns.into_messages(image_count)
}

/// Refuses an object that wraps the real records, such as `{"data": [...]}`.
fn refuse_wrapped(columns: &Columns, options: &ReadOptions) -> Result<()> {
    if columns.unused.iter().any(|(name, _)| is_known_column(name, options)) {
        return Ok(());
    }
    // One known key is not enough: a part, or a line of an answer, has a "text" too.
    let is_record = |item: &Value| {
        let names = || item.members().iter().map(|(name, _)| name);
        names().filter(|name| is_known_column(name, options)).count() > 1
            || names().any(|name| is_messages_column(name, options))
    };
    let lists_records = |value: &Value| value.items().iter().any(is_record);
    match columns.unused.iter().find(|(_, value)| value.holds(&lists_records)) {
        Some((name, _)) => bail!("the records are inside {:?}; save their list alone as the file", excerpt(name)),
        None => Ok(()),
    }
}

fn refuse_untrainable(columns: &Columns) -> Result<()> {
    for (name, kind) in
        [("tools", "tools"), ("video", "video"), ("videos", "video"), ("audio", "audio"), ("audios", "audio")]
    {
        let is_used = columns.is_filled(name) && columns.get(name).and_then(Value::as_text) != Some("[]");
        ensure!(!is_used, "vlft does not train on {kind}; remove {name:?}");
    }
    // Preference data for KTO marks an answer to avoid with `false`.
    let verdict = columns.get("kto_tag").or(columns.get("completion").and(columns.get("label")));
    ensure!(verdict != Some(&Value::Literal("false".into())), "the answer is marked as a bad one; remove the record");
    Ok(())
}

/// Refuses a record with an unused key that looks like an image, unless `data.image_column` says that this is meant.
fn refuse_unused_images(columns: &Columns, turns: &Turns, has_images: bool, options: &ReadOptions) -> Result<()> {
    for (name, value) in turns.unused.iter().filter(|_| options.image_column.as_deref() != Some("")) {
        let key = name.rsplit('.').next().unwrap_or(name);
        let is_image = if has_images { value.holds(&Source::is_image) } else { looks_like_image(key, value) };
        let name = excerpt(name);
        ensure!(!is_image, "{name:?} looks like an image, and would go unused; call it \"images\", or remove it");
    }
    for (name, value) in columns.unused.iter().filter(|_| !has_images && options.image_column.is_none()) {
        ensure!(
            !looks_like_image(name, value),
            "{:?} would go unused, and the text be trained alone; set data.image_column to it, or to \"\" for none",
            excerpt(name)
        );
    }
    Ok(())
}

/// Takes the images of `data.image_column`, or else of a column with a usual name: one with embedded bytes first, then
/// the `preferred` one. A column like `path` counts only if an image `is_needed`, or its value is clearly an image.
fn take_image_column(
    columns: &mut Columns,
    options: &ReadOptions,
    preferred: &str,
    is_needed: bool,
) -> Result<Vec<Source>> {
    let named = options.image_column.as_deref();
    if named == Some("") {
        return Ok(Vec::new());
    }
    let holds = |name: &str, test: fn(&Value) -> bool| columns.get(name).is_some_and(|column| column.holds(&test));
    let files = FILES.iter().filter(|name| is_needed || holds(name, Source::is_image));
    let usual = IMAGES.iter().chain(files).copied().filter(|name| columns.is_filled(name));
    let best = usual.min_by_key(|name| (!holds(name, |value| matches!(value, Value::Bytes(_))), *name != preferred));
    let Some(name) = columns.choose("image_column", named, best.as_slice())? else { return Ok(Vec::new()) };
    Source::all_in(&columns.take(name)?).with_context(|| format!("{name:?}"))
}

fn looks_like_image(name: &str, value: &Value) -> bool {
    let name = name.to_lowercase();
    ["image", "img", "picture", "photo"].iter().any(|word| name.starts_with(word)) || value.holds(&Source::is_image)
}
