//! From a record, in any of the layouts that trainers use, to a conversation.

mod messages;

use anyhow::{Context, Result, bail, ensure};

use crate::ReadOptions;
use crate::columns::{ANSWERS, Columns, FILES, IMAGES, MESSAGES, QUESTIONS, is_known_column, is_messages_column};
use crate::conversation::{Conversation, Message, Role};
use crate::image::Source;
use crate::value::{Value, excerpt};
pub use messages::IMAGE_MARKER;
pub(crate) use messages::is_list_of_messages;
use messages::{Turns, messages_in_cell, split_at_markers};

pub(crate) fn conversation(record: Value, options: &ReadOptions) -> Result<Conversation> {
    let mut columns = Columns::new(record)?;
    let mut turns = Turns::default();
    refuse_untrainable(&columns)?;
    refuse_wrapped(&columns, options)?;
    let usual = MESSAGES.iter().copied().find(|name| options.answer_column.is_none() && columns.is_filled(name));
    let listed = columns.choose("messages_column", options.messages_column.as_deref(), usual.as_slice())?;
    let needs_image = match listed {
        Some(name) => {
            turns.push_list(&columns.take(name)?, name)?;
            turns.open_with_system(&mut columns)?;
            false
        }
        None => question_and_answer(&mut columns, &mut turns, options)?,
    };

    // A conversation without images is usual. An empty cell, or a question without its image, may be a slip.
    let is_empty_cell = |name| columns.get(name).is_some_and(|cell| cell.is_blank() && !matches!(cell, Value::List(_)));
    let expects_image = listed.is_none() || options.image_column.is_some() || IMAGES.iter().copied().any(is_empty_cell);
    let images = if turns.inline_images.is_empty() {
        let has_place = needs_image || turns.messages.iter().any(|message| message.images() > 0);
        listed_images(&mut columns, options, if listed.is_some() { "images" } else { "image_path" }, has_place)?
    } else {
        ensure!(!columns.is_filled("images"), "name the images either in the messages or under \"images\"");
        std::mem::take(&mut turns.inline_images)
    };
    columns.left.retain(|(_, value)| !value.is_blank());
    let unused_in_messages = std::mem::take(&mut turns.unused);
    for (name, value) in unused_in_messages.iter().filter(|_| options.image_column.as_deref() != Some("")) {
        let key = name.rsplit('.').next().unwrap_or(name);
        let is_image = if images.is_empty() { is_like_image(key, value) } else { value.holds(&Source::is_evident) };
        ensure!(
            !is_image,
            "{:?} looks like an image, and would go unused; call it \"images\", or remove it",
            excerpt(name)
        );
    }
    if images.is_empty() {
        let unused = columns.left.iter().find(|(name, value)| is_like_image(name, value));
        if let Some((name, _)) = unused.filter(|_| options.image_column.is_none()) {
            bail!(
                "{:?} would go unused, and the text be trained alone; set data.image_column to it, or to \"\" for none",
                excerpt(name)
            );
        }
        ensure!(!needs_image, "the record has no image for data.prompt to ask about; add it, or set data.image_column");
    }
    let conversation = Conversation {
        messages: turns.placing(images.len()),
        may_lack_image: images.is_empty() && expects_image,
        images,
        ignored_keys: columns.left.into_iter().chain(unused_in_messages).map(|(name, _)| excerpt(name)).collect(),
    };
    conversation.check()?;
    Ok(conversation)
}

/// `prompt` as `data.prompt` is asked of so many image files.
pub(crate) fn question(system: Option<&str>, prompt: &str, images: usize) -> Vec<Message> {
    let mut turns = Turns::default();
    turns.messages.extend(system.map(|text| Message::of_text(Role::System, text)));
    turns.messages.push(Message::new(Role::User, split_at_markers(prompt)));
    turns.placing(images)
}

