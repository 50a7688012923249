//! Chooses the readers from what a model's config says of its quantization.⏎
//!
//! Which tensors are quantized is read from the tensors: the configs' lists of exempt modules are unreliable.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::{Quantizer, Reader, bitsandbytes, compressed_tensors, fp8, mlx, nvfp4, qweight};
use crate::files::{self, MODEL_CONFIG};

type Configure = fn(&Value) -> Result<Quantizer>;

/// By `quant_method`.
const METHODS: [(&str, Configure); 8] = [
    ("fp8", fp8::configure),
    ("bitsandbytes", bitsandbytes::configure),
    ("gptq", qweight::configure_gptq),
    ("auto-round", qweight::configure_auto_round),
    ("awq", qweight::configure_awq),
    ("compressed-tensors", compressed_tensors::configure),
    ("modelopt", nvfp4::configure_modelopt),
    ("mlx", mlx::configure),
];

/// Reads the formats that can be recognised from their tensors alone.
impl Default for Quantizer {
    fn default() -> Self {
        let readers: Vec<Box<dyn Reader>> =
            vec![Box::new(bitsandbytes::Nf4), Box::new(nvfp4::Nvfp4), Box::new(fp8::Fp8::default())];
        Self { description: None, layout: None, readers }
    }
}

impl Quantizer {
    /// Files that say how a model is quantized where config.json does not.
    pub(crate) const SIDE_FILES: [&str; 3] =
        ["hf_quant_config.json", "quantize_config.json", "quantization_config.json"];

    /// An unknown format is an error that names it.
    pub fn read(folder: &Path) -> Result<Self> {
        let Some((path, settings)) = Self::settings(folder)? else { return Ok(Self::default()) };
        Self::configure(&settings).map_err(|error| {
            anyhow::anyhow!(
                "{}: {error:#}; use the model's bf16 release, with model.quantize = \"nf4\" if that is too large, or \
                 one in a format that vlft reads: {}",
                path.display(),
                METHODS.map(|(name, _)| name).join(", ")
            )
        })
    }

    /// For a config that names an unknown format over plain tensors. None if the format may transform the activations,
    /// which the tensors would not show.
    pub(crate) fn ignoring_config(folder: &Path) -> Option<Self> {
        let (_, settings) = Self::settings(folder).ok()??;
        let transforms = settings["transform_config"].as_object().is_some_and(|config| !config.is_empty());
        let name = settings["quant_method"].as_str().unwrap_or("an unnamed method");
        (!transforms).then(|| Self { description: Some(name.to_owned()), ..Self::default() })
    }

    /// The quantization settings, and the file that they are in.
    fn settings(folder: &Path) -> Result<Option<(PathBuf, Value)>> {
        let path = folder.join(MODEL_CONFIG);
        let config: Value = if path.exists() { files::read_json(&path)? } else { Value::Null };
        let places =
            [&config["quantization"], &config["quantization_config"], &config["text_config"]["quantization_config"]];
        let is_set = |settings: &&Value| settings.as_object().is_some_and(|settings| !settings.is_empty());
        if let Some(settings) = places.into_iter().find(is_set) {
            return Ok(Some((path, settings.clone())));
        }
        let side_file = Self::SIDE_FILES.map(|name| folder.join(name)).into_iter().find(|path| path.exists());
        side_file.map(|path| files::read_json(&path).map(|settings| (path, settings))).transpose()
    }

    fn configure(settings: &Value) -> Result<Self> {
        let has = |key: &str| !settings[key].is_null();
        let method = match settings["quant_method"].as_str() {
            Some(method) => method.trim_start_matches("intel/").to_lowercase().replace('_', "-"),
            None if has("load_in_4bit") || has("load_in_8bit") => "bitsandbytes".into(),
            None if has("producer") || has("quant_algo") => "modelopt".into(),
            None if has("desc_act") => "gptq".into(),
            None if has("bits") && has("group_size") => "mlx".into(),
            None => bail!("the quantization has no quant_method"),
        };
        let known = METHODS.iter().find(|(name, _)| *name == method);
        known.with_context(|| format!("vlft does not read the quantization {}", settings["quant_method"]))?.1(settings)
    }
}
