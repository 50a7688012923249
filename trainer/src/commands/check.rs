//! What a run would do, worked out without its weights.

use std::fmt;
use std::num::NonZero;

use anyhow::Result;
use serde::Serialize;
use vlft_data::image::Crop;
use vlft_data::{Description, ImageFile};
use vlft_weights::human_bytes;

use crate::config::{Config, Precision, Quantize, When};
use crate::distributed::ProcessGroup;
use crate::generate::Answerer;
use crate::inputs::adapter::LoraSpec;
use crate::inputs::data::{Data, History, Size};
use crate::inputs::sampler::Sampler;
use crate::inputs::schema;
use crate::plan::{BatchStats, RankPlan, Task};
use crate::runtime::Runtime;
use crate::train::TrainSchedule;

/// What `vlft check` prints: as text through `Display`, and as JSON through `Serialize`.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// Including the adapter's.
    parameters: usize,
    trainable_parameters: usize,
    /// The largest of any rank.
    peak_memory_bytes: usize,
    fits_in_memory: bool,
    ranks: Vec<Rank>,
    /// The size of each example of the training file, in the file's order.
    examples: Vec<Size>,
    /// What the training file was found to hold.
    #[serde(flatten)]
    description: Option<Description>,
    #[serde(flatten)]
    split: Option<Split>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    shown: Vec<Shown>,
    #[serde(skip)]
    plan: String,
    #[serde(skip)]
    verdict: String,
    /// A line on what one of several ranks' machines could do by itself.
    #[serde(skip)]
    alone: String,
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
    /// The weights of the rank's layers, and of the output head if the rank has it.
    decoder_bytes: usize,
    peak_memory_bytes: usize,
}

/// A sequence, with its supervised tokens between `⟦` and `⟧`.
#[derive(Debug, Serialize)]
struct Shown {
    place: String,
    text: String,
    /// A line for each image that is trimmed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    crops: Vec<String>,
}

/// Checks the config, the data and any weights that are on the disk, and decodes the first `show` examples.
///
/// The plan is for `ranks` ranks, each on a machine like this one. None of them has to be started.
pub fn check(config: &Config, show: usize, ranks: NonZero<usize>) -> Result<Report> {
    let settings = config.settings();
    let runtime = Runtime::open(&ProcessGroup::alone(), &settings.model, Precision::Auto)?;
    let base = &runtime.base;
    let selection = LoraSpec::new(&base.model, &settings.lora, None)?.selection;
    let mut settings = settings.clone();
    let read_data = || {
        let mut history = History::new(&settings)?;
        Data::for_training(base, &mut settings, &mut history)
    };
    let mut data = base.has_tokenizer().then(read_data).transpose()?;
    let settings = &settings;
    if let Some((data, source)) = data.as_ref().zip(settings.generate.schema.as_ref()) {
        Answerer::for_training(data, base.model.vocab_size(), &settings.generate, schema::read(Some(source))?)?;
    }
    let task = Task::train(&settings.train, &selection, None);
    let mut planner = runtime.planner(settings, &task)?;
    let mut machine = planner.machines[0];
    // `train.memory_limit` describes the machine to plan for, even if this one has less.
    machine.limit = settings.train.memory_limit.as_ref().map_or(machine.limit, |limit| limit.bytes);
    planner.machines = vec![machine; ranks.get()];

    // A question and an answer have a token each, and no model reads more than 2^20.
    let tokens = settings.data.max_length.clamp(2, 1 << 20);
    let plan = if let Some(data) = &mut data {
        planner.fit(data)?
    } else {
        log::warn!(
            "{} has no tokenizer, so the data is not checked, and the plan is for examples of {tokens} tokens",
            settings.model.id
        );
        planner.plan(&BatchStats::of_text(tokens))?
    };
    let rank = |rank: &RankPlan| Rank {
        first_layer: rank.stage.layers.start,
        layers: rank.stage.layers.len(),
        decoder_bytes: planner.decoder_bytes(&rank.stage, plan.placement.quantization),
        peak_memory_bytes: rank.peak(),
    };
    let mut report = Report {
        parameters: base.model.schema().parameters() + selection.parameters(),
        trainable_parameters: selection.parameters(),
        peak_memory_bytes: plan.peak(),
        fits_in_memory: plan.fits(),
        ranks: plan.ranks.iter().map(rank).collect(),
        plan: plan.to_string(),
        verdict: plan.verdict(settings),
        ..Report::default()
    };
    if ranks.get() > 1 {
        let mut sparing = settings.clone();
        sparing.model.quantize = Quantize::Auto;
        sparing.train.recompute = When::Always;
        let mut planner = runtime.planner(&sparing, &task)?;
        planner.machines = vec![machine];
        let alone =
            data.as_ref().map_or_else(|| planner.plan(&BatchStats::of_text(tokens)), |data| planner.plan_for(data))?;
        report.alone = format!(
            "one machine alone, with model.quantize = \"auto\" and every layer recomputed, would need {}: {}\n",
            human_bytes(alone.peak() as u64),
            alone.describe_weights()
        );
    }
    if let Some(data) = data {
        if plan.fits() {
            data.warn_of_image_size();
            data.warn_of_boxes()?;
        }
        report.split = Some(Split {
            train_examples: data.train.len(),
            validation_examples: data.validation.len(),
            skipped_records: data.skipped,
            steps: TrainSchedule::new(&settings.train, &Sampler::new(settings, data.train.len())).steps,
        });
        report.examples = data.file.examples.iter().map(|example| data.size(example)).collect::<Result<_>>()?;
        report.description = Some(data.file.description.clone());
        report.shown = decode_examples(&data, show)?;
    }
    if !plan.fits() {
        log::warn!("{}", report.verdict);
    }
    Ok(report)
}

fn decode_examples(data: &Data, count: usize) -> Result<Vec<Shown>> {
    let mut shown = Vec::new();
    for example in data.file.examples.iter().take(count) {
        for sequence in data.processor.sequences(example)? {
            let spans = data.processor.describe(&sequence)?.into_iter();
            let text = spans.map(|(text, supervised)| if supervised { format!("⟦{text}⟧") } else { text }).collect();
            let crops = sequence.images().filter_map(|tiles| describe_crop(&tiles[0].image)).collect();
            shown.push(Shown { place: example.place.clone(), text, crops });
        }
    }
    Ok(shown)
}

fn describe_crop(image: &ImageFile) -> Option<String> {
    let Crop { corner: [x, y], size: [width, height] } = image.crop?;
    Some(format!(
        "an image of {} x {} is trimmed to {width} x {height}, from x = {x} and y = {y}",
        image.size[0], image.size[1]
    ))
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for Shown { place, text, crops } in &self.shown {
            writeln!(out, "--- {place} (⟦supervised⟧)\n{}\n", vlft_data::text::for_terminal(text, &['\n', '\t']))?;
            crops.iter().try_for_each(|crop| writeln!(out, "{crop}\n"))?;
        }
        if let Some(Description { layout, fields, image_paths }) = &self.description {
            for (name, text) in [("layout", layout), ("fields", &fields.join(", ")), ("image paths", image_paths)] {
                if !text.is_empty() {
                    writeln!(out, "{name}: {}", vlft_data::text::for_terminal(text, &[]))?;
                }
            }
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
        // If the run does not fit, `check` has logged the verdict as a warning.
        let verdict = if self.fits_in_memory { &self.verdict } else { "it does not fit" };
        write!(out, "memory plan:\n{}{}{verdict}", self.plan, self.alone)
    }
}
