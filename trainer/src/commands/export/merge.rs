//! `vlft merge`

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
use serde::Serialize;
use vlft_models::Model;
use vlft_weights::export::{self, InferenceFiles, Merge, MergeFormat};
use vlft_weights::{Catalog, Checkpoint, Quantization, Source, files, human_bytes};

use super::open_adapter;
use crate::config::Quantize;
use crate::inputs::metadata::{self, AdapterMetadata, SplitMethod};
use crate::inputs::{adapter, base};
use crate::report::llama_cpp;

/// A merge warns if a smaller share of the update survives rounding.
const MIN_SURVIVED: f64 = 0.8;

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

#[derive(Clone, Debug, Default, clap::Args)]
#[non_exhaustive]
pub struct MergeOptions {
    /// The model's branch, tag or commit: by default the commit that the adapter was trained on
    #[arg(long)]
    pub revision: Option<String>,
    /// By default the same, or bf16 where vlft does not write the model's format
    #[arg(long)]
    pub format: Option<MergeFormat>,
    /// The values that the update is added to
    #[arg(long, default_value = "trained")]
    pub base: MergeBase,
    /// Multiply B A by this, and not by the scale in the adapter's files
    #[arg(long, value_name = "FACTOR", allow_negative_numbers = true)]
    pub scale: Option<f64>,
}

/// A merge whose adapter has been opened and whose model is on the disk.
pub struct Merger {
    adapter: export::Lora,
    catalog: Catalog,
    format: Option<MergeFormat>,
    rounding: Quantization,
    inference: InferenceFiles,
    stop: Arc<AtomicBool>,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Merged {
    pub folder: PathBuf,
    #[serde(flatten)]
    pub summary: export::Merged,
    /// How to run it in llama.cpp, where that takes its weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub llama_cpp: Option<String>,
}

impl Merger {
    /// `model` is a folder or a Hugging Face id, which is downloaded. `adapter` is a folder or a safetensors file.
    pub fn new(model: &str, adapter: &Path, options: &MergeOptions) -> Result<Self> {
        let adapter = open_adapter(adapter, options.scale)?;
        let metadata = AdapterMetadata::read(adapter.folder())?;
        let is_nf4 = metadata.as_ref().is_some_and(|recorded| recorded.quantize == Quantize::Nf4);
        let rounding =
            if is_nf4 && options.base == MergeBase::Trained { Quantization::Nf4 } else { Quantization::None };

        let is_folder = Path::new(model).join("config.json").is_file();
        ensure!(
            is_folder || (Source::is_hub_id(model) && !Path::new(model).is_dir()),
            "--model {model:?} is neither a folder with a config.json nor a Hugging Face id of the form \"owner/name\""
        );
        let earlier = AdapterMetadata::of_merge(model)?;
        if let Some(earlier) = &earlier {
            earlier.ensure_not_merged(model, adapter.path(), "name the model that it was trained on")?;
        }
        let is_trained_base = adapter::base_id(adapter.folder()).as_deref() == Some(model);
        let commit = metadata.as_ref().filter(|_| is_trained_base).and_then(|recorded| recorded.revision.as_deref());
        let source = Source::open(model, options.revision.as_deref().or(commit))?;
        source.download_for_serving()?;
        ensure!(
            options.base == MergeBase::Stored || !adapter.needs_mlx_rounding(source.folder())?,
            "{} was trained on weights that MLX had quantized, and those of {model} are not; name the quantized \
             model, or add --base stored",
            adapter.path().display()
        );
        let trainable = Model::describe(source.folder()).ok();
        let catalog = Catalog::open(source.folder(), trainable.as_ref().map(Model::schema))?;
        source.broken_files().iter().for_each(|fault| log::warn!("{}", fault.message));
        let found = catalog.packaging();
        let packaging = metadata.as_ref().and_then(|recorded| recorded.base.as_ref());
        if let Some(trained) = packaging.filter(|trained| trained.formats != found.formats) {
            log::warn!("the adapter was trained on {trained}, and {model} has {found}; its answers may be worse");
        } else if let Some(trained) = metadata.as_ref().and_then(|recorded| recorded.fingerprint.as_ref())
            && let Some(Ok(checkpoint)) =
                trainable.map(|trainable| Checkpoint::open(source.folder(), trainable.schema()))
            && *trained != base::fingerprint(source.folder(), &checkpoint)?
        {
            log::warn!(
                "the adapter was trained on other weights or settings than {model} has; its answers may be worse"
            );
        }
        let inference = inference_files(&adapter, metadata, earlier, source.folder())?;
        Ok(Self { adapter, catalog, format: options.format, rounding, inference, stop: Arc::default() })
    }

