//! NVFP4, as compressed-tensors and ModelOpt name it, and ModelOpt's config.

use std::sync::Arc;

use anyhow::{Result, ensure};
use safetensors::Dtype;
use serde_json::Value;
use vlft_kernels::format::fp4;

use super::{Pool, Quantizer, Reader, check_float, check_setting, check_shape, check_type, fp8, split_shape};
use crate::weight::{Encoding, Nvfp4Scales};
use crate::{Format, Layout, LogicalWeight};

/// ModelOpt's other algorithms also smooth or rotate the activations, or pack integers.
const ALGORITHMS: [&str; 6] =
    ["NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MIXED_PRECISION"];

pub(super) struct Nvfp4;

pub(super) fn configure_modelopt(settings: &Value) -> Result<Quantizer> {
    // hf_quant_config.json has the same keys one level down.
    let settings = settings.get("quantization").unwrap_or(settings);
    let layers = settings["quantized_layers"].as_object().into_iter().flat_map(|layers| layers.values());
    let mut algorithms = Vec::new();
    for layer in layers.chain([settings]) {
        check_setting("modelopt", layer, "quant_algo", &ALGORITHMS)?;
        algorithms.extend(layer["quant_algo"].as_str().map(str::to_lowercase));
    }
    let used = ["nvfp4", "fp8"].into_iter().filter(|name| algorithms.iter().any(|algorithm| algorithm.contains(name)));
    let used: Vec<_> = used.collect();
    let layout = if used == ["fp8"] { fp8::layout(None) } else { Layout::Nvfp4 };
    let readers: Vec<Box<dyn Reader>> = vec![Box::new(Nvfp4), Box::new(fp8::Fp8 { blocks: vec![[128, 128]] })];
    Ok(Quantizer::new(format!("modelopt {}", used.join(" mixed with ")), layout, readers))
}

impl Reader for Nvfp4 {
    fn claim(&self, name: &str, pool: &mut Pool) -> Result<Option<LogicalWeight>> {
        let (stem, divides) = name.strip_suffix("_packed").map_or((name, false), |stem| (stem, true));
        let block_scales = format!("{stem}_scale");
        let global = if divides { "global_scale" } else { "scale_2" };
        if !(pool.has(name, Dtype::U8) && pool.has(&block_scales, Dtype::F8_E4M3)) {
            return Ok(None);
        }
        let codes = pool.require(name, name)?;
        let block_scales = pool.require(&block_scales, name)?;
        let global = pool.require(&format!("{stem}_{global}"), name)?;
        let (bytes, leading) = split_shape(&codes)?;
        let rows = leading[leading.len() - 1];
        let cols = 2 * bytes;
        ensure!(cols.is_multiple_of(fp4::BLOCK), "{name} has {cols} inputs, which is not a multiple of 16");
        check_type(&block_scales, &[Dtype::F8_E4M3])?;
        check_shape(&block_scales, &[leading, &[cols / fp4::BLOCK]].concat())?;
        check_float(&global)?;
        let matrices = codes.elements() / (rows * bytes);
        ensure!([1, matrices].contains(&global.elements()), "{} is not one number for each matrix", global.name);
        let packing = Some(if divides { "compressed-tensors" } else { "modelopt" });
        Ok(Some(LogicalWeight {
            name: stem.to_owned(),
            shape: [leading, &[cols]].concat(),
            format: Format { packing, layout: Layout::Nvfp4 },
            tensors: [codes, block_scales.clone(), global.clone()].into(),
            encoding: Encoding::Nvfp4(Arc::new(Nvfp4Scales { block_scales, global, divides, matrix_rows: rows })),
        }))
    }
}
