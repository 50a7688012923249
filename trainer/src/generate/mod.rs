//! Generates a loaded model's answers to examples.

mod draft;
mod generator;
mod sampling;

use std::sync::Arc;

use anyhow::Result;
use vlft_data::{Example, Question, random};
use vlft_models::Capacity;

use crate::config::GenerateSettings;
use crate::distributed::ParallelDims;
use crate::run::score::Prediction;
use crate::runtime::Runner;
use draft::DraftSources;
use generator::{FinishReason, Generator, Request, TokenEvent};
use sampling::TokenSampler;

/// Answers each example's last turn, together with the other ranks. `progress` gets the fraction that is done.
///
/// The examples' own answers and the `known_answers` serve as drafts, which save passes and change no token.
pub(crate) fn answer(
    runner: &mut Runner,
    examples: &[Arc<Example>],
    settings: &GenerateSettings,
    known_answers: Arc<[Vec<u32>]>,
    progress: impl Fn(f64),
) -> Result<Vec<Prediction>> {
    let ParallelDims { dp_rank, dp_size, pp_size, .. } = runner.dims();
    let share: Vec<_> = examples.iter().skip(dp_rank).step_by(dp_size).map(Arc::as_ref).collect();
    let answers = answer_share(runner, &share, settings, known_answers, progress)?;
    let by_replica: Vec<_> = runner.group.all_gather(answers)?.into_iter().step_by(pp_size).collect();
    // Paths may differ between machines, so each rank takes them from its own examples.
    let named = |(number, example): (usize, &Arc<Example>)| Prediction {
        place: example.place.clone(),
        images: example.images.iter().map(|image| image.path.display().to_string()).collect(),
        ..by_replica[number % dp_size][number / dp_size].clone()
    };
    Ok(examples.iter().enumerate().map(named).collect())
}

/// Answers this replica's examples. The caller fills in each prediction's `place` and `images`.
fn answer_share(
    runner: &mut Runner,
    examples: &[&Example],
    settings: &GenerateSettings,
    known_answers: Arc<[Vec<u32>]>,
    progress: impl Fn(f64),
) -> Result<Vec<Prediction>> {
    let mut predictions = Vec::new();
    let mut requests = Vec::new();
    for example in examples {
        let Question { prompt, answer } = runner.processor.question(example)?;
        predictions.push(Prediction { expected: runner.processor.text(&answer)?, ..Prediction::default() });
        // The sampler's seed is a hash of the question, so an answer does not depend on its batch.
        let images = example.images.iter().flat_map(|image| image.digest.map(u32::from));
        let question = images.chain(prompt.ids.iter().copied());
        let key = question.fold(random::key(settings.seed, "sampling"), |key, part| random::hash(&[key, part.into()]));
        let max_new_tokens = settings.new_tokens(answer.len());
        let drafts = DraftSources { expected: answer, known: known_answers.clone() };
        requests.push(Request { prompt, max_new_tokens, sampler: TokenSampler::new(settings, key), drafts });
    }
    let capacity = largest_capacity(runner, &requests, settings.batch_size);
    let mut generator = Generator::new(runner, capacity);
    requests.into_iter().for_each(|request| _ = generator.submit(request));

    // A prefill counts as half of an answer's work.
    let mut halves_done = 0;
    let mut advance = |halves: usize| {
        halves_done += halves;
        progress(halves_done as f64 / (2 * examples.len()) as f64);
    };
    while !generator.is_idle() {
        for TokenEvent { request, mut tokens, finish } in generator.step(&mut advance)? {
            let prediction = &mut predictions[request];
            tokens.pop_if(|_| finish == Some(FinishReason::Stop));
            prediction.tokens.extend(tokens.iter().map(|token| token.id));
            prediction.logprobs.extend(tokens.iter().map(|token| token.logprob));
            prediction.passes += 1;
            prediction.cut_off = finish == Some(FinishReason::Length);
            advance(usize::from(finish.is_some()));
        }
    }
    for prediction in &mut predictions {
        prediction.generated = runner.processor.text(&prediction.tokens)?;
    }
    Ok(predictions)
}

/// The KV cache for the largest batch that fits every rank's memory budget, or else for one request.
fn largest_capacity(runner: &Runner, requests: &[Request], batch_size: usize) -> Capacity {
    let tokens: Vec<_> = requests.iter().map(|request| request.prompt.ids.len() + request.max_new_tokens).collect();
    let fits = |capacity: &Capacity| {
        let mut budgets = runner.ranks.iter();
        budgets.all(|budget| budget.kv_cache_cost.bytes(*capacity) <= budget.generation_bytes)
    };
    let mut candidates = (2..=batch_size.min(tokens.len())).rev().map(|size| Capacity::for_batches(&tokens, size));
    candidates.find(fits).unwrap_or(Capacity::for_batches(&tokens, 1))
}
