//! FP8 e4m3 with a scale for each block, row or matrix: transformers' "fp8", compressed-tensors and ModelOpt.

use std::sync::Arc;

use anyhow::{Context, Result};
use safetensors::Dtype;
use serde_json::Value;

use super::{Pool, Quantizer, Reader, check_float, check_setting, size, split_shape};
use crate::weight::{Encoding, Fp8Scales};
use crate::{Format, Layout, LogicalWeight};

#[derive(Default)]
pub(super) struct Fp8 {
    /// The block shapes that the config names, as [rows, columns].
    pub(super) blocks: Vec<[usize; 2]>,
}

pub(super) fn configure(settings: &Value) -> Result<Quantizer> {
    check_setting("fp8", settings, "fmt", &["e4m3"])?;
    let block = block(&settings["weight_block_size"]);
    let description = block.map_or("fp8".into(), |[rows, cols]| format!("fp8, blocks of {rows} x {cols}"));
    let reader = Fp8 { blocks: block.into_iter().collect() };
    Ok(Quantizer::new(description, layout(block), vec![Box::new(reader)]))
}

pub(super) fn block(value: &Value) -> Option<[usize; 2]> {
    Some([size(&value[0])?, size(&value[1])?])
}

pub(super) fn layout(block: Option<[usize; 2]>) -> Layout {
    Layout::Fp8 { block: block.unwrap_or([1, usize::MAX]) }
}

impl Reader for Fp8 {
    fn claim(&self, name: &str, pool: &mut Pool) -> Result<Option<LogicalWeight>> {
        // NVFP4's scales have this type too.
        if name.ends_with("_scale") || !pool.has(name, Dtype::F8_E4M3) {
            return Ok(None);
        }
        let codes = pool.require(name, name)?;
        let values = pool.take(&format!("{name}_scale_inv")).or_else(|| pool.take(&format!("{name}_scale")));
        let values = values.with_context(|| format!("{name} is FP8 but has no {name}_scale_inv or {name}_scale"))?;
        check_float(&values)?;
        let (cols, leading) = split_shape(&codes)?;
        let stacked = &leading[..leading.len() - 1];
        let rows = leading[leading.len() - 1];

        let fits = |block: &[usize; 2]| {
            let counts = [stacked, &[rows.div_ceil(block[0]), cols.div_ceil(block[1])]].concat();
            let without_ones = |shape: &[usize]| shape.iter().copied().filter(|&len| len != 1).collect::<Vec<_>>();
            // Producers leave out dimensions of one, or add some.
            let is_reshaped =
                counts.len() != values.shape.len() && without_ones(&counts) == without_ones(&values.shape);
            counts == values.shape || is_reshaped || values.elements() == 1 && *block == [rows, cols]
        };
        let block = self.blocks.iter().copied().chain([[rows, cols], [1, cols]]).find(fits).with_context(|| {
            format!(
                "{} has the shape {:?}, which fits {name} neither by row nor in the config's blocks {:?}",
                values.name, values.shape, self.blocks
            )
        })?;
        Ok(Some(LogicalWeight {
            name: name.to_owned(),
            shape: codes.shape.clone(),
            format: Format { packing: None, layout: Layout::Fp8 { block } },
            tensors: [codes, values.clone()].into(),
            encoding: Encoding::Fp8(Arc::new(Fp8Scales { values, block, matrix_shape: [rows, cols] })),
        }))
    }
}
