//! What a run would do, worked out without its weights.

use std::fmt;
use std::num::NonZero;

use anyhow::Result;
use serde::Serialize;

use crate::config::{Config, Precision};
use crate::distributed::ProcessGroup;
use crate::inputs::adapter::LoraSpec;
use crate::inputs::data::{Data, History, Size};
use crate::inputs::sampler::Sampler;
use crate::plan::{BatchStats, Plan, RankPlan, Task};
use crate::runtime::Runtime;
use crate::train::TrainSchedule;

/// What `vlft check` prints: as text through `Display`, and as JSON through `Serialize`.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The adapter's included.
    parameters: usize,
    trainable_parameters: usize,
    /// The largest of any rank.
    peak_memory_bytes: usize,
    fits_in_memory: bool,
    ranks: Vec<Rank>,
    /// The training file's, in its order.
    examples: Vec<Size>,
    #[serde(flatten)]
    split: Option<Split>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    shown: Vec<Shown>,
    #[serde(skip)]
    plan: Plan,
    #[serde(skip)]
    verdict: String,
}

#[derive(Debug, Serialize)]
struct Split {
    train_examples: usize,
    validation_examples: usize,
    skipped_records: usize,
    steps: usize,
}

#[derive(Debug, Serialize)]
struct Rank {
    first_layer: usize,
    layers: usize,
    /// Its layers' weights, and the output head's if it has that.
    decoder_bytes: usize,
    peak_memory_bytes: usize,
}

/// A sequence, with its supervised tokens between `⟦` and `⟧`.
#[derive(Debug, Serialize)]
struct Shown {
    place: String,
    text: String,
}

/// Checks the config, the data and any weights that are on the disk. `show` examples are spelled out.
///
/// The plan is for so many `ranks`, each with a machine like this one. None of them has to be started.
pub fn check(config: &Config, show: usize, ranks: NonZero<usize>) -> Result<Report> {
    let settings = config.settings();
    let runtime = Runtime::open(&ProcessGroup::alone(), &settings.model, Precision::Auto)?;
    let base = &runtime.base;
    let selection = LoraSpec::new(&base.model, &settings.lora, settings.lora.init_from.as_deref())?.selection;
    let trainable_parameters = selection.parameters();
    let data =
        base.has_tokenizer().then(|| Data::for_training(base, settings, &mut History::new(settings)?)).transpose()?;
    let task = Task::train(&settings.train, &selection, None);
    let mut planner = runtime.planner(settings, &task)?;
    let mut machine = planner.machines[0];
    // The limit stands for the machine, even if this one has less.
    machine.limit = settings.train.memory_limit.as_ref().map_or(machine.limit, |limit| limit.bytes);
    planner.machines = vec![machine; ranks.get()];

    let mut examples = Vec::new();
    let mut split = None;
    let mut shown = Vec::new();
    let plan = if let Some(mut data) = data {
        let plan = planner.fit(&mut data)?;
        if plan.fits() {
            data.warn_of_image_size();
        }
        let schedule = TrainSchedule::new(&settings.train, &Sampler::new(settings, data.train.len()));
        schedule.warn_of_long_warmup();
        let train_examples = data.train.len();
        let validation_examples = data.validation.len();
        split =
            Some(Split { train_examples, validation_examples, skipped_records: data.skipped, steps: schedule.steps });
        examples = data.file.examples.iter().map(|example| data.size(example)).collect::<Result<_>>()?;
        shown = spell_out(&data, show)?;
        plan
    } else {
        let id = &settings.model.id;
        let tokens = settings.data.max_length;
        log::warn!(
            "{id} has no tokenizer, so the data is not checked, and the plan is for examples of {tokens} tokens"
        );
        planner.plan(&BatchStats::of_text(tokens))
    };
    let verdict = plan.verdict(settings);
    if !plan.fits() {
        log::warn!("{verdict}");
    }
    let parameters = base.model.schema().parameters() + trainable_parameters;
    let peak_memory_bytes = plan.peak();
    let fits_in_memory = plan.fits();
    let rank = |budget @ RankPlan { stage, .. }: &RankPlan| Rank {
        first_layer: stage.layers.start,
        layers: stage.layers.len(),
        decoder_bytes: planner.decoder_bytes(stage, plan.quantization),
        peak_memory_bytes: budget.peak(),
    };
    let ranks = plan.ranks.iter().map(rank).collect();
    Ok(Report {
        parameters,
        trainable_parameters,
        peak_memory_bytes,
        fits_in_memory,
        ranks,
        examples,
        split,
        shown,
        plan,
        verdict,
    })
}

fn spell_out(data: &Data, count: usize) -> Result<Vec<Shown>> {
    let mut shown = Vec::new();
    for example in data.file.examples.iter().take(count) {
        for sequence in data.processor.sequences(example)? {
            let runs = data.processor.describe(&sequence)?.into_iter();
            let text = runs.map(|(text, supervised)| if supervised { format!("⟦{text}⟧") } else { text }).collect();
            shown.push(Shown { place: example.place.clone(), text });
        }
    }
    Ok(shown)
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for Shown { place, text } in &self.shown {
            writeln!(out, "--- {place} (⟦supervised⟧)\n{}\n", vlft_data::text::for_terminal(text, &['\n', '\t']))?;
        }
        let [trainable, all] =
            [self.trainable_parameters, self.parameters].map(|count| indicatif::HumanCount(count as u64));
        writeln!(out, "parameters: {trainable} trainable of {all}")?;
        if let Some(Split { train_examples, validation_examples, skipped_records, steps }) = &self.split {
            if *skipped_records > 0 {
                writeln!(out, "bad records skipped: {skipped_records}")?;
            }
            writeln!(out, "examples: {train_examples} to train on, {validation_examples} held out; {steps} steps")?;
            let range = |count: fn(&Size) -> usize| {
                let counts = self.examples.iter().map(count);
                let least = counts.clone().min().unwrap_or(0);
                let most = counts.max().unwrap_or(0);
                if least == most { most.to_string() } else { format!("{least} to {most}") }
            };
            let tokens = range(|size| size.tokens);
            let supervised = range(|size| size.supervised_tokens);
            let images = range(|size| size.image_tokens);
            writeln!(
                out,
                "tokens in an example: {tokens}, of which {images} are for images and {supervised} supervised"
            )?;
        }
        // The verdict on a run that does not fit has been given as a warning.
        write!(
            out,
            "memory plan:\n{}{}",
            self.plan,
            if self.fits_in_memory { &self.verdict } else { "it does not fit" }
        )
    }
}
