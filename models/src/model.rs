//! A whole model, as the trainer sees it.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vlft_data::{MicroBatch, Processor, TemplateSettings, Tile, random};
use vlft_ops::{Engine, Tape, Var};
use vlft_weights::{Checkpoint, Quantization, Role, Schema, TensorSpec, byte_progress, files};

use crate::config::Config;
use crate::families::{self, Network};
use crate::footprint::Footprint;
use crate::registry::{Component, Declared, Destination, Registry};
use crate::{HiddenStates, Selection, Stage, Workload};

pub struct Model {
    folder: PathBuf,
    schema: Schema,
    pub(crate) network: Network,
    pub(crate) registry: Registry,
}

/// How a forward pass is run.
pub struct Pass<'a> {
    pub tape: &'a Tape,
    /// This many of a stage's first blocks keep only their input. If any do, all of the tower's do too.
    pub recomputed_layers: usize,
}

impl Model {
    /// Builds the model from its config.json alone. It computes once [`Model::load`] has given it weights.
    pub fn describe(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let registry = RefCell::default();
        let config = Config(files::read_json(&path)?);
        let network = families::build(&config, &registry).with_context(|| path.display().to_string())?;
        let registry = registry.into_inner();
        let tensors = registry.tensors.iter().map(|declared| declared.spec.clone()).collect();
        let Network { renamed_prefixes, ignored_modules, .. } = network;
        let schema = Schema { tensors, renamed_prefixes, ignored_modules };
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
        self.registry.tensors.iter().filter(|declared| self.keeps(stage, declared)).map(|declared| {
            let part = match (declared.component, declared.spec.role) {
                (Component::Vision, _) => "vision tower",
                (_, Role::Experts) => "experts",
                _ => "decoder",
            };
            (part, &declared.spec)
        })
    }

    pub fn layers(&self) -> usize {
        self.network.decoder.blocks.len()
    }

    /// Whether a token uses only some of the weights, so that reading them pays off only over many tokens.
    pub fn is_sparse(&self) -> bool {
        self.schema.tensors.iter().any(|spec| spec.role == Role::Experts)
    }

    pub fn processor(&self, template: &TemplateSettings) -> Result<Processor> {
        let Network { decoder, tower, image_token, image_processor, tokenizer, .. } = &self.network;
        Processor::read(
            &self.folder,
            *tokenizer,
            image_processor(&self.folder, tower.as_ref())?,
            *image_token,
            decoder.vocabulary,
            template,
        )
    }

    pub fn load(
        &self,
        stage: &Stage,
        checkpoint: &Checkpoint,
        quantization: Quantization,
        engine: &Engine,
    ) -> Result<()> {
        let storage = checkpoint.storage();
        let is_copied = engine.gpu_memory()?.is_some();
        checkpoint.warn_if_not_rounded(&self.schema, quantization);
        let is_embedding = |declared: &Declared| matches!(declared.destination, Destination::Embedding(_));
        let needed =
            self.registry.tensors.iter().filter(|declared| self.keeps(stage, declared) || is_embedding(declared));
        let bytes = |declared: &Declared| storage.get(&declared.spec.name).map_or(0, |stored| stored.bytes as u64);
        let bar = byte_progress("loading", needed.clone().map(bytes).sum());
        for declared in needed {
            engine.check_stop()?;
            declared
                .load(checkpoint, quantization, engine)
                .with_context(|| format!("loading {}", declared.spec.name))?;
            if is_copied {
                checkpoint.drop_from_cache(&declared.spec);
            }
            bar.inc(bytes(declared));
        }
        Ok(())
    }

    /// The features of one tile, for [`Model::embed`].
    pub fn encode(&self, pass: &Pass, tile: Tile, dropout_key: Option<u64>) -> Result<Vec<Var>> {
        let engine = pass.tape.engine();
        let tower = &self.network.tower;
        let rows = tile.grid[0] * tile.grid[1] * tower.patches().merge.pow(2);
        let width = tile.patches.len() / rows;
        let mut patches = Var::constant(engine.tensor(tile.patches, (rows, width))?);
        if let Some(key) = dropout_key {
            patches = patches.with_row_keys(engine, (0..rows as u64).map(|row| random::hash(&[key, row])))?;
        }
        tower.forward(pass, &patches, tile.grid)
    }

    /// A batch before the first layer. `features` has an entry for each of its tiles, in order.
    pub fn embed(&self, engine: &Engine, batch: &MicroBatch, features: Vec<Vec<Var>>) -> Result<HiddenStates> {
        Ok(HiddenStates { rows: self.network.decoder.embed(engine, batch)?, features })
    }

    /// Takes a batch through a stage's layers.
    pub fn advance(
        &self,
        pass: &Pass,
        stage: &Stage,
        batch: &MicroBatch,
        states: HiddenStates,
    ) -> Result<HiddenStates> {
        self.network.decoder.advance(pass, batch, states, stage.layers.clone(), std::iter::empty())
    }

    /// The loss after the last layer, summed over the batch's supervised tokens. The tape's backward pass starts from
    /// `scale` times that.
    pub fn loss(&self, tape: &Tape, batch: &MicroBatch, states: HiddenStates, scale: f32) -> Result<f64> {
        self.network.decoder.loss(tape, batch, &states.rows, scale)
    }

    /// The matrices in [`Model::encode`]'s result, and their width.
    pub fn feature_shape(&self) -> [usize; 2] {
        [self.network.tower.levels(), self.network.decoder.width()]
    }

    /// The size of [`Model::encode`]'s result, for each image token.
    pub fn feature_bytes(&self) -> usize {
        self.feature_shape().iter().product::<usize>() * size_of::<f32>()
    }

    /// The size of a [`Tile`], for each image token.
    pub fn pixel_bytes(&self) -> usize {
        let patches = self.network.tower.patches();
        3 * patches.frames * patches.token_side().pow(2) * size_of::<f32>()
    }

    /// The most memory that a training pass's activations take in a stage, and the part of it that waits for the
    /// backward pass.
    pub fn activation_bytes(
        &self,
        stage: &Stage,
        selection: &Selection,
        work: Workload,
        recomputed_layers: usize,
    ) -> [usize; 2] {
        let Network { decoder, tower, .. } = &self.network;
        let patches = tower.patches();
        let blocks = tower.blocks();
        let recomputed = if recomputed_layers > 0 || !selection.has_vision { blocks.len() } else { 0 };
        let footprints = blocks.iter().map(|block| block.footprint(selection));
        let stack = Footprint::of_stack(footprints, blocks[0].width(), recomputed);
        let token_patches = if stage.has_tower { patches.merge.pow(2) } else { 0 };
        let kept = if selection.has_vision { work.image_tokens * stack.kept } else { 0 } * token_patches;
        let in_tower = work.tile_tokens * token_patches * stack.passing;
        let [most, waiting] = decoder.values_held(stage, selection, work, recomputed_layers);
        [most.max(in_tower), waiting]
            .map(|values| (kept + values) * size_of::<f32>() + work.image_tokens * self.feature_bytes())
    }
}
