//! The batches that a run will see, found by replaying its steps on the examples' sizes alone.

use std::sync::Arc;

use anyhow::Result;
use vlft_data::{Dataset, Example, Processor, Question};
use vlft_models::{Capacity, Workload};

use crate::config::Settings;
use crate::distributed::ParallelDims;
use crate::inputs::data::Data;
use crate::inputs::sampler::{EVALUATION_CHUNK, Sampler};

/// After one epoch, and this many examples, a later shuffle is unlikely to bring a larger batch.
const ENOUGH_EXAMPLES: usize = 20_000;

/// What is planned for a question that is not known: its text, and a phone's photo before it is resized.
const USUAL_TEXT_TOKENS: usize = 128;
const USUAL_IMAGE_PIXELS: usize = 12_000_000;
const LARGEST_BATCH: usize = 1024;

#[derive(Default)]
pub(crate) struct BatchStats {
    /// Each replica's sequences of each step, in order.
    steps: Vec<Vec<Workload>>,
    /// The same for each chunk of the validation set.
    validation: Vec<Vec<Workload>>,
    /// In all examples together.
    pub(super) image_tokens: usize,
    pub(super) largest_image_tokens: usize,
    /// Before resizing.
    pub(super) largest_image_pixels: usize,
    /// The KV cache for the longest prompt with its answer, and for the largest batch of those.
    pub(super) longest_answer: Capacity,
    pub(super) largest_answer_batch: Capacity,
}

/// For each of a [`Workload`]'s sizes, the most that any micro-batch has.
pub(super) struct LargestBatches {
    pub(super) step: Workload,
    pub(super) validation: Workload,
}

impl BatchStats {
    /// `answers` is how many of the held-out examples get a generated answer.
    pub(crate) fn of(data: &Data, settings: &Settings, answers: usize, dims: ParallelDims) -> Result<Self> {
        let balance = |sequences| dims.balance(sequences, |sequence: &Workload| sequence.tokens);
        let mut stats = Self::default();
        let train = stats.measure(data, &data.train)?;
        let validation = stats.measure(data, &data.validation)?;
        stats.validation = validation.chunks(EVALUATION_CHUNK).map(<[_]>::concat).flat_map(balance).collect();
        if answers > 0 {
            let rows_of = |example: &Arc<Example>| {
                let Question { prompt, answer } = data.processor.question(example)?;
                Ok(prompt.ids.len() + settings.generate.new_tokens(answer.len()))
            };
            let asked = data.validation.examples.iter().take(answers);
            let cache_rows = asked.map(rows_of).collect::<Result<Vec<_>>>()?;
            [stats.longest_answer, stats.largest_answer_batch] = [1, settings.generate.batch_answers()]
                .map(|size| Capacity::for_batches(&cache_rows, size).times(settings.generate.view_count()));
        }
        if !train.is_empty() {
            let sampler = Sampler::new(settings, train.len());
            let enough = train.len().max(ENOUGH_EXAMPLES).div_ceil(settings.train.step_examples().min(train.len()));
            let sequences = |done| sampler.examples(done).into_iter().flat_map(|index| train[index].clone()).collect();
            stats.steps = (0..sampler.steps.min(enough)).map(sequences).flat_map(balance).collect();
        }
        Ok(stats)
    }

    /// Any one question within `data.max_length`, and batches of questions about one page.
    pub(super) fn of_any_questions(processor: &Processor, settings: &Settings) -> Result<Self> {
        let tokens = settings.data.max_length.clamp(2, 1 << 20);
        let image_tokens = processor.image_budget.max_tokens.map_or(tokens - 1, |most| most.min(tokens - 1));
        let tiles = processor.largest_tiles()?;
        let tile_tokens = tiles.iter().copied().max().unwrap_or(0).min(image_tokens);
        let page_tokens = tiles.iter().sum::<usize>().min(image_tokens);
        let [longest, usual] = [tokens, tokens.min(page_tokens + USUAL_TEXT_TOKENS)]
            .map(|prompt| prompt + settings.generate.new_tokens(0));
        let sequences = settings.generate.batch_answers().min(LARGEST_BATCH);
        let views = settings.generate.view_count();
        Ok(Self {
            validation: vec![vec![Workload {
                tokens,
                supervised_tokens: 1,
                tail_tokens: 2,
                image_tokens,
                tile_tokens,
            }]],
            largest_image_tokens: page_tokens,
            largest_image_pixels: USUAL_IMAGE_PIXELS,
            longest_answer: Capacity { tokens: longest, sequences: 1 }.times(views),
            largest_answer_batch: Capacity { tokens: usual.saturating_mul(sequences).max(longest), sequences }
                .times(views),
            ..Self::default()
        })
    }

    /// One step of one sequence without images, for a model whose tokenizer is missing.
    pub(crate) fn of_text(tokens: usize) -> Self {
        let sequence = Workload { tokens, supervised_tokens: tokens, tail_tokens: tokens, ..Workload::default() };
        Self { steps: vec![vec![sequence]], ..Self::default() }
    }

    /// The sizes of each example's sequences. It also updates the image statistics.
    fn measure(&mut self, data: &Data, dataset: &Dataset) -> Result<Vec<Vec<Workload>>> {
        let examples = dataset.examples.iter().map(|example| {
            let sequences = data.processor.sequences(example)?;
            for tiles in sequences.iter().flat_map(|sequence| sequence.images()) {
                let tokens = tiles.iter().map(|tile| tile.tokens()).sum();
                let [width, height] = tiles[0].image.size;
                self.largest_image_tokens = self.largest_image_tokens.max(tokens);
                self.largest_image_pixels = self.largest_image_pixels.max(width as usize * height as usize);
                self.image_tokens += tokens;
            }
            Ok(sequences.iter().map(Workload::of).collect())
        });
        examples.collect()
    }

    /// In tokens.
    pub(super) fn longest_sequence(&self) -> usize {
        self.steps.iter().chain(&self.validation).flatten().map(|sequence| sequence.tokens).max().unwrap_or(0)
    }

    /// In tokens. Without training steps, the largest chunk of the validation set.
    pub(super) fn largest_step(&self) -> usize {
        let steps = if self.steps.is_empty() { &self.validation } else { &self.steps };
        let tokens = steps.iter().map(|step| step.iter().map(|sequence| sequence.tokens).sum());
        tokens.fold(self.longest_sequence(), usize::max)
    }

    /// When sequences are packed up to `capacity` tokens.
    pub(super) fn largest_batches(&self, capacity: usize) -> LargestBatches {
        let [step, validation] = [&self.steps, &self.validation].map(|groups| {
            let mut largest = Workload::default();
            for sequences in groups {
                let mut batch = Workload::default();
                for &sequence in sequences {
                    batch =
                        if batch.tokens + sequence.tokens <= capacity { batch.packed_with(sequence) } else { sequence };
                    largest = largest.or_larger(batch);
                }
            }
            largest
        });
        LargestBatches { step, validation }
    }
}
