//! The model card: the adapter's README.md in the Hugging Face hub's form, with code that runs it as it was trained.

use std::path::Path;

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Value, context};
use vlft_data::IMAGE_MARKER;
use vlft_weights::export::Lora;

use super::page::list;
use super::score_table::score_rows;
use super::serving::{Names, Route, SERVED_NAME};
use crate::inputs::metadata::AdapterMetadata;
use crate::resolve::ResolvedConfig;
use crate::run::Validation;
use crate::run::adapter_files::CARD_MARK;

/// The merged model's folder, relative to the adapter's.
const MERGED: &str = "../merged";
/// The settings that the card lists, beside those of `[lora]`.
const SHOWN_KEYS: [&str; 12] = [
    "model.quantize",
    "data.max_pixels",
    "data.longest_edge",
    "data.max_image_tokens",
    "data.augment",
    "data.trim_margins",
    "generate.views",
    "train.batch_size",
    "train.gradient_accumulation",
    "train.learning_rate",
    "train.schedule",
    "train.seed",
];

/// The card of the adapter in `folder`. It is meant to be published, so it has no local path, and no data but the prompt.
pub(crate) fn model_card(
    config: &ResolvedConfig,
    recorded: &AdapterMetadata,
    folder: &Path,
    examples: usize,
    step: usize,
    validations: &[Validation],
) -> Result<String> {
    let is_local = Path::new(&config.model.id).exists();
    let model = if is_local { "MODEL" } else { &config.model.id };
    let route =
        Route::new(&Lora::open(folder)?, Names { model, adapter: ".".as_ref(), merged: MERGED.as_ref() }, None)?;
    let compared = Vec::from_iter(validations.iter().filter(|validation| [0, step].contains(&validation.step)));
    let has_scores = compared.iter().all(|validation| validation.scores.is_some());
    let is_shown = |key: &str| SHOWN_KEYS.contains(&key) || key.starts_with("lora.") && key != "lora.init_from";
    let settings = config.flattened().into_iter().filter(|(key, value)| is_shown(key) && !value.is_null());
    let prompt = recorded.request.prompt.as_ref().or(recorded.data_prompt.as_ref());
    let mut question = prompt.map_or("QUESTION", String::as_str).to_owned();
    if !question.contains(IMAGE_MARKER) {
        question.insert_str(0, IMAGE_MARKER);
    }
    let variables = context! {
        is_local,
        model => model.to_owned(),
        mark => CARD_MARK,
        version => env!("CARGO_PKG_VERSION"),
        step,
        examples,
        is_validated => compared.iter().any(|validation| validation.step == step),
        losses => list(compared.iter().map(|validation| format!("{:.4}", validation.loss))),
        scores => list(if has_scores { score_rows(&Vec::from_iter(compared.iter().flat_map(|validation| &validation.scores))) } else { Vec::new() }),
        settings => list(settings.map(|(key, value)| (key, value.to_string()))),
        prompt => prompt.is_some(),
        images => vec!["image"; question.matches(IMAGE_MARKER).count()].join(", "),
        parts => Value::from_function(move |image: &str| content_parts(&question, image)),
        recorded => Value::from(Serde(recorded)),
        confidence => recorded.calibration.clone().unwrap_or_default().describe(),
        needs_merge => !route.obstacles.is_empty(),
        obstacles => route.obstacles,
        difference => route.difference,
        merge => route.merge,
        merged => MERGED,
        serve => route.serve.unwrap_or_default(),
        served_name => SERVED_NAME,
    };
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).build()?);
    environment.add_filter("literal", literal);
    Ok(environment.render_str(include_str!("templates/card.md"), variables)?)
}

/// The question as the Python list items of a message's content, with `image` in the place of each image marker.
fn content_parts(question: &str, image: &str) -> String {
    let text = |text: &str| (!text.is_empty()).then(|| format!(r#"{{"type": "text", "text": {}}}"#, literal(text)));
    let parts = question.split(IMAGE_MARKER).flat_map(|part| [Some(image.to_owned()), text(part)]);
    Vec::from_iter(parts.skip(1).flatten()).join(", ")
}

/// A JSON string is valid in Python and YAML too. It stays on one line, so it cannot close a code fence.
fn literal(text: &str) -> String {
    serde_json::json!(text).to_string()
}
