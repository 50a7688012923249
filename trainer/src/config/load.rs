//! Reads a config file and its overrides. Each value remembers where it came from, for errors and for paths.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml::de::DeTable;
use toml::{Table, Value};
use vlft_data::image::locate;
use vlft_data::text;
use vlft_models::ALL_LINEAR;
use vlft_weights::{Source, files};

use super::keys::{MAY_BE_LISTS, is_keyword};
use super::{Kind, Settings, rules};

const OUTPUT_PATH: &str = "train.output_dir";

/// What the user wrote: a config file with its `--set` overrides. It is validated on loading, and never changes.
#[derive(Clone, Debug)]
pub struct Config {
    settings: Settings,
    /// The keys that the file or the command line has given a value.
    given: BTreeSet<String>,
    /// The keys that `--set` has given a value.
    command_line: BTreeSet<String>,
    /// The folder of the adapter or the model that stands for a config file.
    folder: Option<PathBuf>,
}

struct Entry {
    value: Value,
    /// `file:line`, or the `--set` option.
    origin: String,
    /// The folder that an input path is relative to.
    folder: PathBuf,
}

impl Config {
    /// `overrides` are `section.key=value`. A value is TOML, or else a string; an empty one restores the default.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        Self::load_trying(path, overrides, &[])
    }

    /// [`Config::load`] for a run of a sweep. `tried` are further overrides, which come from `--try`.
    pub(crate) fn load_trying(path: &Path, overrides: &[String], tried: &[String]) -> Result<Self> {
        Self::of_entries(read_file(path)?, path, of_option("--set", overrides).chain(of_option("--try", tried)), None)
    }

    /// The config that an adapter's or a model's `folder` stands for. It has only the `keys`, and no data.
    pub(crate) fn of_folder(folder: &Path, keys: Vec<(&str, Value)>, overrides: &[String]) -> Result<Self> {
        let entry = |value| Entry { value, origin: folder.display().to_string(), folder: PathBuf::new() };
        let entries = keys.into_iter().map(|(key, value)| (key.to_owned(), entry(value))).collect();
        Self::of_entries(entries, folder, of_option("--set", overrides), Some(folder.to_owned()))
    }

    /// A config that has no file yet.
    pub(crate) fn of_overrides(overrides: &[String]) -> Result<Self> {
        Self::of_entries(BTreeMap::new(), "--set".as_ref(), of_option("--set", overrides), None)
    }

    fn of_entries<'a>(
        mut entries: BTreeMap<String, Entry>,
        path: &Path,
        overrides: impl Iterator<Item = (String, &'a String)>,
        folder: Option<PathBuf>,
    ) -> Result<Self> {
        let mut command_line = BTreeSet::new();
        for (origin, text) in overrides {
            let (key, value) = text.split_once('=').with_context(|| format!("{origin}: write section.key=value"))?;
            let key = key.trim();
            check_known(key, &origin)?;
            entries.remove(key);
            command_line.remove(key);
            if !value.is_empty() {
                command_line.insert(key.to_owned());
                let entry = Entry { value: parse_value(key, value), origin, folder: PathBuf::new() };
                entries.insert(key.to_owned(), entry);
            }
        }
        let given = entries.keys().cloned().collect();
        entries.entry(OUTPUT_PATH.to_owned()).or_insert_with(|| {
            let folder = Path::new("runs").join(path.file_stem().unwrap_or_default());
            Entry { value: folder.to_string_lossy().as_ref().into(), origin: String::new(), folder: PathBuf::new() }
        });

        let mut sections = BTreeMap::<&str, Table>::new();
        for (key, entry) in &entries {
            let value = entry.normalized(key).with_context(|| format!("{}: {key}", entry.origin))?;
            let (section, name) = key.split_once('.').unwrap_or_default();
            sections.entry(section).or_default().insert(name.to_owned(), value);
        }
        let origin = |key: &str| entries.get(key).map_or_else(|| path.display().to_string(), |e| e.origin.clone());
        let mut settings: Settings = serde_path_to_error::deserialize(Value::try_from(sections)?).map_err(|error| {
            let key = error.path().to_string();
            let origin = origin(key.split('[').next().unwrap_or(&key));
            anyhow!("{origin}: {key}: {}", in_plain_words(error.inner().message()))
        })?;
        if let Some((key, _, rule)) = rules::first_broken(&settings, folder.is_none()) {
            bail!("{}: {key} must be {rule}", origin(key));
        }
        // The file's `model.revision` belongs to the file's model, and not to a local folder that `--set` names.
        if command_line.contains("model.id") && !command_line.contains("model.revision") {
            settings.model.revision.take_if(|_| Path::new(&settings.model.id).is_dir());
        }
        Ok(Self { settings, given, command_line, folder })
    }

    /// The config of a sweep's run, with its own output folder, and the sweep's feature cache if that is given.
    pub(crate) fn with_folders(mut self, output: PathBuf, feature_cache: Option<PathBuf>) -> Self {
        let train = &mut self.settings.train;
        train.output_dir = output;
        train.feature_cache = feature_cache.or(train.feature_cache.take());
        self
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    pub(crate) fn is_given(&self, key: &str) -> bool {
        self.given.contains(key)
    }

    pub(crate) fn is_on_command_line(&self, key: &str) -> bool {
        self.command_line.contains(key)
    }
}

