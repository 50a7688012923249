//! bitsandbytes' NF4, with or without double quantization.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use serde_json::Value;
use vlft_kernels::format::nf4;

use super::{Pool, Quantizer, Reader, check_float, check_setting, check_shape, check_type};
use crate::weight::{Encoding, Nf4Scales, Nf4State};
use crate::{Format, Layout, LogicalWeight};

const STATE: &str = ".quant_state.bitsandbytes__";
const LARGEST_BLOCK: usize = 4096;

pub(super) struct Nf4;

pub(super) fn configure(settings: &Value) -> Result<Quantizer> {
    ensure!(settings["load_in_8bit"] != true, "vlft does not read bitsandbytes with load_in_8bit (LLM.int8)");
    check_setting("bitsandbytes", settings, "bnb_4bit_quant_type", &["nf4"])?;
    let nested = if settings["bnb_4bit_use_double_quant"] == true { ", nested" } else { "" };
    Ok(Quantizer::new(format!("bitsandbytes nf4{nested}"), Layout::Nf4, vec![Box::new(Nf4)]))
}

impl Reader for Nf4 {
    fn claim(&self, marker: &str, pool: &mut Pool) -> Result<Option<LogicalWeight>> {
        let Some((name, kind)) = marker.split_once(STATE) else { return Ok(None) };
        ensure!(kind == "nf4", "{name} is bitsandbytes {kind}, which vlft does not read");
        let mut require = |end: &str| pool.require(&format!("{name}{end}"), marker);
        let codes = require("")?;
        let absmax = require(".absmax")?;
        let levels = require(".quant_map")?;
        let is_nested = absmax.dtype == Dtype::U8;
        let nested = if is_nested { Some([require(".nested_quant_map")?, require(".nested_absmax")?]) } else { None };
        let stored_state = pool.require(marker, name)?;
        let state = if stored_state.is_here() {
            serde_json::from_slice(stored_state.bytes()).with_context(|| format!("{marker} is damaged"))?
        } else {
            // Until the shard is downloaded, only the number of values is known.
            let len = 2 * codes.size();
            let blocks = absmax.elements();
            let nested_blocks = nested.as_ref().map_or(1, |[_, scales]| scales.elements());
            let [blocksize, nested_blocksize] = [(len, blocks), (blocks, nested_blocks)]
                .map(|(len, count)| len.div_ceil(count.max(1)).next_power_of_two());
            Nf4State { shape: vec![len], blocksize: blocksize.max(nf4::BLOCK), nested_blocksize, nested_offset: 0.0 }
        };

        let Nf4State { shape, blocksize, .. } = &state;
        let len = shape.iter().try_fold(1, |len: usize, &side| len.checked_mul(side)).unwrap_or(0);
        ensure!(len > 0 && len.div_ceil(2) == codes.size(), "{name} does not hold the {shape:?} values of {marker}");
        let is_readable = (nf4::BLOCK..=LARGEST_BLOCK).contains(blocksize) && blocksize.is_multiple_of(nf4::BLOCK);
        ensure!(is_readable, "{name} has blocks of {blocksize}, and vlft reads only multiples of 64");
        check_shape(&absmax, &[len.div_ceil(*blocksize)])?;
        check_shape(&levels, &[nf4::LEVELS.len()])?;
        check_type(&levels, &[Dtype::F32])?;
        if let Some([levels, scales]) = &nested {
            ensure!(state.nested_blocksize > 0, "{marker} has no nested_blocksize");
            check_shape(levels, &[256])?;
            check_shape(scales, &[absmax.elements().div_ceil(state.nested_blocksize)])?;
        }
        nested.as_ref().map_or(std::slice::from_ref(&absmax), |nested| nested).iter().try_for_each(check_float)?;
        let tensors = [codes, absmax.clone(), levels.clone(), stored_state];
        Ok(Some(LogicalWeight {
            name: name.to_owned(),
            shape: shape.clone(),
            format: Format { packing: Some("bitsandbytes"), layout: Layout::Nf4 },
            tensors: tensors.into_iter().chain(nested.clone().into_iter().flatten()).collect(),
            encoding: Encoding::Nf4(Arc::new(Nf4Scales { state, levels, absmax, nested })),
        }))
    }
}
