//! A folder's weights by name, whatever model they belong to.

mod fault;
pub(crate) mod index;
mod matching;
mod repair;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::display::first_few;
use crate::files::MODEL_CONFIG;
use crate::formats::{self, Pool, Quantizer};
use crate::tensors::{Bytes, SafetensorsFile, StoredTensor};
use crate::weight::{Encoding, LogicalWeight};
use crate::{Schema, TensorSpec};
pub use fault::Fault;
use fault::Repair;
pub(crate) use fault::{refuse_fatal, warn};
use index::{Contents, OpenShard};
pub(crate) use matching::{Entry, Matching};

/// Suffixes of the tensors with which a server quantizes activations and its KV cache. Training does not use them.
const ACTIVATION_SCALES: [&str; 12] = [
    ".input_scale",
    ".input_zero_point",
    ".input_global_scale",
    ".activation_scale",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
    ".k_zero_point",
    ".v_zero_point",
];

#[derive(Default)]
#[non_exhaustive]
pub struct Catalog {
    pub folder: PathBuf,
    /// File names.
    pub shards: Vec<String>,
    /// By [`LogicalWeight::name`].
    pub weights: BTreeMap<String, LogicalWeight>,
    /// These are valid only while the weights stay quantized as they are.
    pub activation_scales: Vec<StoredTensor>,
    /// Tensors that are not weights, such as position ids.
    pub others: Vec<StoredTensor>,
    pub faults: Vec<Fault>,
}

impl Catalog {
    /// Reads the headers, and checks them against `schema`, if given. A fatal fault is an error, and any other a
    /// warning.
    pub fn open(folder: &Path, schema: Option<&Schema>) -> Result<Self> {
        let catalog = Self::survey(folder);
        let faults = catalog.faults_against(schema);
        refuse_fatal(&faults)?;
        warn(&faults);
        Ok(Self { faults, ..catalog })
    }

    /// A catalog with only the names and shapes of `schema`, for a model whose shards are not on the disk.
    pub fn outline(folder: &Path, schema: &Schema) -> Self {
        let weights = schema.tensors.iter().filter(|spec| spec.parameters() > 0).map(|spec| {
            let TensorSpec { name, shape, .. } = spec.clone();
            let bytes = Bytes::Owned(Default::default(), 0);
            (name.clone(), formats::plain(StoredTensor { name, dtype: Dtype::BF16, shape, shard: "".into(), bytes }))
        });
        Self { folder: folder.to_owned(), weights: weights.collect(), ..Self::default() }
    }

    /// Like [`Catalog::open`], but never fails: whatever cannot be read is listed in `faults`.
    pub fn survey(folder: &Path) -> Self {
        Self::survey_with(folder, &SafetensorsFile::open)
    }

