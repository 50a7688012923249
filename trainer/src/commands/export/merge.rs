//! `vlft merge`

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
use serde::Serialize;
use vlft_models::Model;
use vlft_weights::export::{self, InferenceFiles, Merge};
use vlft_weights::{Catalog, Checkpoint, Quantization, Source, human_bytes};

use super::open_adapter;
use crate::config::Quantize;
use crate::inputs::adapter;
use crate::inputs::base;
use crate::inputs::metadata::SplitMethod;
use crate::inputs::metadata::{self, AdapterMetadata};

/// With less of the update left than this, the merged model is no longer the one that was trained.
const LITTLE: f64 = 0.8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum MergeFormat {
    /// Each weight as the model stores it: a float, FP8 or MLX affine
    Same,
    /// Not quantized
    Bf16,
    /// Not quantized, and not rounded
    F32,
    /// The decoder's projections in blocks of FP8
    Fp8,
}

/// The values that an adapter's update is added to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum MergeBase {
    /// Those that it was trained on, rounded to NF4 if training did so
    #[default]
    Trained,
    /// Those in the model's files
    Stored,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MergeOptions {
    /// By default the same where vlft can write that, and else bf16.
    pub format: Option<MergeFormat>,
    pub base: MergeBase,
    /// Replaces the scale that the adapter's files give.
    pub scale: Option<f64>,
    /// Of a model on the hub. By default the commit that the adapter was trained on, or else the main branch.
    pub revision: Option<String>,
}

/// A merge whose adapter has been opened and whose model is on the disk.
pub struct Merger {
    adapter: export::Lora,
    catalog: Catalog,
    format: Option<export::MergeFormat>,
    rounding: Quantization,
    inference: InferenceFiles,
    stop: Arc<AtomicBool>,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Merged {
    pub folder: PathBuf,
    pub bytes: u64,
    pub adapted_weights: usize,
    /// Those of the adapted weights.
    pub formats: Vec<String>,
    /// Whether the update was added to the weights rounded to NF4.
    pub on_nf4: bool,
    /// The share of the update that is left after rounding. None if the update is zero.
    pub survived: Option<f64>,
    /// The norm of the rounding error in the adapted weights, over the update's.
    pub noise: Option<f64>,
}

impl Merger {
    /// `model` is a folder or a Hugging Face id, which is downloaded. `adapter` is a folder or a safetensors file.
    pub fn new(model: &str, adapter: &Path, options: &MergeOptions) -> Result<Self> {
        let adapter = open_adapter(adapter, options.scale)?;
        let metadata = AdapterMetadata::read(adapter.folder())?;
        let is_nf4 = metadata.as_ref().is_some_and(|recorded| recorded.quantize == Quantize::Nf4);
        let rounding =
            if is_nf4 && options.base == MergeBase::Trained { Quantization::Nf4 } else { Quantization::None };
        let format = options.format.map(|format| match format {
            MergeFormat::Same => export::MergeFormat::Same,
            MergeFormat::Bf16 => export::MergeFormat::Bf16,
            MergeFormat::F32 => export::MergeFormat::F32,
            MergeFormat::Fp8 => export::MergeFormat::Fp8,
        });

        let is_folder = Path::new(model).join("config.json").is_file();
        ensure!(
            is_folder || (Source::is_hub_id(model) && !Path::new(model).is_dir()),
            "--model {model:?} is neither a folder with a config.json nor a Hugging Face id of the form \"owner/name\""
        );
        let earlier = AdapterMetadata::of_merge(model)?;
        if let Some(earlier) = &earlier {
            earlier.ensure_not_merged(model, adapter.path(), "name the model that it was trained on")?;
        }
        let is_own_base = adapter::base_id(adapter.folder()).as_deref() == Some(model);
        let commit = metadata.as_ref().filter(|_| is_own_base).and_then(|recorded| recorded.revision.as_deref());
        let source = Source::open(model, options.revision.as_deref().or(commit))?;
        source.download_for_serving()?;
        ensure!(
            options.base == MergeBase::Stored || !adapter.needs_mlx_rounding(source.folder())?,
            "{} was trained on weights that MLX had quantized, and those of {model} are not; name the quantized \
             model, or add --base stored",
            adapter.path().display()
        );
        let known = Model::describe(source.folder()).ok();
        let catalog = Catalog::open(source.folder(), known.as_ref().map(Model::schema))?;
        source.broken_files().iter().for_each(|fault| log::warn!("{}", fault.message));
        let found = catalog.packaging();
        if let Some(trained) = metadata
            .as_ref()
            .and_then(|recorded| recorded.base.as_ref())
            .filter(|packaging| packaging.formats != found.formats)
        {
            log::warn!("the adapter was trained on {trained}, and {model} has {found}; it fits its own base best");
        } else if let Some(trained) = metadata.as_ref().and_then(|recorded| recorded.fingerprint.as_ref())
            && let Some(Ok(checkpoint)) = known.map(|known| Checkpoint::open(source.folder(), known.schema()))
            && *trained != base::fingerprint(source.folder(), &checkpoint)?
        {
            log::warn!(
                "the adapter was trained on other weights or settings than {model} has; it fits its own base best"
            );
        }
        let inference = inference_files(&adapter, metadata, earlier, source.folder())?;
        Ok(Self { adapter, catalog, format, rounding, inference, stop: Arc::default() })
    }

