//! A folder's weights by name, whatever model they belong to.

pub(crate) mod fault;
pub(crate) mod index;
pub(crate) mod matching;
mod repair;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use safetensors::Dtype;

use crate::formats::{self, Pool, Quantizer};
use crate::schema::some_of;
use crate::tensors::Bytes;
use crate::{LogicalWeight, Packaging, Schema, StoredTensor, tensors};
use fault::{Fault, Repair};
use index::{Contents, ReadShard};

/// Ends of the names of what a server needs to quantize activations and its cache. Training keeps both as they are.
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

#[non_exhaustive]
pub struct Catalog {
    pub folder: PathBuf,
    /// The files' names.
    pub shards: Vec<String>,
    /// By [`LogicalWeight::name`].
    pub weights: BTreeMap<String, LogicalWeight>,
    /// They fit the weights only as they are now quantized.
    pub activation_scales: Vec<StoredTensor>,
    /// Tensors that are no weights, such as position ids.
    pub others: Vec<StoredTensor>,
    pub faults: Vec<Fault>,
}

impl Catalog {
    /// Reads the headers, and holds them against any `schema`. A fatal fault is an error, and any other a warning.
    pub fn open(folder: &Path, schema: Option<&Schema>) -> Result<Self> {
        let catalog = Self::survey(folder);
        let faults = catalog.faults_against(schema);
        fault::refuse_fatal(&faults)?;
        fault::warn(&faults);
        Ok(Self { faults, ..catalog })
    }

    /// The names and shapes of a model whose shards are not at hand. It has no values.
    pub fn outline(folder: &Path, schema: &Schema) -> Self {
        let weights = schema.tensors.iter().filter(|spec| spec.parameters() > 0).map(|spec| {
            let name = spec.name.clone();
            let shape = spec.shape.clone();
            let bytes = Bytes::Owned(Default::default(), 0);
            let tensor = StoredTensor { name, dtype: Dtype::BF16, shape, shard: "".into(), bytes };
            (spec.name.clone(), formats::plain(tensor))
        });
        let folder = folder.to_owned();
        let weights = weights.collect();
        Self { folder, shards: vec![], weights, activation_scales: vec![], others: vec![], faults: vec![] }
    }

    /// Reads what can be read, and lists what cannot.
    pub fn survey(folder: &Path) -> Self {
        Self::survey_with(folder, &tensors::open)
    }

