//! A whole model: building it from its config, and loading its weights.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vlft_data::{Processor, TemplateSettings};
use vlft_ops::{Engine, WeightStream};
use vlft_weights::{Checkpoint, Quantization, Role, Schema, TensorSpec, byte_progress, files};

use crate::config::Config;
use crate::families::{self, Network};
use crate::registry::{Declared, Destination, Place, Registry};
use crate::stage::Stage;

pub struct Model {
    pub(crate) folder: PathBuf,
    schema: Schema,
    pub(crate) network: Network,
    pub(crate) registry: Registry,
}

/// How a model's weights are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub quantization: Quantization,
    /// The experts stay on the disk, and each pass reads them a layer ahead.
    pub streams_experts: bool,
}

/// A loaded model's frozen weights, without its adapter. They stay in memory as long as this does.
pub struct LoadedWeights(Vec<Destination>);

impl Model {
    /// Builds the model from its config.json alone. It has no weights until [`Model::load`].
    pub fn describe(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let registry = RefCell::default();
        let config = Config(files::read_json(&path)?);
        let network = families::build(&config, &registry).with_context(|| path.display().to_string())?;
        let registry = registry.into_inner();
        let unused_modules = registry.unused_modules.clone();
        let tensors = registry.tensors.iter().map(|declared| declared.spec.clone()).collect();
        let Network { renamed_prefixes, ignored_modules, .. } = network;
        let schema = Schema { tensors, renamed_prefixes, ignored_modules, unused_modules };
        Ok(Self { folder: folder.to_owned(), schema, network, registry })
    }

    /// Whether there is a family for this `model_type`.
    pub fn is_known(model_type: &str) -> bool {
        families::is_known(model_type)
    }

    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// Each tensor that stays in a stage's memory, with the part of the model that it belongs to.
    pub fn parts(&self, stage: &Stage) -> impl Iterator<Item = (&'static str, &TensorSpec)> {
        self.registry.tensors.iter().filter(|declared| stage.holds(declared.place)).map(|declared| {
            let part = match (declared.place, declared.spec.role) {
                (Place::Vision, _) => "vision tower",
                (_, Role::Experts) => "experts",
                _ => "decoder",
            };
            (part, &declared.spec)
        })
    }

    /// The stage that holds everything.
    pub fn whole(&self) -> Stage {
        Stage { has_tower: true, layers: 0..self.layers(), has_head: true }
    }

    pub fn layers(&self) -> usize {
        self.network.decoder.blocks().len()
    }

    pub fn vocab_size(&self) -> usize {
        self.network.decoder.vocab_size()
    }

    /// Whether it is a mixture of experts.
    pub fn is_moe(&self) -> bool {
        self.schema.tensors.iter().any(|spec| spec.role == Role::Experts)
    }

    pub fn processor(&self, template: &TemplateSettings) -> Result<Processor> {
        let Network { decoder, tower, image_token, image_processor, tokenizer, grounding, .. } = &self.network;
        let processor = Processor::read(
            &self.folder,
            *tokenizer,
            image_processor(&self.folder, tower.as_ref())?,
            *image_token,
            decoder.vocab_size(),
            template,
        )?;
        Ok(processor.with_grounding(*grounding).with_reasoning_tags(self.network.reasoning_tags))
    }

    pub fn load(
        &self,
        stage: &Stage,
        checkpoint: &Checkpoint,
        Placement { quantization, streams_experts }: Placement,
        engine: &Engine,
    ) -> Result<()> {
        let stream = streams_experts.then(WeightStream::default);
        let storage = checkpoint.storage();
        checkpoint.warn_if_not_rounded(&self.schema, quantization);
        let is_embedding = |declared: &Declared| matches!(declared.destination, Destination::Embedding(_));
        let needed =
            self.registry.tensors.iter().filter(|declared| stage.holds(declared.place) || is_embedding(declared));
        let bytes = |declared: &Declared| storage.get(&declared.spec.name).map_or(0, |stored| stored.bytes as u64);
        self.registry.load_constants(engine)?;
        let bar = byte_progress("loading", needed.clone().map(bytes).sum());
        for declared in needed {
            engine.check_stop()?;
            declared
                .load(checkpoint, quantization, engine, stream.as_ref())
                .with_context(|| format!("loading {}", declared.spec.name))?;
            if engine.is_gpu() {
                checkpoint.drop_from_cache(&declared.spec);
            }
            bar.inc(bytes(declared));
        }
        Ok(())
    }

    pub fn loaded_weights(&self) -> LoadedWeights {
        LoadedWeights(self.registry.destinations().collect())
    }

    /// In place of [`Model::load`]: uses the weights of a model with the same config, without a copy.
    pub fn share_weights(&self, LoadedWeights(loaded): &LoadedWeights) -> Result<()> {
        self.registry.destinations().zip(loaded).try_for_each(|(destination, loaded)| destination.share(loaded))
    }

    /// The number of matrices that [`Model::encode`] gives for a tile, and their width.
    pub fn feature_shape(&self) -> [usize; 2] {
        [self.network.tower.levels(), self.network.decoder.hidden_size()]
    }

    /// The size of [`Model::encode`]'s result, for each image token.
    pub fn feature_bytes(&self) -> usize {
        self.feature_shape().iter().product::<usize>() * size_of::<f32>()
    }

    /// The size of a [`vlft_data::Tile`], for each image token.
    pub fn pixel_bytes(&self) -> usize {
        self.network.tower.patches().merge.pow(2) * self.patch_values() * size_of::<f32>()
    }

    /// Three colours for each pixel of each frame.
    pub(crate) fn patch_values(&self) -> usize {
        let patches = self.network.tower.patches();
        3 * patches.frames * patches.side.pow(2)
    }
}
