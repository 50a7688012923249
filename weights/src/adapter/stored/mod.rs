//! An adapter in any tool's layout, read without its model. Values are read on demand: with experts they are gigabytes.

pub(crate) mod mlx;
pub(crate) mod peft;
mod single_file;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::Value;

use super::target::{Factors, Target};
use crate::files::{self, MODEL_CONFIG};
use crate::frozen::transposed;
use crate::tensors::SafetensorsFile;

pub(super) const CONFIG: &str = "adapter_config.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum AdapterLayout {
    /// For PEFT, vLLM and vLLM-Omni; also for vlft, where all modules have one rank
    Peft,
    /// For mlx-vlm and mlx-lm
    Mlx,
    /// For llama.cpp's --lora. vlft writes it, and does not read it
    Gguf,
    /// ComfyUI's, kohya's or diffusers', with no config beside it.
    #[value(skip)]
    SingleFile,
}

/// A low-rank update of one weight, or of a stack of experts: `scale · B A`.
#[derive(Clone, Debug)]
pub struct Update {
    /// Its name is the one that the adapter's tool gives the module.
    pub target: Target,
    pub rank: usize,
    pub scale: f64,
    /// The weight is an embedding table, stored as [tokens, outputs].
    pub(crate) is_embedding: bool,
    /// The file has the factors swapped: its `A` is for the outputs, and its `B` for the inputs.
    pub(crate) is_swapped: bool,
    /// The keys of `A` and `B` in the file.
    pub(crate) keys: [String; 2],
}

/// A key of the adapter that is not used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct LeftOut {
    pub key: String,
    pub reason: &'static str,
}

/// The reason for leaving out a key that belongs to no module.
const NOT_A_FACTOR: &str = "not a LoRA factor";

pub struct Lora {
    pub layout: AdapterLayout,
    pub(crate) file: SafetensorsFile,
    /// adapter_config.json, or null for a single file.
    pub(crate) config: Value,
    pub(crate) contents: Contents,
}

/// A file's keys by what they stand for. Each key is in exactly one of the fields.
#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) updates: Vec<Update>,
    /// The keys of tensors that were trained whole, by the name of the tensor that each replaces.
    pub(crate) replacements: BTreeMap<String, String>,
    pub(crate) left_out: Vec<LeftOut>,
}

impl Lora {
    /// Reads the header and the config. `path` is an adapter's folder, its config or its safetensors file.
    pub fn open(path: &Path) -> Result<Self> {
        let path = weights_file(path)?;
        let file = SafetensorsFile::open(&path)?;
        let config_path = path.with_file_name(CONFIG);
        let layout = if file.tensors.keys().any(|key| mlx::factor(key).is_some()) {
            AdapterLayout::Mlx
        } else if path.ends_with(peft::WEIGHTS) || file.tensors.keys().any(|key| key.starts_with("base_model.")) {
            AdapterLayout::Peft
        } else {
            AdapterLayout::SingleFile
        };
        let config = match layout {
            AdapterLayout::SingleFile => Value::Null,
            _ if config_path.exists() => files::read_json(&config_path)?,
            _ => bail!("{} is missing, and with it the adapter's scale; put it back", config_path.display()),
        };
        let contents = match layout {
            AdapterLayout::Peft => peft::read(&file, &config),
            AdapterLayout::Mlx => mlx::read(&file, &config),
            _ => single_file::read(&file),
        };
        let contents = contents.with_context(|| format!("cannot use the adapter {}", path.display()))?;
        if contents.updates.is_empty()
            && let Some(LeftOut { key, reason }) =
                contents.left_out.first().filter(|left_out| left_out.reason != NOT_A_FACTOR)
        {
            bail!("{} has no module that vlft can use: for example, {key} is {reason}", path.display());
        }
        ensure!(
            !contents.updates.is_empty(),
            "{} holds no LoRA factors that vlft knows; it reads PEFT's, MLX's, and those of ComfyUI and kohya for \
             diffusion transformers",
            path.display()
        );
        Ok(Self { layout, file, config, contents })
    }

    pub fn folder(&self) -> &Path {
        self.path().parent().unwrap_or(Path::new(""))
    }

    /// The safetensors file.
    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn updates(&self) -> &[Update] {
        &self.contents.updates
    }

    pub fn largest_rank(&self) -> usize {
        self.updates().iter().map(|update| update.rank).max().unwrap_or_default()
    }

    /// Gives every update this scale, whatever the files say.
    pub fn set_scale(&mut self, scale: f64) {
        self.contents.updates.iter_mut().for_each(|update| update.scale = scale);
    }

    /// Whether the scale depends on which version of mlx-vlm trained the adapter, which its files do not say.
    pub fn has_uncertain_scale(&self) -> bool {
        self.layout == AdapterLayout::Mlx && self.config["lora_parameters"].is_null() && self.largest_rank() > 1
    }

    /// Whether mlx-vlm trained the adapter on quantized weights, while the model in the folder `model` is not
    /// quantized.
    pub fn needs_mlx_rounding(&self, model: &Path) -> Result<bool> {
        let was_quantized = self.config["base_quantization"].as_object().is_some_and(|layers| !layers.is_empty());
        Ok(was_quantized && files::read_json::<Value>(&model.join(MODEL_CONFIG))?["quantization"].is_null())
    }

