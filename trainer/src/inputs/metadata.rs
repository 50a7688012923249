//! vlft.json: all that an adapter's answers depend on, and what it was trained on. A merged model has one too.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vlft_data::{Digests, OwnImageSizes, Request, TemplateSettings};
use vlft_models::Model;
use vlft_weights::export::ImageSize;
use vlft_weights::{Packaging, files};

use crate::config::{Precision, Quantize};
use crate::scoring::Calibration;

pub(crate) const FILE: &str = "vlft.json";
/// The format version of vlft.json and of a checkpoint's state.json.
pub(crate) const FORMAT_VERSION: u64 = 2;

/// How the held-out examples were chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SplitMethod {
    /// By their position in the file, as format version 1 did.
    #[default]
    ByLine,
    ByContent,
}

/// Format version 1 has only the fields up to `held_out`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct AdapterMetadata {
    pub(crate) format_version: u64,
    pub(crate) quantize: Quantize,
    /// The base model's weight formats.
    pub(crate) base: Option<Packaging>,
    pub(crate) max_pixels: Option<u32>,
    pub(crate) longest_edge: Option<u32>,
    /// The digest of all the examples that were held out.
    pub(crate) held_out: String,

    /// The budget of tokens that `max_pixels` stands for, where the model's own processor takes that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) max_soft_tokens: Option<u32>,
    /// The same, where the model's processor takes the most tokens of an image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tokens_per_image: Option<u32>,
    /// The most tokens that the images of one example take together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) max_image_tokens: Option<usize>,
    /// The image sizes of the examples that needed still smaller ones, by a digest of their images.
    #[serde(skip_serializing_if = "OwnImageSizes::is_empty")]
    pub(crate) own_image_sizes: OwnImageSizes,
    /// `data.trim_margins` and `generate.views`, where they are on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) trim_margins: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) views: Option<u32>,
    /// Some example seemed to have coordinates, so images must stay as they are.
    pub(crate) has_coordinates: bool,
    /// The commit of a model from the hub.
    pub(crate) revision: Option<String>,
    /// The branch or tag that `model.revision` named, if it was set.
    pub(crate) branch: Option<String>,
    pub(crate) dtype: Precision,
    pub(crate) fingerprint: Option<String>,
    /// The keys of the model's config.json that decide whether a server loads it.
    pub(crate) base_config: Value,
    /// The prompt and the system message, where all training examples have the same.
    #[serde(flatten)]
    pub(crate) request: Request,
    /// `data.prompt`. Only the records without a question used it.
    pub(crate) data_prompt: Option<String>,
    pub(crate) thinking: Option<bool>,
    pub(crate) chat_template: Option<String>,
    /// `chat_template` differs from the template that a server would find in the model's files.
    pub(crate) has_other_template: bool,
    /// The template opens a `<think>` block, so every answer starts with reasoning.
    pub(crate) opens_reasoning: bool,
    /// The token that ends reasoning, where the model thinks and that is not `</think>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) end_of_reasoning: Option<u32>,
    pub(crate) stop_tokens: Vec<u32>,
    /// In a merged model, the digests of the adapters that are in its weights.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) merged_adapters: Vec<String>,
    /// The digests of the adapters that this one was converted or trained from, and whose updates it includes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) ancestors: Vec<String>,
    pub(crate) split: SplitMethod,
    pub(crate) held_out_examples: Digests,
    /// The examples of this run, and of the earlier runs whose adapters it started from.
    pub(crate) trained_on: Option<Digests>,
    /// An earlier run did not record its examples, so `trained_on` may lack some.
    pub(crate) has_incomplete_history: bool,
    /// `data.max_length` and `generate.max_new_tokens`
    pub(crate) max_length: Option<usize>,
    pub(crate) max_new_tokens: Option<usize>,
    /// `data.image_root` was set, so a relative path in a data file does not start at that file.
    pub(crate) has_image_root: bool,
    /// The tokens of the longest training answer.
    pub(crate) longest_answer: Option<usize>,
    /// The JSON Schema that the training answers follow, if all of them are JSON.
    pub(crate) answer_schema: Option<Value>,
    /// Decoding with that schema allows the training answers as they are spelled.
    pub(crate) follows_answer_schema: bool,
    /// The template starts every answer with a space, which a server's schema must allow.
    pub(crate) spaces_answer: bool,
    /// The JSON Schema that `generate.schema` held the scored answers to.
    pub(crate) schema: Option<Value>,
    /// Only a finished run's adapter has one.
    pub(crate) calibration: Option<Calibration>,
}

