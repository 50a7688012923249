//! The adapter's README.md, in the Hugging Face hub's form.

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;
use vlft_weights::Adapter;
use vlft_weights::export::Lora;

use super::usage::{MERGED, usage};
use crate::inputs::metadata::AdapterMetadata;
use crate::report::serving::{Names, Route};
use crate::resolve::ResolvedConfig;
use crate::run::Validation;
use crate::run::adapter_files::CARD_MARK;

const LOCAL_MODEL: &str = "MODEL";

/// Of the adapter in `folder`. It is made to be published, and so names no path of this machine, and of the data only
/// the prompt.
pub(crate) fn model_card(
    config: &ResolvedConfig,
    folder: &Path,
    examples: usize,
    step: usize,
    validations: &[Validation],
) -> Result<String> {
    let id = &config.model.id;
    let mut card = String::from("---\n");
    // JSON's strings are YAML's too. The hub refuses a base model that is no id.
    let base = if Path::new(id).exists() {
        "a local model".to_owned()
    } else {
        writeln!(card, "base_model: {}", serde_json::to_string(id)?)?;
        format!("`{id}`")
    };
    writeln!(card, "library_name: peft\npipeline_tag: image-text-to-text\ntags: [lora, vlft]\n---\n\n{CARD_MARK}\n")?;
    writeln!(card, "# A LoRA adapter for {base}\n")?;
    let version = env!("CARGO_PKG_VERSION");
    writeln!(card, "Trained with vlft {version} for {step} steps, on {examples} examples.")?;

    let ends: Vec<_> = validations.iter().filter(|validation| [0, step].contains(&validation.step)).collect();
    if let [before, after] = ends[..] {
        writeln!(card, "\n## On held-out examples\n\n| | Before | After |\n| --- | --- | --- |")?;
        writeln!(card, "| loss | {:.4} | {:.4} |", before.loss, after.loss)?;
        let totals = super::score_rows(&ends).into_iter().filter(|(_, is_field, _)| !is_field);
        for (name, _, figures) in totals.filter(|_| before.scores.is_some() && after.scores.is_some()) {
            writeln!(card, "| {name} | {} |", figures.join(" | "))?;
        }
    }

    let is_local = Path::new(id).exists();
    let names =
        Names { model: if is_local { LOCAL_MODEL } else { id }, adapter: ".".as_ref(), merged: MERGED.as_ref() };
    let route = Route::new(&Lora::open(folder)?, names, None)?;
    writeln!(card, "\n{}", usage(&AdapterMetadata::read(folder)?.unwrap_or_default(), &route)?.trim_end())?;
    if is_local {
        writeln!(card, "\n`{LOCAL_MODEL}` stands for the model's folder, which {} names.", Adapter::CONFIG)?;
    }

    writeln!(card, "\n## Settings\n")?;
    const SHOWN: [&str; 8] = [
        "model.quantize",
        "data.max_pixels",
        "data.longest_edge",
        "train.batch_size",
        "train.gradient_accumulation",
        "train.learning_rate",
        "train.schedule",
        "train.seed",
    ];
    for (key, value) in config.flattened().into_iter().filter(|(_, value)| !value.is_null()) {
        if SHOWN.contains(&key.as_str()) || key.starts_with("lora.") && key != "lora.init_from" {
            writeln!(card, "    {key} = {value}")?;
        }
    }
    Ok(card)
}
