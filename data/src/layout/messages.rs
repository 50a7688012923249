//! A column with a list of messages, as TRL, OpenAI, ShareGPT and Google write it.

use anyhow::{Context as _, Result, ensure};

use super::question::HISTORY;
use super::turns::{Context, Turns};
use crate::ReadOptions;
use crate::columns::{Columns, MESSAGES};
use crate::conversation::Role;

fn usual_column(columns: &Columns, options: &ReadOptions) -> Option<&'static str> {
    let has_contents =
        || columns.get("contents").and_then(|list| list.items().first()).is_some_and(|first| Role::of(first).is_ok());
    columns.first_filled(MESSAGES).or_else(|| has_contents().then_some("contents")).filter(|_| !options.names_answer())
}

pub(super) fn fits(columns: &Columns, context: &Context) -> bool {
    context.options.messages_column.is_some() || usual_column(columns, context.options).is_some()
}

pub(super) fn read(columns: &mut Columns, turns: &mut Turns) -> Result<()> {
    let options = turns.context.options;
    let usual = usual_column(columns, options);
    let name = columns.choose("messages_column", options.messages_column.as_deref(), usual.as_slice())?;
    let name = name.context("the record has no messages")?;
    turns.is_conversation = true;
    turns.push_list(&columns.take(name)?, name)?;
    for history in HISTORY {
        let has_turns = columns.get(history).is_some_and(|list| !list.items().is_empty());
        ensure!(!has_turns, "{history:?} stands beside {name:?}; put its turns before those, or remove it");
    }
    turns.open_with_system(columns)
}