/// Each override after its origin.
fn of_option<'a>(option: &'a str, overrides: &'a [String]) -> impl Iterator<Item = (String, &'a String)> {
    overrides.iter().map(move |text| (format!("{option} {text}"), text))
}

fn read_file(path: &Path) -> Result<BTreeMap<String, Entry>> {
    let text = &text::decode(&files::read(path)?).with_context(|| path.display().to_string())?;
    let hint = if text.contains('\u{a0}') { " (it has no-break spaces, as text from a web page does)" } else { "" };
    let table: Table = text.parse().with_context(|| format!("{} is not valid TOML{hint}", path.display()))?;
    let spanned = DeTable::parse(text)?.into_inner();
    let mut entries = BTreeMap::new();
    let origin = |at: usize| format!("{}:{}", path.display(), 1 + text[..at].matches('\n').count());
    for (section, keys) in &spanned {
        let section_name: &str = section.get_ref();
        let Some(keys) = keys.get_ref().as_table() else {
            return Err(unknown_key(section_name, &origin(section.span().start)));
        };
        for name in keys.keys() {
            let key = format!("{section_name}.{}", name.get_ref());
            let origin = origin(name.span().start);
            check_known(&key, &origin)?;
            let value = table[section_name][name.get_ref().as_ref()].clone();
            entries.insert(key, Entry { value, origin, folder: path.parent().unwrap_or(path).to_owned() });
        }
    }
    Ok(entries)
}

fn known_keys() -> impl Iterator<Item = String> {
    Settings::default().flattened().into_iter().map(|(key, _)| key)
}

fn check_known(key: &str, origin: &str) -> Result<()> {
    if known_keys().any(|known| known == key) { Ok(()) } else { Err(unknown_key(key, origin)) }
}

fn unknown_key(key: &str, origin: &str) -> anyhow::Error {
    // The name counts for more than the section, so that a right name in a wrong section is found.
    let name = |key: &'_ str| key.rsplit('.').next().unwrap_or_default().to_owned();
    let similarity = |known: &String| {
        // Other trainers' names often contain vlft's: num_train_epochs, lora_alpha.
        let is_contained = f64::from(name(key).contains(&name(known)) && name(known).len() > 3);
        3.0 * strsim::jaro_winkler(&name(key), &name(known)).max(0.9 * is_contained) + strsim::jaro(key, known)
    };
    let nearest = known_keys().max_by(|a, b| similarity(a).total_cmp(&similarity(b))).unwrap_or_default();
    anyhow!("{origin}: there is no key {key}; did you mean {nearest}?")
}

fn parse_value(key: &str, text: &str) -> Value {
    let kind = Kind::of(key);
    let is_text = kind.is_path() || kind == Kind::Text;
    let parsed = text.parse::<Value>().ok();
    let is_list = MAY_BE_LISTS.contains(&key) && text.starts_with('[') && text.ends_with(']');
    if (kind == Kind::Names || is_list) && parsed.is_none() {
        // A shell takes the quotes out of ["q_proj", "v_proj"].
        return text.trim_matches(['[', ']']).split(',').map(str::trim).collect::<Vec<_>>().into();
    }
    parsed.filter(|value| value.is_str() || is_list || !is_text).unwrap_or_else(|| text.into())
}

fn in_plain_words(message: &str) -> String {
    let words = [
        ("expected usize", "expected a whole number, 0 or more"),
        ("expected u32", "expected a whole number below 4,294,967,296"),
        ("expected u64", "expected a whole number, 0 or more"),
        ("expected f64", "expected a number"),
        ("expected a sequence", "expected a list, such as [\"q_proj\", \"v_proj\"]"),
        ("unknown variant", "unknown value"),
    ];
    words.iter().fold(message.to_owned(), |message, (rust, plain)| message.replace(rust, plain))
}

impl Entry {
    /// The value with a keyword in lower case, and a path made relative to the working directory.
    fn normalized(&self, key: &str) -> Result<Value> {
        if let Some(word) = self.value.as_str().filter(|_| Kind::of(key) == Kind::Keyword) {
            return Ok(word.trim().to_lowercase().into());
        }
        match &self.value {
            Value::String(word) if Kind::of(key) == Kind::Names && word.trim().eq_ignore_ascii_case(ALL_LINEAR) => {
                Ok(vec![ALL_LINEAR].into())
            }
            Value::Array(items) if Kind::of(key).is_path() => {
                Ok(items.iter().map(|item| self.with_path(key, item)).collect::<Result<Vec<_>>>()?.into())
            }
            value => self.with_path(key, value),
        }
    }

    fn with_path(&self, key: &str, value: &Value) -> Result<Value> {
        let Some(text) = value.as_str().filter(|text| Kind::of(key).is_path() && !is_keyword(key, text)) else {
            return Ok(value.clone());
        };
        ensure!(!text.is_empty(), "the path is empty");
        let path = match text.strip_prefix("~/").zip(std::env::home_dir()) {
            Some((rest, home)) => home.join(rest),
            None if Kind::of(key) == Kind::OutputPath => text.into(),
            None => locate(&self.folder, text),
        };
        let path = match key {
            "model.id" if Source::is_hub_id(text) && !path.is_dir() => text.into(),
            // A relative folder such as "models/base" could be mistaken for a hub id.
            "model.id" => std::path::absolute(path)?,
            _ => path,
        };
        Ok(path.to_str().context("the path is not UTF-8")?.into())
    }
}
