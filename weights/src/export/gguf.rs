//! Writes an adapter as a GGUF file, for llama.cpp's `--lora`.
//!
//! Its tensors have llama.cpp's names, and their channels are reordered as `convert_hf_to_gguf.py` reorders the model's.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::convert::Converted;
use super::layouts::ModelLayout;
use crate::adapter::stored::{Lora, Update};
use crate::{Factors, Staging, names};

pub const GGUF_ADAPTER: &str = "adapter.gguf";
/// Of the data, and of each tensor in it.
const ALIGNMENT: usize = 32;
/// The codes of value types.
const FLOAT32: u32 = 6;
const STRING: u32 = 8;

/// A layer's module, and the tensors that it becomes. Several divide its outputs equally.
const NAMES: [(&str, &[&str]); 17] = [
    ("self_attn.q_proj", &["attn_q"]),
    ("self_attn.k_proj", &["attn_k"]),
    ("self_attn.v_proj", &["attn_v"]),
    ("self_attn.o_proj", &["attn_output"]),
    ("mlp.gate_proj", &["ffn_gate"]),
    ("mlp.up_proj", &["ffn_up"]),
    ("mlp.down_proj", &["ffn_down"]),
    ("mlp.experts.gate_up_proj", &["ffn_gate_exps", "ffn_up_exps"]),
    ("mlp.experts.down_proj", &["ffn_down_exps"]),
    ("mlp.shared_expert.gate_proj", &["ffn_gate_shexp"]),
    ("mlp.shared_expert.up_proj", &["ffn_up_shexp"]),
    ("mlp.shared_expert.down_proj", &["ffn_down_shexp"]),
    ("linear_attn.in_proj_qkv", &["attn_qkv"]),
    ("linear_attn.in_proj_z", &["attn_gate"]),
    ("linear_attn.in_proj_a", &["ssm_alpha"]),
    ("linear_attn.in_proj_b", &["ssm_beta"]),
    ("linear_attn.out_proj", &["ssm_out"]),
];

/// The two factors of one of llama.cpp's weights.
struct Module<'a> {
    name: String,
    update: &'a Update,
    /// For each of its channels, that of the update.
    inputs: Vec<usize>,
    outputs: Vec<usize>,
}

