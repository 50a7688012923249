//! bitsandbytes' NF4. With double quantization the scales are themselves codes, with scales of their own.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;
use vlft_kernels::format::nf4;

use super::{Encoding, Pool, Quantizer, Reader, check_real, check_shape, check_type};
use crate::{Format, Layout, LogicalWeight, StoredTensor};

const STATE: &str = ".quant_state.bitsandbytes__";
const LARGEST_BLOCK: usize = 4096;

pub(super) struct Nf4;

/// Stored as the bytes of a tensor.
#[derive(Deserialize)]
struct State {
    shape: Vec<usize>,
    blocksize: usize,
    #[serde(default)]
    nested_blocksize: usize,
    #[serde(default)]
    nested_offset: f32,
}

pub(crate) struct Scales {
    state: State,
    levels: StoredTensor,
    absmax: StoredTensor,
    /// The levels and scales of `absmax`.
    nested: Option<[StoredTensor; 2]>,
}

pub(super) fn configure(settings: &Value) -> Result<Quantizer> {
    ensure!(settings["load_in_8bit"] != true, "vlft does not read bitsandbytes with load_in_8bit (LLM.int8)");
    super::config::check_setting("bitsandbytes", settings, "bnb_4bit_quant_type", &["nf4"])?;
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
            State { shape: vec![len], blocksize: blocksize.max(nf4::BLOCK), nested_blocksize, nested_offset: 0.0 }
        };

        let State { shape, blocksize, .. } = &state;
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
        nested.as_ref().map_or(std::slice::from_ref(&absmax), |nested| nested).iter().try_for_each(check_real)?;
        let tensors = [codes, absmax.clone(), levels.clone(), stored_state];
        Ok(Some(LogicalWeight {
            name: name.to_owned(),
            shape: shape.clone(),
            format: Format { packing: Some("bitsandbytes"), layout: Layout::Nf4 },
            tensors: tensors.into_iter().chain(nested.clone().into_iter().flatten()).collect(),
            encoding: Encoding::Nf4(Arc::new(Scales { state, levels, absmax, nested })),
        }))
    }
}

impl Scales {
    /// The kernels have the levels built in.
    pub(crate) fn check_levels(&self) -> Result<()> {
        let is_nf4 = nf4::LEVELS.iter().enumerate().all(|(at, &level)| self.levels.real(at) == level);
        ensure!(is_nf4, "{} does not hold NF4's levels; download the model again", self.levels.name);
        Ok(())
    }

    /// Of the `at`-th value.
    pub(crate) fn at(&self, at: usize) -> f32 {
        let block = at / self.state.blocksize;
        let Some([levels, scales]) = &self.nested else { return self.absmax.real(block) };
        let level = levels.real(self.absmax.bytes()[block].into());
        level * scales.real(block / self.state.nested_blocksize) + self.state.nested_offset
    }
}
