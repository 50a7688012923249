//! GPTQ and AWQ, and AutoRound, which writes either. Both store the transpose, in words of 32 bits.
//!
//! GPTQ packs `qweight` along the inputs and AWQ along the outputs. Both pack `qzeros` along the outputs. A layer's
//! bits, groups and packing are read from its shapes, so of the configs' overrides for single layers only `sym` counts.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use serde_json::Value;
use vlft_kernels::format::affine::Line;
use vlft_kernels::format::code;

use super::{Pool, Quantizer, Reader, check_setting, size};
use super::{check_bits, check_float, check_shape, check_type, group_size, zero_point_coding};
use crate::weight::{Encoding, Integers};
use crate::{Format, Layout, LogicalWeight, StoredTensor};

struct Qweight {
    group: Option<usize>,
    /// Version 1 of GPTQ's format stores each zero point minus one.
    is_gptq_v1: bool,
    /// The columns were quantized in activation order, so each needs its group from `g_idx`.
    has_desc_act: bool,
    /// None, unless the config's `sym` is the same for all layers.
    is_symmetric: Option<bool>,
}

struct Packed {
    codes: StoredTensor,
    zeros: StoredTensor,
    scales: StoredTensor,
    group_index: Option<StoredTensor>,
    bits: usize,
    outputs: usize,
    is_awq: bool,
    zero_offset: u8,
    /// A symmetric layer's zero point is the midpoint, whatever is stored. Unless the config says, the first read
    /// decides.
    is_symmetric: OnceLock<bool>,
}

pub(super) fn configure_gptq(settings: &Value) -> Result<Quantizer> {
    ensure!(settings["is_marlin_format"] != true, "vlft does not read gptq with is_marlin_format");
    let keys = ["checkpoint_format", "format"];
    keys.iter().try_for_each(|key| check_setting("gptq", settings, key, &["gptq", "gptq_v2"]))?;
    ensure!(settings["rotation"].is_null(), "vlft does not read gptq with a rotation");
    let is_v2 =
        keys.iter().find_map(|key| settings[key].as_str()).is_some_and(|format| format.eq_ignore_ascii_case("gptq_v2"));
    quantizer("gptq", settings, !is_v2)
}

pub(super) fn configure_awq(settings: &Value) -> Result<Quantizer> {
    ["version", "format"].iter().try_for_each(|key| check_setting("awq", settings, key, &["gemm"]))?;
    check_setting("awq", settings, "backend", &["autoawq", "auto"])?;
    quantizer("awq", settings, false)
}

pub(super) fn configure_auto_round(settings: &Value) -> Result<Quantizer> {
    check_setting("auto-round", settings, "data_type", &["int", "int_sym", "int_asym"])?;
    for key in ["rotation_config", "hadamard_config"] {
        ensure!(settings[key].is_null(), "vlft does not read auto-round with a {key}");
    }
    // Early versions of AutoRound call the packing `backend`.
    let packing = ["packing_format", "backend"].iter().find_map(|key| settings[key].as_str());
    let packing = packing.unwrap_or("auto_round:auto_gptq");
    let is_other = ["marlin", "mlx", "gguf", "llm_compressor"].iter().any(|name| packing.contains(name));
    ensure!(!is_other, "vlft does not read auto-round with the packing {packing:?}");
    quantizer("auto-round", settings, packing == "auto" || packing.contains("gptq") && !packing.contains("gptqmodel"))
}

fn quantizer(name: &str, settings: &Value, is_gptq_v1: bool) -> Result<Quantizer> {
    let bits = size(&settings["bits"]).unwrap_or(4);
    let group = size(&settings["group_size"]);
    check_bits(name, bits)?;
    let has_desc_act = settings["desc_act"] == true && settings["static_groups"] != true;
    let sym_settings = sym_settings(settings);
    let is_symmetric =
        settings["sym"].as_bool().filter(|general| sym_settings.iter().all(|symmetric| symmetric == general));
    let reader = Qweight { group, is_gptq_v1, has_desc_act, is_symmetric };
    Ok(Quantizer::of_integers(name, bits, group, vec![Box::new(reader)]))
}

/// Every `sym` in the config: the general one, and those of single layers.
fn sym_settings(settings: &Value) -> Vec<bool> {
    let within = settings.as_object().into_iter().flat_map(|keys| keys.values()).flat_map(sym_settings);
    within.chain(settings["sym"].as_bool()).collect()
}

