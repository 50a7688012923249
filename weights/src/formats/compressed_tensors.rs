//! compressed-tensors, which llm-compressor writes: its config, and its packed integers.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use serde_json::Value;
use vlft_kernels::format::affine::Line;
use vlft_kernels::format::code;

use super::{Pool, Quantizer, Reader, check_setting, fp8, nvfp4, size};
use super::{check_bits, check_float, check_shape, check_type, group_size, split_shape, zero_point_coding};
use crate::weight::{Encoding, Integers, copy_rows};
use crate::{Format, Layout, LogicalWeight, StoredTensor};

const NAME: &str = "compressed-tensors";
const FORMATS: [&str; 6] =
    ["pack-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision", "dense"];

/// The config's integer schemes.
struct PackQuantized(Vec<Scheme>);

#[derive(Clone, Copy)]
struct Scheme {
    bits: usize,
    /// The columns that share a scale. None for a whole row.
    group: Option<usize>,
    is_symmetric: bool,
}

struct Packed {
    codes: StoredTensor,
    scales: StoredTensor,
    /// Packed along the rows. Without them the zero point is the middle code.
    zeros: Option<StoredTensor>,
    group_index: Option<StoredTensor>,
    bits: usize,
    matrix_rows: usize,
    groups: usize,
}

pub(super) fn configure(settings: &Value) -> Result<Quantizer> {
    check_setting(NAME, settings, "format", &FORMATS)?;
    check_setting("sparse compressed-tensors", &settings["sparsity_config"], "format", &["dense"])?;
    let transforms = settings["transform_config"]["config_groups"].as_object().into_iter().flat_map(|all| all.values());
    // A transform of the weights alone is already folded into them. Any other would have to run on activations.
    for applied in transforms.flat_map(|transform| transform["apply"].as_array().into_iter().flatten()) {
        check_setting("a transform_config", applied, "location", &["weight_input", "weight_output"])?;
    }
    let mut integers = Vec::new();
    let mut blocks = Vec::new();
    let mut has_fp4 = false;
    for scheme in settings["config_groups"].as_object().into_iter().flat_map(|groups| groups.values()) {
        check_setting(NAME, scheme, "format", &FORMATS)?;
        let weights = &scheme["weights"];
        let group = size(&weights["group_size"]);
        match (size(&weights["num_bits"]), weights["type"] == "float") {
            (None, _) => {}
            (Some(4), true) => has_fp4 = true,
            (Some(_), true) => blocks.extend(fp8::block(&weights["block_structure"]).or(group.map(|group| [1, group]))),
            (Some(bits), false) => {
                check_bits(NAME, bits)?;
                integers.push(Scheme { bits, group, is_symmetric: weights["symmetric"] != false });
            }
        }
    }
    let narrowest = integers.iter().min_by_key(|scheme| scheme.bits).copied();
    let block = blocks.first().copied();
    let readers: Vec<Box<dyn Reader>> =
        vec![Box::new(PackQuantized(integers)), Box::new(nvfp4::Nvfp4), Box::new(fp8::Fp8 { blocks })];
    Ok(match narrowest {
        _ if has_fp4 => Quantizer::new(format!("{NAME} nvfp4"), Layout::Nvfp4, readers),
        Some(Scheme { bits, group, .. }) => Quantizer::of_integers(NAME, bits, group, readers),
        None => Quantizer::new(format!("{NAME} fp8"), fp8::layout(block), readers),
    })
}

impl PackQuantized {
    /// The bits of a code and the number of columns, for rows of `words` 32-bit words. The last word may be partly
    /// empty, so the `shape` tensor decides if it can be read, and else the first scheme that fits.
    fn bits_and_cols(&self, words: usize, groups: usize, shape: Option<&StoredTensor>) -> Option<(usize, usize)> {
        if let Some(shape) = shape.filter(|shape| shape.is_here()) {
            let cols = u32::try_from(shape.integer(shape.elements() - 1)).ok()? as usize;
            return [4, 8].into_iter().find(|bits| (cols * bits).div_ceil(32) == words).map(|bits| (bits, cols));
        }
        self.0.iter().find_map(|&Scheme { bits, group, .. }| {
            let cols = words * 32 / bits;
            (cols.div_ceil(group.unwrap_or(cols)) == groups).then_some((bits, cols))
        })
    }
}