    /// The faults of a folder without any shard. Missing shards count only if an index or other weight files show that
    /// the folder is meant to have weights.
    pub fn faults_without_shards(folder: &Path) -> Vec<Fault> {
        let is_other_weights = |path: &PathBuf| {
            let is_pickle = path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("pytorch_model"));
            is_pickle || path.extension().is_some_and(|end| ["gguf", "safetensors"].iter().any(|known| end == *known))
        };
        let expects_weights = folder.join(index::INDEX).exists()
            || folder.read_dir().into_iter().flatten().flatten().any(|entry| is_other_weights(&entry.path()));
        let faults = Self::survey(folder).faults.into_iter();
        faults.filter(|fault| expects_weights || fault.kind != index::MISSING_SHARD).collect()
    }

    pub(crate) fn survey_with(folder: &Path, open: OpenShard) -> Self {
        let Contents { shards, tensors, faults, is_complete } = index::read_shards(folder, open);
        let mut catalog = Self { folder: folder.to_owned(), shards: Vec::from_iter(shards), faults, ..Self::default() };
        let is_plain = is_complete && tensors.values().all(is_unquantized);
        let ignore_config = |error| is_plain.then(|| Quantizer::ignoring_config(folder)).flatten().ok_or(error);
        // A missing shard or an unknown format would explain any fault of the weights, so none is reported beside them.
        match Quantizer::read(folder).or_else(ignore_config) {
            Ok(quantizer) => {
                let fault = catalog.add_tensors(tensors, &quantizer);
                catalog.faults.extend(fault.filter(|_| is_complete));
            }
            Err(error) => {
                catalog.add_tensors(tensors, &Quantizer::default());
                catalog.faults.push(Fault::fatal("unknown format", error));
            }
        }
        catalog
    }

    /// Sorts the tensors into weights, activation scales and others. Returns any conflict with the config's format.
    fn add_tensors(&mut self, tensors: BTreeMap<String, StoredTensor>, quantizer: &Quantizer) -> Option<Fault> {
        let names = Vec::from_iter(tensors.keys().cloned());
        let mut pool = Pool(tensors);
        let mut weights = Vec::new();
        let mut unusable = Vec::new();
        for name in &names {
            match quantizer.claim(name, &mut pool) {
                Ok(weight) => weights.extend(weight),
                Err(error) => unusable.push(format!("{error:#}")),
            }
        }
        let is_quantized = !(weights.is_empty() && unusable.is_empty());
        let described = quantizer.description.as_deref();
        let mut unclaimed = Vec::new();
        for tensor in pool.0.into_values() {
            if (is_quantized || described.is_some()) && is_activation_scale(&tensor) {
                self.activation_scales.push(tensor);
            } else if formats::is_part_of_quantized(&tensor) {
                unclaimed.push(format!("{} ({:?})", tensor.name, tensor.dtype));
                self.others.push(tensor);
            } else if tensor.is_float() {
                weights.push(formats::plain(tensor));
            } else {
                self.others.push(tensor);
            }
        }
        for weight in weights {
            if let Some(earlier) = self.weights.insert(weight.name.clone(), weight) {
                unusable.push(format!("{} is stored in two formats", earlier.name));
            }
        }

        let config = self.folder.join(MODEL_CONFIG).display().to_string();
        let problem = if !unusable.is_empty() {
            format!("{}: {}", self.folder.display(), first_few(&unusable))
        } else if !unclaimed.is_empty() {
            let described = described.unwrap_or("nothing of quantization");
            format!("{config} says {described}, which leaves no place for {}", first_few(&unclaimed))
        } else {
            let described = described.filter(|_| !is_quantized && self.activation_scales.is_empty())?;
            let message = format!(
                "{config}: its quantization_config says {described}, but no tensor is quantized, so the tensors are \
                 trusted"
            );
            let repair = Repair { drops_quantization_config: true, ..Repair::default() };
            return Some(Fault::repairable("false quantization_config", message, repair));
        };
        Some(Fault::fatal("unusable weight", format!("{problem}; download or quantize the model again")))
    }

    /// Every stored tensor.
    pub fn tensors(&self) -> impl Iterator<Item = &StoredTensor> {
        let of_weights = self.weights.values().flat_map(|weight| weight.tensors.iter());
        of_weights.chain(&self.activation_scales).chain(&self.others)
    }

    pub fn packaging(&self) -> Packaging {
        Packaging::of(self.weights.values())
    }

    /// The catalog's faults, and its mismatch with `schema`, if given.
    pub fn faults_against(&self, schema: Option<&Schema>) -> Vec<Fault> {
        let if_complete = self.faults_if_complete();
        // A fault that cannot be repaired would be reported a second time, as missing tensors.
        let Some(schema) = schema.filter(|_| if_complete.iter().all(Fault::is_repairable)) else {
            return self.faults.clone();
        };
        let mismatch = Matching::new(self, schema, &BTreeMap::new()).fault(self, schema);
        let other_faults = if mismatch.iter().all(Fault::is_repairable) { if_complete } else { self.faults.clone() };
        other_faults.into_iter().chain(mismatch).collect()
    }

    /// The faults, on the assumption that no needed tensor is lost. The caller must check that against a schema.
    pub(crate) fn faults_if_complete(&self) -> Vec<Fault> {
        self.faults.iter().map(|fault| fault.if_complete.as_deref().unwrap_or(fault).clone()).collect()
    }
}

fn is_activation_scale(tensor: &StoredTensor) -> bool {
    ACTIVATION_SCALES.iter().any(|suffix| tensor.name.ends_with(suffix))
}

/// Whether a tensor can be no part of a quantized weight, in a known format or not. HQQ's codes, `W_q`, may be floats.
fn is_unquantized(tensor: &StoredTensor) -> bool {
    let is_marked = is_activation_scale(tensor) || tensor.name.ends_with(".W_q");
    (tensor.is_float() || tensor.name.ends_with("position_ids")) && !is_marked && !formats::is_part_of_quantized(tensor)
}

/// What tells one release of a model from another: how it is quantized, and for which framework.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Packaging {
    /// The formats of the quantized weights, such as "awq int4".
    pub formats: BTreeSet<String>,
    /// The release has MLX's quantization, convolutions or stacks of experts, which no other framework reads.
    pub for_mlx: bool,
}

impl Packaging {
    pub(crate) fn of<'a>(weights: impl Iterator<Item = &'a LogicalWeight>) -> Self {
        let mut packaging = Self::default();
        for LogicalWeight { name, format, encoding, .. } in weights {
            packaging.formats.extend(format.layout.is_quantized().then(|| format.to_string()));
            packaging.for_mlx |= format.packing == Some("mlx")
                || matches!(encoding, Encoding::ChannelsLast)
                || [".switch_mlp.", ".switch_glu."].iter().any(|stack| name.contains(stack));
        }
        packaging
    }
}

impl fmt::Display for Packaging {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.formats.is_empty() {
            return f.write_str("unquantized weights");
        }
        write!(f, "weights in {}", Vec::from_iter(self.formats.iter().map(String::as_str)).join(" and "))
    }
}