impl Reader for Qweight {
    fn claim(&self, name: &str, pool: &mut Pool) -> Result<Option<LogicalWeight>> {
        let Some(module) = name.strip_suffix(".qweight") else { return Ok(None) };
        let mut require = |end: &str| pool.require(&format!("{module}.{end}"), name);
        let codes = require("qweight")?;
        let zeros = require("qzeros")?;
        let scales = require("scales")?;
        let group_index = pool.take(&format!("{module}.g_idx"));
        [&codes, &zeros].into_iter().chain(&group_index).try_for_each(|words| check_type(words, &[Dtype::I32]))?;
        check_float(&scales)?;
        let (&[height @ 1..=usize::MAX, width], &[_, zero_words], &[groups, outputs @ 1..=usize::MAX]) =
            (&codes.shape[..], &zeros.shape[..], &scales.shape[..])
        else {
            bail!("{name}, its qzeros and its scales are not all matrices")
        };
        let bits = zero_words * 32 / outputs;
        let is_awq = width != outputs;
        check_bits(name, bits)?;
        ensure!(outputs.is_multiple_of(32 / bits), "{name} has {outputs} outputs, which do not fill its qzeros");
        check_shape(&zeros, &[groups, outputs * bits / 32])?;
        if is_awq {
            ensure!(bits == 4, "{name} is AWQ in {bits} bits, and vlft reads only 4");
            check_shape(&codes, &[height, outputs / 8])?;
        }
        let inputs = if is_awq { height } else { height * 32 / bits };
        let group = group_size(inputs, groups, self.group.as_slice())
            .with_context(|| format!("{} has {groups} groups, which do not fit {inputs} inputs", scales.name))?;
        group_index.iter().try_for_each(|index| check_shape(index, &[inputs]))?;
        let needs_index = self.has_desc_act && groups > 1 && !is_awq;
        ensure!(group_index.is_some() || !needs_index, "{name} has no {module}.g_idx, which desc_act needs");

        let layout =
            Layout::Integers { bits, group, coding: zero_point_coding(&scales), shuffled: group_index.is_some() };
        let zero_offset = u8::from(self.is_gptq_v1 && !is_awq);
        let is_symmetric =
            if is_awq { Some(false) } else { self.is_symmetric }.map_or_else(OnceLock::new, OnceLock::from);
        let tensors = [&codes, &zeros, &scales].into_iter().chain(&group_index).cloned().collect();
        let packed = Packed { codes, zeros, scales, group_index, bits, outputs, is_awq, zero_offset, is_symmetric };
        Ok(Some(LogicalWeight {
            name: format!("{module}.weight"),
            shape: vec![outputs, inputs],
            format: Format { packing: Some(if is_awq { "awq" } else { "gptq" }), layout },
            tensors,
            encoding: Encoding::Integers(Arc::new(packed)),
        }))
    }
}

impl Packed {
    fn zero_point(&self, index: usize) -> u8 {
        let stored = |index| code(self.zeros.bytes(), self.bits, index);
        let midpoint = 1 << (self.bits - 1);
        let is_symmetric = self.is_symmetric.get_or_init(|| {
            let count = self.zeros.bytes().len() * 8 / self.bits;
            [midpoint - 1, midpoint].into_iter().any(|zero| (0..count).all(|index| stored(index) == zero))
        });
        // Version 1 stores a zero point of 0 as the largest code, so adding the one must wrap around.
        if *is_symmetric { midpoint } else { stored(index).wrapping_add(self.zero_offset) & u8::MAX >> (8 - self.bits) }
    }

    /// An output's position in a packed row. From the lowest, AWQ's nibbles hold the outputs 0, 2, 4, 6, 1, 3, 5, 7.
    fn packed_position(&self, output: usize) -> usize {
        if self.is_awq { output / 8 * 8 + output % 2 * 4 + output % 8 / 2 } else { output }
    }
}

impl Integers for Packed {
    fn codes(&self, rows: Range<usize>, out: &mut [u8], pitch: usize) {
        let stored_rows = self.codes.bytes().chunks_exact(4 * self.codes.shape[1]);
        if !self.is_awq {
            for (at, words) in stored_rows.enumerate() {
                for (out, word) in out.chunks_exact_mut(pitch).zip(&words.as_chunks::<4>().0[rows.clone()]) {
                    out[4 * at..][..4].copy_from_slice(word);
                }
            }
            return;
        }
        // The codes of eight inputs make one word of an output's row.
        for (at, inputs) in stored_rows.collect::<Vec<_>>().chunks(8).enumerate() {
            for (out, row) in out.chunks_exact_mut(pitch).zip(rows.clone()) {
                let position = self.packed_position(row);
                let word = inputs.iter().rev().fold(0, |word, codes| word << 4 | u32::from(code(codes, 4, position)));
                out[4 * at..][..4].copy_from_slice(&word.to_le_bytes());
            }
        }
    }

    fn line(&self, row: usize, group: usize) -> Line {
        let zero = self.zero_point(group * self.outputs + self.packed_position(row));
        Line::through(f32::from(zero), self.scales.float(group * self.outputs + row))
    }

    fn group_index(&self) -> Option<&StoredTensor> {
        self.group_index.as_ref()
    }
}
