//! Generates a loaded model's answers.

mod answerer;
mod completion;
mod constraint;
mod draft;
mod generator;
mod sampling;
mod vocabulary;
mod vote;

use std::sync::Arc;

use anyhow::Result;
use vlft_data::Example;
use vlft_models::Capacity;

use crate::config::GenerateSettings;
use crate::distributed::ParallelDims;
use crate::runtime::Runner;
use crate::scoring::Prediction;
pub(crate) use answerer::{Answerer, Overrides};
pub(crate) use completion::Completion;
pub(crate) use generator::{Generator, Request, RequestId, TokenEvent};
pub(crate) use sampling::Choice;

/// Answers each example's last turn, together with the other ranks. `progress` gets the fraction that is done.
pub(crate) fn answer(
    runner: &mut Runner,
    answerer: &Answerer,
    examples: &[Arc<Example>],
    progress: impl Fn(f64),
) -> Result<Vec<Prediction>> {
    let ParallelDims { dp_rank, dp_size, pp_size, .. } = runner.dims();
    let share: Vec<_> = examples.iter().skip(dp_rank).step_by(dp_size).map(Arc::as_ref).collect();
    let answers = complete(runner, answerer, &share, progress)?.into_iter().zip(share).map(|(completion, example)| {
        let likelihood = answerer.likelihood(&completion, answerer.is_as_trained(example)?);
        Ok((completion.ids(), completion.is_cut_off(), likelihood))
    });
    let answers = answers.collect::<Result<Vec<_>>>()?;
    let by_replica: Vec<_> = runner.group.all_gather(answers)?.into_iter().step_by(pp_size).collect();
    let processor = &runner.processor;
    let predictions = examples.iter().enumerate().map(|(number, example)| {
        let (tokens, cut_off, likelihood) = by_replica[number % dp_size][number / dp_size].clone();
        Ok(Prediction {
            place: example.place.clone(),
            images: example.images.iter().map(|image| image.path.display().to_string()).collect(),
            document: example.document_digest(),
            expected: processor.text(&processor.question(example)?.answer)?,
            generated: processor.text(&tokens)?,
            tokens,
            cut_off,
            likelihood,
        })
    });
    predictions.collect()
}

/// Answers this replica's examples.
pub(crate) fn complete(
    runner: &mut Runner,
    answerer: &Answerer,
    examples: &[&Example],
    progress: impl Fn(f64),
) -> Result<Vec<Completion>> {
    let requests = examples.iter().map(|example| answerer.request(example, &runner.processor));
    let requests = requests.collect::<Result<Vec<_>>>()?;
    let mut completions = Vec::from_iter(requests.iter().map(|_| Completion::default()));
    let capacity = largest_capacity(runner, &requests, &answerer.settings);
    let mut generator = Generator::new(runner, capacity);
    requests.into_iter().for_each(|request| _ = generator.submit(request));

    // A prefill counts as half of an answer's work.
    let mut halves_done = 0;
    let mut advance = |halves: usize| {
        halves_done += halves;
        progress(halves_done as f64 / (2 * examples.len()) as f64);
    };
    while !generator.is_idle() {
        for event in generator.step(&mut advance)? {
            completions[event.request].extend(&event);
            advance(usize::from(event.finish.is_some()));
        }
    }
    Ok(completions)
}

/// The KV cache for the largest batch that fits every rank's memory budget, or else for one request.
fn largest_capacity(runner: &Runner, requests: &[Request], settings: &GenerateSettings) -> Capacity {
    let tokens: Vec<_> = requests.iter().map(|request| request.prompt.ids.len() + request.max_new_tokens).collect();
    let fits = |capacity: &Capacity| {
        let mut budgets = runner.ranks.iter();
        budgets.all(|budget| budget.kv_cache_cost.bytes(*capacity) <= budget.generation_bytes)
    };
    let of_batches = |size| Capacity::for_batches(&tokens, size).times(settings.view_count());
    (2..=settings.batch_answers().min(tokens.len())).rev().map(of_batches).find(fits).unwrap_or(of_batches(1))
}
