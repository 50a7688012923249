//! Donut's `ground_truth`: the answer is its `gt_parse`. For DocVQA, its `gt_parses` has the question too.

use anyhow::{Context as _, Result, ensure};

use super::answer::donut_wrapper;
use super::question_answer;
use super::turns::{Context, Turns};
use crate::ReadOptions;
use crate::columns::{Columns, is_answer_column};

fn wrapper_column(columns: &Columns, options: &ReadOptions) -> Option<usize> {
    columns.unused.iter().position(|(name, value)| donut_wrapper(value).is_some() && is_answer_column(name, options))
}

pub(super) fn fits(columns: &Columns, context: &Context) -> bool {
    let options = context.options;
    let is_unwrapped =
        || columns.is_filled("gt_parse") && !columns.unused.iter().any(|(name, _)| is_answer_column(name, options));
    options.field_columns.is_empty()
        && (wrapper_column(columns, options).is_some() || (!options.names_answer() && is_unwrapped()))
}

pub(super) fn read(columns: &mut Columns, turns: &mut Turns) -> Result<()> {
    let Some(index) = wrapper_column(columns, turns.context.options) else {
        let parse = columns.take("gt_parse")?;
        columns.unused.push(("ground_truth".into(), parse));
        return question_answer::read(columns, turns);
    };
    let wrapper = donut_wrapper(&columns.unused[index].1).context("the record has no \"gt_parse\"")?.into_owned();
    if let [first, others @ ..] = wrapper.get("gt_parses").items()
        && !first.get("question").is_blank()
    {
        ensure!(
            others.iter().all(|other| other == first),
            "\"gt_parses\" has several answers; keep one, or make each a record"
        );
        columns.unused[index].1 = first.get("answer").clone();
        columns.take("question")?;
        columns.unused.push(("question".into(), first.get("question").clone()));
    } else {
        columns.unused[index].1 = wrapper;
    }
    question_answer::read(columns, turns)
}
