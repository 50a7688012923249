//! Writes a checkpoint for a folder's config.json, laid out as the published ones are.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use half::bf16;
use serde_json::{Map, Value, json};
use vlft_data::random;
use vlft_models::Model;
use vlft_weights::{Role, TensorSpec};

const FP8_BLOCK: usize = 128;

struct Tensor {
    name: String,
    dtype: &'static str,
    shape: Vec<usize>,
    /// Its values are uniform, within `[1]` of `[0]`.
    range: [f32; 2],
}

impl Tensor {
    fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * if self.dtype == "BF16" { 2 } else { 1 }
    }

    fn random_bytes(&self) -> Vec<u8> {
        let key = random::key(0, &self.name);
        let values =
            (0..self.shape.iter().product()).map(|at| self.range[0] + self.range[1] * random::uniform(key, at));
        if self.dtype == "BF16" {
            return values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect();
        }
        // The codes from 2^-3 to 2, with either sign.
        values.map(|value| (32.0 + 32.0 * value.abs()) as u8 | u8::from(value < 0.0) << 7).collect()
    }
}

/// `less_one`: the decoder's norm weights are stored minus one, as in Qwen3.5.
fn stored(spec: &TensorSpec, fp8: bool, less_one: bool) -> Vec<Tensor> {
    let name = spec.name.clone();
    let mut shape = spec.shape.clone();
    let inputs = if spec.role == Role::Experts { shape[2] } else { spec.elements() / shape[0] };
    let size = (2.0 / inputs as f32).sqrt();
    if spec.role == Role::Experts {
        shape.swap(1, 2);
    }
    if !(fp8 && spec.is_projection()) {
        let is_centred = less_one && name.contains("language_model") && !name.contains("linear_attn");
        let vector = [f32::from(name.ends_with("weight") && !is_centred), 0.2];
        return vec![Tensor { range: if shape.len() == 1 { vector } else { [0.0, size] }, name, dtype: "BF16", shape }];
    }
    let mut blocks = shape.clone();
    blocks.iter_mut().rev().take(2).for_each(|side| *side = side.div_ceil(FP8_BLOCK));
    vec![
        Tensor { name: format!("{name}_scale_inv"), dtype: "BF16", shape: blocks, range: [0.7 * size, 0.4 * size] },
        Tensor { name, dtype: "F8_E4M3", shape, range: [0.0, 1.0] },
    ]
}

/// Unless it is `random`, the shard is a hole in the disk, which reads as zeros.
pub(crate) fn write_model(folder: &Path, mut config: Value, fp8: bool, random: bool) -> Result<Model> {
    if fp8 {
        config["quantization_config"] = json!({"quant_method": "fp8", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]});
    }
    std::fs::write(folder.join("config.json"), config.to_string())?;
    let less_one = config["model_type"].as_str().is_some_and(|name| name.starts_with("qwen3_5"));
    let model = Model::describe(folder)?;
    let specs = model.schema().tensors.iter().filter(|spec| spec.role != Role::Alias);
    let mut header = Map::new();
    let mut placed = Vec::new();
    let mut end = 0;
    for tensor in specs.flat_map(|spec| stored(spec, fp8, less_one)) {
        let offsets = [end, end + tensor.bytes()];
        header.insert(
            tensor.name.clone(),
            json!({"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}),
        );
        placed.push((offsets[0], tensor));
        end = offsets[1];
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let file = File::create(folder.join("model.safetensors"))?;
    let start = 8 + header.len();
    file.write_all_at(&[&(header.len() as u64).to_le_bytes()[..], &header].concat(), 0)?;
    file.set_len((start + end) as u64)?;
    for (offset, tensor) in placed.iter().filter(|_| random) {
        file.write_all_at(&tensor.random_bytes(), (start + offset) as u64)?;
    }
    Ok(model)
}