/// `config` is the base model's config.json.
pub fn to_gguf(adapter: &Lora, config: &Value, out: &Path) -> Result<Converted> {
    let path = adapter.path().display();
    let layout = ModelLayout::of(config);
    let architecture = layout.gguf_architecture.with_context(|| {
        format!(
            "vlft does not know llama.cpp's layout of {}; use llama.cpp's convert_lora_to_gguf.py",
            config["model_type"]
        )
    })?;
    let decoder = config.get("text_config").unwrap_or(config);
    let unsupported = |name: &str| format!("{path} adapts {name}, which llama.cpp's --lora does not; use `vlft merge`");
    if let Some(key) = adapter.contents.replacements.values().next() {
        bail!(unsupported(key));
    }
    let mut modules = Vec::new();
    for update in adapter.updates() {
        let name = names::canonical(&update.target.name);
        let (layer, module) = name.strip_prefix("layers.").and_then(|rest| rest.split_once('.')).unwrap_or_default();
        let (_, tensors) =
            NAMES.iter().find(|(known, _)| *known == module).with_context(|| unsupported(&update.target.name))?;
        let [inputs, outputs] = channel_orders(module, update, decoder, layout)
            .with_context(|| format!("{path} does not fit the model at {name}; name its own with --model"))?;
        modules.extend(tensors.iter().zip(outputs.chunks(outputs.len() / tensors.len())).map(|(tensor, outputs)| {
            Module {
                name: format!("blk.{layer}.{tensor}.weight"),
                update,
                inputs: inputs.clone(),
                outputs: outputs.to_vec(),
            }
        }));
    }
    // llama.cpp scales each update by one alpha over the update's own rank. Any other scale goes into its `B`.
    let alpha_of = |update: &Update| update.scale * update.rank as f64;
    let alpha = adapter.updates().iter().map(alpha_of).find(|&alpha| alpha != 0.0).unwrap_or(1.0);

    let staging = Staging::create(out)?;
    let write = || {
        let mut file = BufWriter::new(File::create(staging.path(GGUF_ADAPTER))?);
        file.write_all(&header(architecture, alpha as f32, &modules))?;
        for module in &modules {
            for values in module.values(&adapter.factors(module.update)?, (alpha_of(module.update) / alpha) as f32) {
                file.write_all(&padded(bytemuck::cast_slice(&values).to_vec()))?;
            }
        }
        anyhow::Ok(file.into_inner()?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", out.display()))?;
    staging.publish(GGUF_ADAPTER)?;
    Ok(Converted { modules: modules.len(), rank: adapter.largest_rank(), left_out: adapter.contents.left_out.clone() })
}

/// Reads `[outer, inner, width]` as `[inner, outer, width]`.
fn swapped(outer: usize, inner: usize, width: usize) -> impl Iterator<Item = usize> + Clone {
    (0..inner).flat_map(move |at| {
        (0..outer).flat_map(move |group| (0..width).map(move |channel| (group * inner + at) * width + channel))
    })
}

/// The order of a module's inputs and outputs in llama.cpp.
fn channel_orders(module: &str, update: &Update, decoder: &Value, layout: ModelLayout) -> Result<[Vec<usize>; 2]> {
    let size = |key: &str| {
        decoder[key]
            .as_u64()
            .map(|size| size as usize)
            .filter(|&size| size > 0)
            .with_context(|| format!("its config has no {key}"))
    };
    let mut orders = [update.target.inputs(), update.target.outputs].map(|count| Vec::from_iter(0..count));
    if layout.gguf_interleaves_heads && ["self_attn.q_proj", "self_attn.k_proj"].contains(&module) {
        let query_heads = size("num_attention_heads")?;
        let heads =
            if module.ends_with("k_proj") { size("num_key_value_heads").unwrap_or(query_heads) } else { query_heads };
        let width = update.target.outputs / heads;
        ensure!(update.target.outputs.is_multiple_of(2 * heads), "it has {heads} heads");
        orders[1] =
            (0..heads).flat_map(|head| swapped(2, width / 2, 1).map(move |channel| head * width + channel)).collect();
    }
    // transformers groups the value heads by their key head, and llama.cpp repeats the key heads in turn.
    if let Some(projection) = module.strip_prefix("linear_attn.") {
        let key_heads = size("linear_num_key_heads")?;
        let value_heads = size("linear_num_value_heads")?;
        let width = if ["in_proj_a", "in_proj_b"].contains(&projection) { 1 } else { size("linear_value_head_dim")? };
        let order = &mut orders[usize::from(projection != "out_proj")];
        let start = order
            .len()
            .checked_sub(value_heads.saturating_mul(width))
            .filter(|_| value_heads.is_multiple_of(key_heads));
        let start = start.with_context(|| format!("it has {value_heads} value heads"))?;
        order.splice(start.., swapped(key_heads, value_heads / key_heads, width).map(|channel| start + channel));
    }
    Ok(orders)
}

impl Module<'_> {
    /// Of `A` and `B`, with the axis that varies fastest first, as GGUF has it.
    fn shapes(&self) -> [Vec<usize>; 2] {
        let Update { rank, target, .. } = self.update;
        [[self.inputs.len(), *rank], [*rank, self.outputs.len()]]
            .map(|shape| shape.into_iter().chain(target.experts).collect())
    }

    /// `a` is [matrices · rank, inputs], and `b` is [matrices · rank, outputs].
    fn values(&self, Factors { a, b }: &Factors, scale: f32) -> [Vec<f32>; 2] {
        let Update { rank, target, .. } = self.update;
        let a = a.chunks(target.inputs()).flat_map(|row| self.inputs.iter().map(|&input| row[input]));
        let b = b.chunks(rank * target.outputs).flat_map(|matrix| {
            self.outputs.iter().flat_map(move |&output| {
                matrix[output..].iter().step_by(target.outputs).map(move |value| value * scale)
            })
        });
        [a.collect(), b.collect()]
    }
}

fn padded(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    bytes
}

/// GGUF's version 3: the counts, the metadata, and each tensor's name, shape, type and offset.
fn header(architecture: &str, alpha: f32, modules: &[Module]) -> Vec<u8> {
    let long = |number: usize| (number as u64).to_le_bytes();
    let string = |text: &str| [&long(text.len()), text.as_bytes()].concat();
    let metadata = [
        ("general.architecture", STRING, string(architecture)),
        ("general.type", STRING, string("adapter")),
        ("adapter.type", STRING, string("lora")),
        ("adapter.lora.alpha", FLOAT32, alpha.to_le_bytes().into()),
    ];
    let mut bytes = [b"GGUF", &3u32.to_le_bytes()[..], &long(2 * modules.len()), &long(metadata.len())].concat();
    for (key, kind, value) in metadata {
        bytes.extend([string(key), kind.to_le_bytes().into(), value].concat());
    }
    let mut offset = 0;
    for module in modules {
        for (factor, shape) in ["lora_a", "lora_b"].into_iter().zip(module.shapes()) {
            bytes.extend(string(&format!("{}.{factor}", module.name)));
            bytes.extend((shape.len() as u32).to_le_bytes());
            bytes.extend(shape.iter().flat_map(|&size| long(size)));
            // The type 0 is f32.
            bytes.extend(0u32.to_le_bytes().into_iter().chain(long(offset)));
            offset += (shape.iter().product::<usize>() * size_of::<f32>()).next_multiple_of(ALIGNMENT);
        }
    }
    padded(bytes)
}