    /// Setting this flag makes [`Merger::run`] fail soon, and leave nothing behind.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        self.stop.clone()
    }

    /// Writes the merged model to `out`, a new or empty folder.
    pub fn run(self, out: &Path) -> Result<Merged> {
        let Self { ref adapter, ref catalog, format, rounding, ref inference, ref stop } = self;
        let summary = Merge { model: catalog, adapter, out, format, rounding, inference, stop }.run()?;
        let config: serde_json::Value = files::read_json(&out.join("config.json"))?;
        let is_plain = config["quantization_config"].is_null() && !catalog.packaging().for_mlx;
        let recorded = AdapterMetadata::read(out)?.filter(|_| is_plain);
        let llama_cpp = recorded.and_then(|recorded| llama_cpp::route(out, None, &config, &recorded));
        let merged = Merged { folder: out.to_owned(), summary, llama_cpp };
        merged.warn_of_rounding();
        Ok(merged)
    }
}

/// The settings with which the merged model answers as the adapter did when it was scored. `recorded` is the adapter's
/// vlft.json, and `earlier` the model's, if the model is itself a merge.
fn inference_files(
    adapter: &export::Lora,
    recorded: Option<AdapterMetadata>,
    earlier: Option<AdapterMetadata>,
    model: &Path,
) -> Result<InferenceFiles> {
    // `Merger::new` has warned of a broken template, which is then copied as it is.
    let in_model = vlft_data::chat_templates(model).unwrap_or_default();
    let trained = recorded.as_ref().and_then(|recorded| recorded.template(adapter.folder(), model).ok()?);
    let mut template = trained.as_ref().or(in_model.first()).map(|(_, source)| source.clone());
    let plain_template = template.clone();
    if let Some(thinking) = recorded.as_ref().and_then(|recorded| recorded.thinking) {
        template = template.map(|source| format!("{{%- set enable_thinking = {thinking} %}}\n{source}"));
    }
    let model_has_template = in_model.iter().all(|(_, source)| Some(source) == template.as_ref());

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
        // Any NF4 rounding is in the weights, and nothing that describes the base applies to the merged model.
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
        chat_template: template.filter(|_| !model_has_template),
        stop_tokens: recorded.map(|recorded| recorded.stop_tokens),
        record: Some((metadata::FILE, serde_json::to_value(record)?)),
    })
}

impl Merged {
    fn formats(&self) -> String {
        Vec::from_iter(self.summary.formats.iter().cloned()).join(" and ")
    }

    fn warn_of_rounding(&self) {
        let export::Merged { survived: Some(survived), noise: Some(noise), on_nf4, .. } = self.summary else {
            return log::warn!("the adapter's update is zero, as before the first step of training");
        };
        let formats = self.formats();
        let is_quantized = self.summary.formats.iter().any(|format| !["bf16", "f16", "f32"].contains(&format.as_str()));
        let finer = if is_quantized { "bf16" } else { "f32" };
        let remedy = format!("use --format {finer}{}", if on_nf4 { "" } else { ", or serve the adapter unmerged" });
        if survived < MIN_SURVIVED {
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
        let export::Merged { bytes, adapted_weights, on_nf4, survived, noise, .. } = self.summary;
        write!(f, "wrote {}: {}, ", self.folder.display(), human_bytes(bytes))?;
        write!(f, "with {adapted_weights} adapted weights in {}", self.formats())?;
        if let [Some(survived), Some(noise)] = [survived, noise].map(|share| Some(100.0 * share?)) {
            let base = if on_nf4 { "their NF4 values, on which it was trained" } else { "their stored values" };
            write!(f, "\nthe update was added to {base}")?;
            write!(f, "\n{survived:.1}% of it survived rounding, and the rounding error is {noise:.1}% of its size")?;
        }
        self.llama_cpp.iter().try_for_each(|route| write!(f, "\n{route}"))
    }
}
