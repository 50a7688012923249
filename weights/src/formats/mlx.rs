//! MLX's affine quantization. The shapes give only the product of bits and group size, so both come from the config.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use serde_json::Value;
use vlft_kernels::format::affine::{Coding, Line};

use super::{Pool, Quantizer, Reader, check_bits, check_float, check_setting, check_shape, size, split_shape};
use crate::weight::{Encoding, Integers, copy_rows};
use crate::{Format, Layout, LogicalWeight, StoredTensor};

/// The config's `quantization`: the default settings, and an object under the name of each module that overrides them.
struct Mlx(Value);

struct Packed {
    codes: StoredTensor,
    scales: StoredTensor,
    biases: StoredTensor,
    words: usize,
    groups: usize,
}

pub(super) fn configure(settings: &Value) -> Result<Quantizer> {
    let mlx = Mlx(settings.clone());
    let (bits, group) = mlx.settings_of("mlx")?;
    Ok(Quantizer::of_integers("mlx", bits, Some(group), vec![Box::new(mlx)]))
}

impl Mlx {
    /// The bits and the group size.
    fn settings_of(&self, module: &str) -> Result<(usize, usize)> {
        let settings = Some(&self.0[module]).filter(|settings| settings.is_object()).unwrap_or(&self.0);
        check_setting(module, settings, "mode", &["affine"])?;
        let read =
            |key: &str| size(&settings[key]).or(size(&self.0[key])).with_context(|| format!("{module} has no {key}"));
        check_bits(module, read("bits")?)?;
        Ok((read("bits")?, read("group_size")?))
    }
}

impl Reader for Mlx {
    fn claim(&self, name: &str, pool: &mut Pool) -> Result<Option<LogicalWeight>> {
        let Some(module) = name.strip_suffix(".weight").filter(|_| pool.has(name, Dtype::U32)) else { return Ok(None) };
        let (bits, group) = self.settings_of(module)?;
        let mut require = |end: &str| pool.require(&format!("{module}.{end}"), name);
        let codes = require("weight")?;
        let scales = require("scales")?;
        let biases = require("biases")?;
        let (words, leading) = split_shape(&codes)?;
        let cols = words * 32 / bits;
        let groups = cols / group;
        ensure!(cols == groups * group, "{name} does not hold groups of {group} in {bits} bits, as the config says");
        for numbers in [&scales, &biases] {
            check_float(numbers)?;
            check_shape(numbers, &[leading, &[groups]].concat())?;
        }
        let coding = match (scales.dtype, biases.dtype) {
            (Dtype::BF16, Dtype::BF16) => Coding::Bf16Bias,
            (Dtype::F16, Dtype::F16) => Coding::F16Bias,
            _ => Coding::WideBias,
        };
        Ok(Some(LogicalWeight {
            name: name.to_owned(),
            shape: [leading, &[cols]].concat(),
            format: Format { packing: Some("mlx"), layout: Layout::Integers { bits, group, coding, shuffled: false } },
            tensors: [codes.clone(), scales.clone(), biases.clone()].into(),
            encoding: Encoding::Integers(Arc::new(Packed { codes, scales, biases, words, groups })),
        }))
    }
}

impl Integers for Packed {
    fn codes(&self, rows: Range<usize>, out: &mut [u8], pitch: usize) {
        copy_rows(&self.codes, 4 * self.words, rows, out, pitch);
    }

    fn line(&self, row: usize, group: usize) -> Line {
        let at = row * self.groups + group;
        Line { scale: self.scales.float(at), zero: 0.0, bias: self.biases.float(at) }
    }
}