    /// Setting it makes [`Merger::run`] fail soon, and leave nothing behind.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        self.stop.clone()
    }

    /// Writes the merged model to `out`, a new or empty folder.
    pub fn run(self, out: &Path) -> Result<Merged> {
        let Self { adapter, catalog, format, rounding, inference, stop } = &self;
        let format = *format;
        let rounding = *rounding;
        let done = Merge { model: catalog, adapter, out, format, rounding, inference, stop }.run()?;
        if !done.not_copied.is_empty() {
            log::info!("not copied from the model's folder: {}", done.not_copied.join(", "));
        }
        let merged = Merged {
            folder: out.to_owned(),
            bytes: done.bytes,
            adapted_weights: done.adapted_weights,
            formats: Vec::from_iter(done.formats),
            on_nf4: rounding == Quantization::Nf4,
            survived: done.survived,
            noise: done.noise,
        };
        merged.warn();
        Ok(merged)
    }
}

/// What makes the merge answer as the adapter was scored. `earlier` is the record of a `model` that is a merge itself.
fn inference_files(
    adapter: &export::Lora,
    recorded: Option<AdapterMetadata>,
    earlier: Option<AdapterMetadata>,
    model: &Path,
) -> Result<InferenceFiles> {
    // A broken template has had its warning, and is copied as it is.
    let in_model = vlft_data::chat_templates(model).unwrap_or_default();
    let trained = recorded.as_ref().and_then(|recorded| recorded.template(adapter.folder(), model).ok()?);
    let mut template = trained.as_ref().or(in_model.first()).map(|(_, source)| source.clone());
    let plain_template = template.clone();
    if let Some(thinking) = recorded.as_ref().and_then(|recorded| recorded.thinking) {
        template = template.map(|source| format!("{{%- set enable_thinking = {thinking} %}}\n{source}"));
    }
    let is_settled = in_model.iter().all(|(_, source)| Some(source) == template.as_ref());

    let mut merged_adapters = earlier.as_ref().map(|earlier| earlier.merged_adapters.clone()).unwrap_or_default();
    merged_adapters.extend(metadata::lineage(adapter.path())?);
    let mut record = recorded.clone().or(earlier.clone()).unwrap_or_default();
    if let Some(earlier) = earlier {
        record.has_incomplete_history |= earlier.has_incomplete_history;
        record.trained_on = record.trained_on.zip(earlier.trained_on).map(|(later, earlier)| later.and(earlier));
    }
    if record.format_version == 0 {
        record.split = SplitMethod::ByContent;
    }
    let record = AdapterMetadata {
        format_version: metadata::FORMAT_VERSION,
        // The merge has the rounded values, and is a model of its own.
        quantize: if recorded.is_some() { Quantize::None } else { Quantize::Auto },
        base: None,
        revision: None,
        branch: None,
        fingerprint: None,
        base_config: serde_json::Value::Null,
        chat_template: plain_template,
        has_other_template: false,
        merged_adapters,
        ancestors: Vec::new(),
        ..record
    };
    Ok(InferenceFiles {
        image_size: recorded.as_ref().and_then(AdapterMetadata::image_size),
        chat_template: template.filter(|_| !is_settled),
        stop_tokens: recorded.map(|recorded| recorded.stop_tokens),
        record: Some((metadata::FILE, serde_json::to_value(record)?)),
    })
}

impl Merged {
    fn warn(&self) {
        let Some((survived, noise)) = self.survived.zip(self.noise) else {
            return log::warn!("the adapter's update is zero, as before the first step of training");
        };
        let formats = self.formats.join(" and ");
        let is_coarse = self.formats.iter().any(|format| !["bf16", "f16", "f32"].contains(&format.as_str()));
        let finer = if is_coarse { "bf16" } else { "f32" };
        let remedy =
            format!("use --format {finer}{}", if self.on_nf4 { "" } else { ", or serve the adapter unmerged" });
        if survived < LITTLE {
            log::warn!("little of the update survived rounding to {formats}: {:.0}%; {remedy}", 100.0 * survived);
        } else if noise > 1.0 {
            log::warn!(
                "rounding to {formats} changed the weights {noise:.1} times as much as the update did; {remedy}"
            );
        }
    }
}

impl fmt::Display for Merged {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let folder = self.folder.display();
        let size = human_bytes(self.bytes);
        let formats = self.formats.join(" and ");
        let base = if self.on_nf4 { "their NF4 values, on which it was trained" } else { "their stored values" };
        write!(f, "wrote {folder}: {size}, with {} adapted weights in {formats}", self.adapted_weights)?;
        if let Some([survived, noise]) = self.survived.zip(self.noise).map(|(a, b)| [100.0 * a, 100.0 * b]) {
            write!(f, "\nthe update was added to {base}")?;
            write!(f, "\n{survived:.1}% of it survived rounding, and the rounding error is {noise:.1}% of its size")?;
        }
        Ok(())
    }
}