    /// Reads an update's factors, unscaled.
    pub(crate) fn factors(&self, update: &Update) -> Result<Factors> {
        let a = self.finite_values(&update.keys[0])?;
        let b = self.finite_values(&update.keys[1])?;
        let Update { target, rank, .. } = update;
        Ok(match self.layout {
            AdapterLayout::Mlx if target.experts.is_some() => Factors { a, b: transposed(&b, target.outputs, *rank) },
            AdapterLayout::Mlx => Factors { a: transposed(&a, target.inputs(), *rank), b },
            _ if update.is_swapped => Factors { a: swapped(target).b_from_peft(*rank, &b), b: a },
            _ => Factors { a, b: target.b_from_peft(*rank, &b) },
        })
    }

    fn finite_values(&self, key: &str) -> Result<Vec<f32>> {
        let values = self.file.values(key)?;
        let path = self.path().display();
        let is_finite = values.iter().all(|value| value.is_finite());
        ensure!(is_finite, "{path}: {key} holds NaN or infinity; use an earlier checkpoint of the adapter");
        Ok(values)
    }
}

impl Update {
    /// From `A`, [matrices * rank, inputs], and `B`, [outputs, matrices * rank], as PyTorch's tools store them.
    fn from_shapes(file: &SafetensorsFile, name: &str, keys: [String; 2]) -> Result<Self> {
        let (rank, outputs, input_shape) = match keys.each_ref().map(|key| file.shape(key)) {
            [[rank, inputs @ ..], [outputs, columns, kernel @ ..]]
                if rank == columns && !inputs.is_empty() && kernel.iter().all(|&side| side == 1) =>
            {
                (*rank, *outputs, inputs.to_vec())
            }
            _ => return Err(mismatch(file, &keys)),
        };
        Self::new(file, Target { name: name.to_owned(), experts: None, outputs, input_shape }, rank, keys)
    }

    fn new(file: &SafetensorsFile, target: Target, rank: usize, keys: [String; 2]) -> Result<Self> {
        if keys.iter().any(|key| file.shape(key).contains(&0)) {
            return Err(mismatch(file, &keys));
        }
        Ok(Self { target, rank, scale: 1.0, is_embedding: false, is_swapped: false, keys })
    }

    pub(crate) fn is_convolution(&self) -> bool {
        self.target.input_shape.len() > 1
    }
}

fn mismatch(file: &SafetensorsFile, [a, b]: &[String; 2]) -> anyhow::Error {
    anyhow::anyhow!("{a} is {:?} and {b} is {:?}, which is not a LoRA pair", file.shape(a), file.shape(b))
}

/// `target` with its inputs and outputs swapped.
fn swapped(target: &Target) -> Target {
    Target { outputs: target.inputs(), input_shape: vec![target.outputs], ..target.clone() }
}

struct Keys {
    /// The keys of `A` and `B`, by their module's name.
    pairs: BTreeMap<String, [String; 2]>,
    others: Vec<String>,
}

/// `factor` gives the module of a factor's key, and 0 for `A` or 1 for `B`.
fn pair_keys(file: &SafetensorsFile, factor: impl Fn(&str) -> Option<(&str, usize)>) -> Result<Keys> {
    let mut pairs = BTreeMap::<String, [String; 2]>::new();
    let mut others = Vec::new();
    for key in file.tensors.keys().cloned() {
        let Some((module, which)) = factor(&key) else {
            others.push(key);
            continue;
        };
        let factor_key = &mut pairs.entry(module.to_owned()).or_default()[which];
        ensure!(factor_key.is_empty(), "{factor_key} and {key} are the same factor; remove one");
        *factor_key = key;
    }
    for [a, b] in pairs.values() {
        ensure!(!a.is_empty() && !b.is_empty(), "{a}{b} lacks its other factor; save the adapter again");
    }
    Ok(Keys { pairs, others })
}

/// If `key` ends in one of the `[A, B]` suffixes: its module, and 0 for `A` or 1 for `B`.
fn by_suffix<'a>(key: &'a str, suffixes: &[[&str; 2]]) -> Option<(&'a str, usize)> {
    suffixes.as_flattened().iter().enumerate().find_map(|(at, suffix)| Some((key.strip_suffix(suffix)?, at % 2)))
}

fn weights_file(path: &Path) -> Result<PathBuf> {
    ensure!(path.exists(), "there is no adapter at {}; name its folder or its safetensors file", path.display());
    let path = match path.parent() {
        _ if path.is_dir() => path,
        Some(folder) if path.ends_with(CONFIG) && folder.as_os_str().is_empty() => Path::new("."),
        Some(folder) if path.ends_with(CONFIG) => folder,
        _ => return Ok(path.to_owned()),
    };
    let names = [peft::WEIGHTS, mlx::WEIGHTS, "weights.safetensors"];
    names.iter().map(|name| path.join(name)).find(|file| file.exists()).with_context(|| {
        let remedy = if path.join("adapter").is_dir() {
            format!("use {}", path.join("adapter").display())
        } else if path.join("adapter_model.bin").exists() {
            "save it as safetensors: vlft reads no pickles".to_owned()
        } else {
            "name its safetensors file".to_owned()
        };
        format!("{} is not an adapter: it has neither {} nor {}; {remedy}", path.display(), names[0], names[1])
    })
}