impl Reader for PackQuantized {
    fn claim(&self, name: &str, pool: &mut Pool) -> Result<Option<LogicalWeight>> {
        let Some(stem) = name.strip_suffix("_packed").filter(|_| pool.has(name, Dtype::I32)) else { return Ok(None) };
        let codes = pool.require(name, name)?;
        let scales = pool.require(&format!("{stem}_scale"), name)?;
        let [shape, zeros, group_index] =
            ["shape", "zero_point", "g_idx"].map(|end| pool.take(&format!("{stem}_{end}")));
        check_float(&scales)?;
        let (words, leading) = split_shape(&codes)?;
        let (groups, _) = split_shape(&scales)?;
        check_shape(&scales, &[leading, &[groups]].concat())?;
        shape.iter().try_for_each(|shape| check_shape(shape, &[codes.shape.len()]))?;
        shape.iter().chain(&group_index).try_for_each(|index| check_type(index, &[Dtype::I32, Dtype::I64]))?;
        let unfit = || format!("{name}, its scales and its shape fit neither 4 nor 8 bits");
        let (bits, cols) = self.bits_and_cols(words, groups, shape.as_ref()).with_context(unfit)?;
        let announced: Vec<_> = self.0.iter().filter_map(|scheme| scheme.group).collect();
        let group = group_size(cols, groups, &announced).with_context(unfit)?;
        let matrix_rows = leading[leading.len() - 1];
        let may_be_symmetric = self.0.iter().any(|scheme| scheme.bits == bits && scheme.is_symmetric);
        ensure!(
            zeros.is_some() || may_be_symmetric,
            "{name} has no {stem}_zero_point, and the config no symmetric int{bits}"
        );
        if let Some(zeros) = &zeros {
            check_type(zeros, &[Dtype::I32])?;
            check_shape(
                zeros,
                &[&leading[..leading.len() - 1], &[(matrix_rows * bits).div_ceil(32), groups]].concat(),
            )?;
        }
        ensure!(group_index.as_ref().is_none_or(|index| index.shape == [cols]), "{stem}_g_idx is not {cols} long");

        let layout =
            Layout::Integers { bits, group, coding: zero_point_coding(&scales), shuffled: group_index.is_some() };
        let unpacked_shape = [leading, &[cols]].concat();
        let tensors = [&codes, &scales].into_iter().chain(&shape).chain(&zeros).chain(&group_index).cloned().collect();
        let packed = Packed { codes, scales, zeros, group_index, bits, matrix_rows, groups };
        Ok(Some(LogicalWeight {
            name: stem.to_owned(),
            shape: unpacked_shape,
            format: Format { packing: Some(NAME), layout },
            tensors,
            encoding: Encoding::Integers(Arc::new(packed)),
        }))
    }
}

impl Integers for Packed {
    fn codes(&self, rows: Range<usize>, out: &mut [u8], pitch: usize) {
        copy_rows(&self.codes, 4 * self.codes.shape[self.codes.shape.len() - 1], rows, out, pitch);
    }

    fn line(&self, row: usize, group: usize) -> Line {
        let zero = self.zeros.as_ref().map_or(1 << (self.bits - 1), |zeros| {
            let per_word = 32 / self.bits;
            let matrix = row / self.matrix_rows;
            let row = row % self.matrix_rows;
            let word = (matrix * self.matrix_rows.div_ceil(per_word) + row / per_word) * self.groups + group;
            code(zeros.bytes(), self.bits, word * per_word + row % per_word)
        });
        Line::through(zero.into(), self.scales.float(row * self.groups + group))
    }

    fn group_index(&self) -> Option<&StoredTensor> {
        self.group_index.as_ref()
    }
}