impl AdapterMetadata {
    /// None if the folder has no vlft.json, as for an adapter from another trainer.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        let Some(json) = path.exists().then(|| files::read_json::<Value>(&path)).transpose()? else { return Ok(None) };
        let version = &json["format_version"];
        ensure!(
            version.as_u64().is_some_and(|version| (1..=FORMAT_VERSION).contains(&version)),
            "{} has format version {version}; upgrade vlft to use it",
            path.display()
        );
        files::parse(&json).map(Some).with_context(|| path.display().to_string())
    }

    /// The metadata of the model `id`, if that is a folder that `vlft merge` wrote.
    pub(crate) fn of_merge(id: impl AsRef<Path>) -> Result<Option<Self>> {
        Ok(Self::read(id.as_ref())?.filter(|recorded| !recorded.merged_adapters.is_empty()))
    }

    /// Fails if the adapter whose weights are in `file`, or one of its ancestors, is already merged into this model.
    pub(crate) fn ensure_not_merged(&self, model: &str, file: &Path, remedy: &str) -> Result<()> {
        let folder = file.parent().unwrap_or(file);
        ensure!(
            !lineage(file)?.iter().any(|digest| self.merged_adapters.contains(digest)),
            "{}, or an adapter that it continues, is already merged into {model}, and would be applied twice; {remedy}",
            folder.display()
        );
        Ok(())
    }

    pub(crate) fn image_size(&self) -> Option<ImageSize> {
        let tokens =
            self.max_soft_tokens.map(ImageSize::SoftTokens).or(self.tokens_per_image.map(ImageSize::MostTokens));
        let area = tokens.or(self.max_pixels.map(ImageSize::MaxPixels));
        area.or(self.longest_edge.map(ImageSize::LongestEdge))
    }

    /// The path and text of the chat template that the adapter in `folder` was trained with. None means the model's.
    pub(crate) fn template(&self, folder: &Path, model: &Path) -> Result<Option<(PathBuf, String)>> {
        match &self.chat_template {
            Some(source) => Ok(Some((folder.join(FILE), source.clone()))),
            None if self.format_version == 1 => template_of_version_1(model),
            None => Ok(None),
        }
    }

    /// Derives from the `model` folder the template's traits, which version 1 and other trainers do not record.
    pub(crate) fn complete(&mut self, model: &Path) -> Result<()> {
        if self.format_version < 2 {
            let recorded = self.template(model, model)?;
            let processor = Model::describe(model)?.processor(&TemplateSettings { recorded, ..Default::default() })?;
            self.opens_reasoning = processor.opens_reasoning();
            self.has_other_template = vlft_data::chat_templates(model)?[0].1 != processor.chat_template();
        }
        Ok(())
    }
}

/// Format version 1 preferred chat_template.jinja to the model's other templates.
pub(crate) fn template_of_version_1(model: &Path) -> Result<Option<(PathBuf, String)>> {
    Ok(vlft_data::chat_templates(model)?.into_iter().find(|(path, _)| path.ends_with("chat_template.jinja")))
}

/// The digests of the adapter whose weights are in `file`, and of its ancestors.
pub(crate) fn lineage(file: &Path) -> Result<Vec<String>> {
    let mut digests = AdapterMetadata::read(file.parent().unwrap_or(file))?.unwrap_or_default().ancestors;
    digests.push(digest(file)?);
    Ok(digests)
}

/// The BLAKE3 digest of a file.
pub(crate) fn digest(path: &Path) -> Result<String> {
    let digest = File::open(path).and_then(|file| Ok(blake3::Hasher::new().update_reader(file)?.finalize()));
    Ok(digest.with_context(|| format!("cannot read {}", path.display()))?.to_hex().to_string())
}
