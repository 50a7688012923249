//! Writes a config for the user's own labels. It reads them without a model, so it downloads nothing.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use toml::{Table, Value};
use vlft_data::{Dataset, Description, Survey};
use vlft_weights::{files, human_bytes};

use super::CONFIG;
use super::image_size::ImageSize;
use super::recipes::Recipe;
use crate::config::{Config, Settings, as_toml};
use crate::hardware::device;
use crate::hardware::memory::MemoryBudget;
use crate::shell;

/// A prompt names the fields, unless there are more than this.
const NAMED_FIELDS: usize = 20;
/// Five get no more fields right; see docs/performance.md.
const VIEWS: i64 = 3;
const HEADING: &str = "Written by `vlft init`. `vlft check` shows what the model will see, and plans the memory.";

/// What `vlft init --data` found and chose.
#[derive(Debug)]
pub struct Project {
    pub config: PathBuf,
    /// Each is a name and what is to be said of it.
    facts: Vec<(&'static str, String)>,
}

/// What the config will be trained on.
#[derive(Clone, Copy)]
struct Machine {
    /// In bytes.
    limit: usize,
    has_gpu: bool,
}

impl Machine {
    fn of(settings: &Settings) -> Result<Self> {
        let memory = MemoryBudget::of(&device::open(settings.model.device, 0)?)?;
        let limit = settings.train.memory_limit.as_ref().map_or_else(|| memory.limit(None), |limit| limit.bytes);
        Ok(Self { limit, has_gpu: memory.has_gpu() })
    }
}

/// Writes `invoice.toml` into `folder`. `overrides` are as for [`Config::load`], and are kept in the file.
pub fn init_for_data(folder: &Path, data: &Path, overrides: &[String]) -> Result<Project> {
    let path = folder.join(CONFIG);
    ensure!(!path.exists(), "{} exists; choose another folder, or remove it", path.display());
    let data = data.to_str().context("the path of --data is not UTF-8")?;
    let given =
        Config::of_overrides(&[&["model.id=any/model".into(), format!("data.train={data}")], overrides].concat())?;
    let settings = given.settings();
    let survey = Survey::of(settings.data.train.all(), &settings.data.read_options())?;
    let faults = Dataset::list(&survey.faults.lines());
    ensure!(survey.examples > 0, "no record of {data} can be used:{faults}\nGive a key to init with --set KEY=VALUE");
    if survey.faults.count() > 0 {
        log::warn!("correct these records before you train, or set data.skip_bad_records = true:{faults}");
    }

    let names_model = overrides.iter().any(|text| text.split('=').next().is_some_and(|key| key.trim() == "model.id"));
    let machine = (!names_model).then(|| Machine::of(settings)).transpose()?;
    let (recipe, model) = match machine.map(largest_recipe) {
        Some((recipe, reason)) => (Some(recipe), reason),
        None => (Recipe::all().into_iter().find(|recipe| recipe.id == settings.model.id), settings.model.id.clone()),
    };
    let size = recipe.as_ref().map_or(Ok(None), |recipe| image_size(&survey, recipe, settings, machine))?;
    let is_tuned = recipe.as_ref().is_some_and(|recipe| recipe.is_tuned);
    let mut keys = chosen_keys(&survey, recipe, size.as_ref(), &given);
    keys.extend(given.given_keys(Some(folder))?.into_iter().filter(|(key, _)| names_model || key != "model.id"));
    files::create_folder(folder)?;
    files::write(&path, as_toml(HEADING, &keys).as_bytes())?;

    let Description { layout, fields, image_paths } = survey.description;
    let prompt = keys.get("data.prompt").map_or("each record has its own".into(), Value::to_string);
    let shrunk =
        size.filter(|size| size.shrunk > 0).map(|size| format!(", which shrinks {} of the images", size.shrunk));
    let size = ["data.max_pixels", "data.longest_edge"].into_iter().find_map(|key| Some((key, keys.get(key)?)));
    let size = size.map_or("the model's".into(), |(key, value)| format!("{key} = {value}"));
    let trims = keys.get("data.trim_margins") == Some(&true.into());
    let margins = (trims && survey.mostly_blank > 0).then(|| {
        format!(
            "trimmed, as {} of the images are mostly blank; other servers than `vlft serve` do not trim",
            survey.mostly_blank
        )
    });
    let views = keys.get("generate.views").and_then(Value::as_integer).filter(|&views| views > 1);
    let views = views.filter(|_| !survey.has_coordinates).map(|views| {
        format!("{views} of each page vote, at {views} times an answer's work; other servers than `vlft serve` use one")
    });
    let facts = vec![
        ("layout", layout),
        ("fields", fields.join(", ")),
        ("image paths", image_paths),
        ("examples", format!("{}, with {} images", survey.examples, survey.image_sizes.len())),
        ("prompt", prompt),
        ("image size", size + &shrunk.unwrap_or_default()),
        ("wide margins", margins.unwrap_or_default()),
        ("views", views.unwrap_or_default()),
        ("model", model),
        ("recipe", if is_tuned { "" } else { "untuned for this model; `vlft sweep` compares other values" }.into()),
    ];
    Ok(Project { config: path, facts })
}

/// The largest known model that fits, or else the smallest, with the words that say so.
fn largest_recipe(Machine { limit, has_gpu }: Machine) -> (Recipe, String) {
    let mut recipes = Recipe::all();
    let chosen = recipes.iter().position(|recipe| recipe.memory() <= limit).unwrap_or(recipes.len() - 1);
    let smaller = Vec::from_iter(recipes.drain(chosen + 1..).map(|recipe| recipe.id));
    let recipe = recipes.remove(chosen);
    let verdict =
        if recipe.memory() <= limit { "the largest known one for" } else { "the smallest known one; it may not fit" };
    let mut words = format!("{}, {verdict} {}", recipe.id, human_bytes(limit as u64));
    if !smaller.is_empty() {
        let pace = if has_gpu { "" } else { "Without a GPU it is slow. " };
        words += &format!("\n  {pace}Quicker ones, for init's --set model.id=ID: {}", smaller.join(", "));
    }
    (recipe, words)
}

/// `None` if the user gave a size. Without `machine`, it opens the device only if the size depends on that.
fn image_size(
    survey: &Survey,
    recipe: &Recipe,
    given: &Settings,
    machine: Option<Machine>,
) -> Result<Option<ImageSize>> {
    let is_open = given.data.image_sizes().iter().all(|(_, size)| size.is_none());
    let suited = |can_double_length| recipe.image_size.suited_to(&survey.image_sizes, can_double_length);
    match suited(true).filter(|_| is_open) {
        Some(size) if size.doubles_length => {
            let Machine { limit, has_gpu } = machine.map_or_else(|| Machine::of(given), Ok)?;
            // Activations grow no faster than the tokens, so twice the memory holds twice the length. A CPU is too slow.
            Ok(if has_gpu && limit >= 2 * recipe.memory() { Some(size) } else { suited(false) })
        }
        size => Ok(size),
    }
}

/// By `section.key`. A model without a recipe keeps the defaults, and its own image size.
fn chosen_keys(survey: &Survey, recipe: Option<Recipe>, size: Option<&ImageSize>, given: &Config) -> Table {
    let mut keys = Table::new();
    if survey.needs_prompt {
        keys.insert("data.prompt".into(), prompt_for(&survey.description.fields).into());
    }
    if survey.mostly_blank > 0 {
        keys.insert("data.trim_margins".into(), true.into());
    }
    if !survey.has_coordinates && !survey.image_sizes.is_empty() {
        keys.insert("generate.views".into(), VIEWS.into());
    }
    let Some(Recipe { id, lora, train, .. }) = recipe else { return keys };
    keys.insert("model.id".into(), id.into());
    if let Some(size) = size {
        keys.insert(format!("data.{}", size.key), size.value.into());
        let mut max_length = given.settings().data.max_length as i64;
        if size.doubles_length && !given.is_given("data.max_length") {
            max_length *= 2;
            keys.insert("data.max_length".into(), max_length.into());
        }
        // Beside a fixed size, this key makes a long document shrink, which would otherwise be refused.
        keys.insert("data.max_image_tokens".into(), (max_length / 4 * 3).max(1).into());
    }
    for (section, table) in [("lora", lora), ("train", train)] {
        keys.extend(table.into_iter().map(|(key, value)| (format!("{section}.{key}"), value)));
    }
    keys
}

fn prompt_for(fields: &[String]) -> String {
    match fields {
        [] => "Read this document.".into(),
        [field] => format!("Read this document. Answer in JSON, with {field}."),
        [first @ .., last] if fields.len() <= NAMED_FIELDS => {
            format!("Read this document. Answer in JSON, with {} and {last}.", first.join(", "))
        }
        _ => "Read this document. Answer in JSON.".into(),
    }
}

impl fmt::Display for Project {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (name, text) in self.facts.iter().filter(|(_, text)| !text.is_empty()) {
            writeln!(out, "{name}: {text}")?;
        }
        let next = shell::command(["vlft", "check", &shell::argument(&self.config), "--show", "1"]);
        write!(out, "wrote {}; next: {next}", self.config.display())
    }
}