/// Such as `{"data": [...]}`.
fn refuse_wrapped(columns: &Columns, options: &ReadOptions) -> Result<()> {
    if columns.left.iter().any(|(name, _)| is_known_column(name, options)) {
        return Ok(());
    }
    // One known key is not enough: a part, or a line of an answer, has a "text" too.
    let is_record = |item: &Value| {
        let names = || item.members().iter().map(|(name, _)| name);
        names().filter(|name| is_known_column(name, options)).count() > 1
            || names().any(|name| is_messages_column(name, options))
    };
    let lists_records = |value: &Value| matches!(value, Value::List(items) if items.iter().any(is_record));
    match columns.left.iter().find(|(_, value)| value.holds(&lists_records)) {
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
    // As preference data marks an answer to avoid.
    let verdict = columns.get("kto_tag").or(columns.get("completion").and(columns.get("label")));
    ensure!(verdict != Some(&Value::Literal("false".into())), "the answer is marked as a bad one; remove the record");
    Ok(())
}

/// Whether the question is `data.prompt`, which is about an image.
fn question_and_answer(columns: &mut Columns, turns: &mut Turns, options: &ReadOptions) -> Result<bool> {
    let has = |names: [&str; 2]| names.iter().all(|name| columns.get(name).is_some());
    // These pairs settle which column is which, whatever else the record has.
    let is_native = has(["image_path", "text"]) && options.answer_column.is_none();
    let (questions, answers): (&[_], &[_]) = match () {
        () if is_native => (if options.prompt.is_some() { &[] } else { QUESTIONS }, &["text"]),
        () if has(["prompt", "completion"]) => (&["prompt"], &["completion"]),
        () if has(["instruction", "output"]) => (&["instruction"], &["output"]),
        () => (QUESTIONS, ANSWERS),
    };
    let is_free = |name: &&str| Some(*name) != options.prompt_column.as_deref();
    let answers = Vec::from_iter(answers.iter().copied().filter(is_free));
    let answer_name =
        columns.choose("answer_column", options.answer_column.as_deref(), &answers)?.with_context(|| {
            format!(
                "a record needs \"messages\", or an answer such as \"text\", but this one has {}; set \
                 data.answer_column or data.messages_column",
                columns.names()
            )
        })?;
    let mut answer = columns.take(answer_name)?;
    let question_name = columns.choose("prompt_column", options.prompt_column.as_deref(), questions)?;
    let question = question_name.map(|name| columns.take(name)).transpose()?.unwrap_or_default();

    let question = messages_in_cell(&question, question_name.unwrap_or_default())?.unwrap_or(question);
    // After a plain question, a whole conversation in JSON is rather the transcript of one in the image.
    if let Some(messages) = messages_in_cell(&answer, answer_name)?
        && (is_list_of_messages(&question) || matches!(&messages, Value::List(items) if messages::are_answers(items)))
    {
        answer = messages;
    }

    let uses_prompt = question.is_blank();
    if uses_prompt {
        let prompt = options
            .prompt
            .as_deref()
            .or(options.recorded.prompt.as_deref())
            .context("the record has only an answer; set data.prompt to the question, or data.prompt_column")?;
        turns.messages.push(Message::new(Role::User, split_at_markers(prompt)));
    } else if is_list_of_messages(&question) {
        turns.is_context = true;
        turns.push_list(&question, question_name.unwrap_or_default())?;
        turns.is_context = false;
    } else if question_name == Some("instruction") {
        alpaca_question(question, columns, turns)?;
    } else {
        turns.push(Role::User, &question).context("the question")?;
    }
    turns.push_answer(&answer, answer_name)?;
    if !questions.is_empty() {
        turns.open_with_system(columns)?;
    }
    if let Some(text) = options.recorded.system.as_ref().filter(|_| turns.messages[0].role != Role::System) {
        turns.messages.insert(0, Message::of_text(Role::System, text));
    }
    Ok(uses_prompt)
}

/// As in LLaMA-Factory: earlier pairs of turns are under "history", and "input" follows the instruction.
fn alpaca_question(mut instruction: Value, columns: &mut Columns, turns: &mut Turns) -> Result<()> {
    let history = columns.take("history")?;
    if !history.is_blank() {
        for pair in messages::items(&history, "history")?.iter() {
            let pair = if let Value::List(pair) = pair { &pair[..] } else { &[] };
            let [question, answer] = pair else { bail!("\"history\" must be a list of [question, answer]") };
            turns.push(Role::User, question).context("\"history\"")?;
            turns.push_answer(answer, "history")?;
        }
    }
    match (&mut instruction, columns.take("input")?) {
        (_, input) if input.is_blank() => {}
        (Value::Text(text), Value::Text(input) | Value::Literal(input)) => *text += &format!("\n{input}"),
        _ => bail!("\"instruction\" and \"input\" must be strings"),
    }
    turns.push(Role::User, &instruction).context("the question")
}

/// A column that holds images' bytes comes before one that only names them, and `first` before other names.
fn listed_images(columns: &mut Columns, options: &ReadOptions, first: &str, has_place: bool) -> Result<Vec<Source>> {
    let passes =
        |name: &str, test: &dyn Fn(&Value) -> bool| columns.get(name).is_some_and(|column| column.holds(&test));
    let files = FILES.iter().filter(|name| has_place || passes(name, &Source::is_evident));
    let usual = IMAGES.iter().chain(files).copied().filter(|name| columns.is_filled(name));
    let best = usual.min_by_key(|name| (!passes(name, &|value| matches!(value, Value::Bytes(_))), *name != first));
    let named = options.image_column.as_deref();
    if named == Some("") {
        return Ok(Vec::new());
    }
    let Some(name) = columns.choose("image_column", named, best.as_slice())? else { return Ok(Vec::new()) };
    Source::all_in(&columns.take(name)?).with_context(|| format!("{name:?}"))
}

fn is_like_image(name: &str, value: &Value) -> bool {
    let name = name.to_lowercase();
    ["image", "img", "picture", "photo"].iter().any(|word| name.starts_with(word)) || value.holds(&Source::is_evident)
}
