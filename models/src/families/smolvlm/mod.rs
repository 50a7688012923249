//! SmolVLM (Idefics3) and SmolVLM2: a SigLIP tower over square tiles, a pixel shuffle, and a Llama decoder.

mod processor;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use vlft_data::image::Patches;
use vlft_ops::Var;

use super::{ATTENTION, Network};
use crate::config::{Config, activation, ensure_sizes};
use crate::language::Decoder;
use crate::layers::{
    AttentionOptions, Block, Embedding, GatedMlp, Heads, Linear, Mlp, Norm, Pass, PreNormBlock, Rope, SelfAttention,
    Sequences,
};
use crate::registry::{Place, Registry, Scope};
use crate::vision::{VisionEncoder, patch_counts};

pub(super) fn build(config: &Config, registry: &RefCell<Registry>) -> Result<Network> {
    let decoder_type = &config.0["text_config"]["model_type"];
    ensure!(decoder_type.is_null() || decoder_type == "llama", "the decoder is {decoder_type}; vlft supports llama");
    let text = config.text(json!({"rope_theta": 1e4, "rms_norm_eps": 1e-6, "num_attention_heads": 32}))?;
    let scope = Scope::new(registry, Place::Embedding, "model.text_model");
    let tower = Siglip::new(&Scope::new(registry, Place::Vision, "model.vision_model"), config, text.hidden_size)?;
    let rope = Rope::plain(&text);
    let options = AttentionOptions::with_bias(text.attention_bias);
    let decoder = Decoder::new(&scope, &text, &rope, Norm::rms, |scope, _| {
        let attention =
            SelfAttention::new(&scope.at("self_attn"), text.hidden_size, Heads::of_decoder(&text, &rope), options);
        let mlp = GatedMlp::new(&scope.at("mlp"), text.hidden_size, text.intermediate_size()?, false);
        Ok(PreNormBlock::of_decoder(scope, &text, Norm::rms, Box::new(attention), Box::new(mlp)))
    })?;
    Ok(Network {
        decoder: Box::new(decoder),
        tower: Box::new(tower),
        image_token: config.number("image_token_id")?,
        image_processor: processor::read,
        tokenizer: Default::default(),
        grounding: Default::default(),
        reasoning_tags: None,
        default_targets: ATTENTION,
        renamed_prefixes: &[],
        ignored_modules: &[],
    })
}

#[derive(Deserialize)]
struct SiglipConfig {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    hidden_act: String,
    layer_norm_eps: f32,
    image_size: usize,
    patch_size: usize,
}

struct Siglip {
    patches: Patches,
    /// A tile's side, in patches.
    side: usize,
    patch_embedding: Linear,
    positions: Embedding,
    blocks: Vec<Arc<dyn Block>>,
    norm: Norm,
    connector: Linear,
}

impl Siglip {
    fn new(scope: &Scope, config: &Config, decoder_size: usize) -> Result<Self> {
        let merge = config.number("scale_factor")? as usize;
        let config: SiglipConfig = config.vision(json!({
            "num_hidden_layers": 12, "hidden_size": 1152, "intermediate_size": 3072, "num_attention_heads": 16,
            "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "image_size": 224, "patch_size": 32,
        }))?;
        ensure_sizes!(config, num_hidden_layers, hidden_size, intermediate_size, image_size, patch_size);
        let width = config.hidden_size;
        let patch = config.patch_size;
        let side = config.image_size / config.patch_size;
        ensure!(side > 0 && side.is_multiple_of(merge), "scale_factor must divide a tile's patches");
        let heads = Heads::dividing(width, config.num_attention_heads)?;
        let activation = activation("hidden_act", &config.hidden_act)?;
        let options = AttentionOptions { output_name: Some("out_proj"), ..AttentionOptions::with_bias(true) };
        let norm = |scope: Scope| Norm::layer(&scope, width, config.layer_norm_eps);
        let blocks = (0..config.num_hidden_layers).map(|layer| scope.at("encoder.layers").at(layer)).map(|scope| {
            let attention = SelfAttention::new(&scope.at("self_attn"), width, heads.clone(), options);
            let mlp = Mlp::new(&scope.at("mlp"), ["fc1", "fc2"], [width, config.intermediate_size, width], activation);
            let norms = ["layer_norm1", "layer_norm2"].map(|name| norm(scope.at(name)));
            PreNormBlock::with_norms(norms, Box::new(attention), Box::new(mlp))
        });
        let connector = scope.elsewhere("model.connector.modality_projection.proj");
        Ok(Self {
            patches: Patches { side: patch, merge, frames: 1 },
            side,
            patch_embedding: Linear::over_patches(
                &scope.at("embeddings.patch_embedding"),
                &[3, patch, patch],
                width,
                true,
            ),
            positions: Embedding::new(&scope.at("embeddings.position_embedding"), side * side, width),
            blocks: blocks.collect(),
            norm: norm(scope.at("post_layernorm")),
            connector: Linear::new(&connector, width * merge * merge, decoder_size, false),
        })
    }
}

impl VisionEncoder for Siglip {
    fn patches(&self) -> Patches {
        self.patches
    }

    /// Each token's patches are consecutive rows, so the pixel shuffle is only a reshape.
    fn forward(&self, pass: &Pass, patches: &Var, grids: &[[usize; 2]]) -> Result<Vec<Var>> {
        let tape = pass.tape;
        // A tile may be smaller or larger than the tower's. Each patch takes the embedding under its top left corner.
        let mut cells = Vec::new();
        for &grid in grids {
            let scaled = |at: usize| at * self.side / (grid[0] * self.patches.merge);
            cells.extend(self.patches.places(grid).map(|[row, col]| scaled(row) * self.side + scaled(col)));
        }
        let positions = self.positions.weighted_rows(tape.engine(), cells.len(), |patch| [(cells[patch], 1.0)])?;
        let mut x = self.patch_embedding.add_to(tape, patches, Some(&positions))?;
        drop(positions);
        let sequences = Rc::new(Sequences::bidirectional(patch_counts(self.patches, grids), Vec::new()));
        for block in &self.blocks {
            x = pass.run_tower_block(block, &sequences, x)?;
        }
        let tokens = tape.join_rows(&self.norm.forward(tape, &x)?, self.patches.merge.pow(2))?;
        Ok(vec![self.connector.forward(tape, &tokens)?])
    }
}