    /// For a folder without any shard. A model's small files alone are no fault.
    pub fn faults_without_shards(folder: &Path) -> Vec<Fault> {
        let is_other_weights = |path: &PathBuf| {
            let is_pickle = path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("pytorch_model"));
            is_pickle || path.extension().is_some_and(|end| ["gguf", "safetensors"].iter().any(|known| end == *known))
        };
        let is_begun = folder.join(index::INDEX).exists()
            || folder.read_dir().into_iter().flatten().flatten().any(|entry| is_other_weights(&entry.path()));
        let faults = Self::survey(folder).faults.into_iter();
        faults.filter(|fault| is_begun || fault.kind != index::MISSING_SHARD).collect()
    }

    pub(crate) fn survey_with(folder: &Path, read: ReadShard) -> Self {
        let Contents { shards, tensors, mut faults, is_whole } = index::gather(folder, read);
        let is_plain = is_whole && tensors.values().all(shows_no_quantization);
        let unused = |error| is_plain.then(|| Quantizer::in_name_only(folder)).flatten().ok_or(error);
        let (quantizer, is_known) = match Quantizer::read(folder).or_else(unused) {
            Ok(quantizer) => (quantizer, true),
            Err(error) => {
                faults.push(Fault::fatal("unknown format", error));
                (Quantizer::default(), false)
            }
        };
        let names = tensors.keys().cloned().collect::<Vec<_>>();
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
        let mut activation_scales = Vec::new();
        let mut others = Vec::new();
        let mut strays = Vec::new();
        for tensor in pool.0.into_values() {
            if (is_quantized || quantizer.description.is_some())
                && ACTIVATION_SCALES.iter().any(|end| tensor.name.ends_with(end))
            {
                activation_scales.push(tensor);
            } else if formats::is_part_of_quantized(&tensor) {
                strays.push(format!("{} ({:?})", tensor.name, tensor.dtype));
                others.push(tensor);
            } else if tensor.is_real() {
                weights.push(formats::plain(tensor));
            } else {
                others.push(tensor);
            }
        }
        let mut by_name = BTreeMap::new();
        for weight in weights {
            if let Some(twin) = by_name.insert(weight.name.clone(), weight) {
                unusable.push(format!("{} is stored in two formats", twin.name));
            }
        }

        // A missing shard or an unknown format would explain any of these.
        if is_whole && is_known {
            let has_quantized = is_quantized || !activation_scales.is_empty();
            faults.extend(format_fault(folder, &quantizer, &unusable, &strays, has_quantized));
        }
        let folder = folder.to_owned();
        let shards = shards.into_iter().collect();
        Self { folder, shards, weights: by_name, activation_scales, others, faults }
    }

    /// Every stored tensor.
    pub fn tensors(&self) -> impl Iterator<Item = &StoredTensor> {
        let of_weights = self.weights.values().flat_map(|weight| weight.tensors.iter());
        of_weights.chain(&self.activation_scales).chain(&self.others)
    }

    pub fn packaging(&self) -> Packaging {
        Packaging::of(self.weights.values())
    }

    /// Its own faults, and its mismatch with any `schema`.
    pub fn faults_against(&self, schema: Option<&Schema>) -> Vec<Fault> {
        let if_whole = self.faults_if_whole();
        // A fault that cannot be repaired would also show as missing tensors.
        let Some(schema) = schema.filter(|_| if_whole.iter().all(Fault::is_repairable)) else {
            return self.faults.clone();
        };
        let mismatch = self.mismatch(schema);
        let other_faults = if mismatch.iter().all(Fault::is_repairable) { if_whole } else { self.faults.clone() };
        other_faults.into_iter().chain(mismatch).collect()
    }

    /// For whoever goes on to hold the weights against a schema.
    pub(crate) fn faults_if_whole(&self) -> Vec<Fault> {
        self.faults.iter().map(|fault| fault.if_whole.as_deref().unwrap_or(fault).clone()).collect()
    }
}

/// Whether a tensor is plain in any format, known or not. HQQ can keep its codes, `W_q`, in floats.
fn shows_no_quantization(tensor: &StoredTensor) -> bool {
    let is_marked = ACTIVATION_SCALES.iter().chain(&[".W_q"]).any(|end| tensor.name.ends_with(end));
    (tensor.is_real() || tensor.name.ends_with("position_ids")) && !is_marked && !formats::is_part_of_quantized(tensor)
}

/// `strays` are parts of quantized weights that no reader has claimed.
fn format_fault(
    folder: &Path,
    quantizer: &Quantizer,
    unusable: &[String],
    strays: &[String],
    has_quantized: bool,
) -> Option<Fault> {
    let path = folder.join("config.json");
    let said = quantizer.description.as_deref();
    let config = path.display();
    let advice = "download or quantize the model again";
    if !unusable.is_empty() {
        return Some(Fault::fatal("unusable weight", format!("{}: {}; {advice}", folder.display(), some_of(unusable))));
    }
    if !strays.is_empty() {
        let said = said.unwrap_or("nothing of quantization");
        let message = format!("{config} says {said}, which leaves no place for {}; {advice}", some_of(strays));
        return Some(Fault::fatal("unusable weight", message));
    }
    let said = said.filter(|_| !has_quantized)?;
    let message = format!(
        "{config}: its quantization_config says {said}, but no tensor is quantized, so the tensors are trusted"
    );
    Some(Fault::repairable("false quantization_config", message, Repair::DropQuantizationConfig))
}
