//! A folder's weights by name, whatever model they belong to.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::fault::{self, Fault, Repair};
use crate::formats::{self, Pool, Quantizer};
use crate::index::{self, Contents, ReadShard};
use crate::spec::some_of;
use crate::{LogicalWeight, StoredTensor, shards};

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
    /// Reads the headers. A fatal fault is an error, and any other a warning.
    pub fn open(folder: &Path) -> Result<Self> {
        let catalog = Self::survey(folder);
        fault::refuse_fatal(&catalog.faults)?;
        catalog.warn();
        Ok(catalog)
    }

    /// Reads what can be read, and lists what cannot.
    pub fn survey(folder: &Path) -> Self {
        Self::survey_with(folder, &shards::open)
    }

    pub(crate) fn survey_with(folder: &Path, read: ReadShard) -> Self {
        let Contents { shards, tensors, mut faults, is_whole } = index::gather(folder, read);
        let (quantizer, is_known) = match Quantizer::read(folder) {
            Ok(quantizer) => (quantizer, true),
            Err(error) => {
                faults.push(Fault::fatal("unknown format", error));
                (Quantizer::default(), false)
            }
        };
        let (names, mut pool) = (tensors.keys().cloned().collect::<Vec<_>>(), Pool(tensors));
        let (mut weights, mut unusable) = (Vec::new(), Vec::new());
        for name in &names {
            match quantizer.claim(name, &mut pool) {
                Ok(weight) => weights.extend(weight),
                Err(error) => unusable.push(format!("{error:#}")),
            }
        }
        let is_quantized = !(weights.is_empty() && unusable.is_empty());
        let (mut activation_scales, mut others, mut strays) = (Vec::new(), Vec::new(), Vec::new());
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

        // A missing shard or an unknown format explains all of these.
        let (place, advice) = (folder.display(), "download or quantize the model again");
        if !(is_whole && is_known) {
        } else if !unusable.is_empty() {
            faults.push(Fault::fatal("unusable weight", format!("{place}: {}; {advice}", some_of(&unusable))));
        } else if !strays.is_empty() {
            let (config, strays) = (folder.join("config.json"), some_of(&strays));
            let said = quantizer.description.as_deref().unwrap_or("no quantization");
            let message = format!("{} says {said}, which has no place for {strays}; {advice}", config.display());
            faults.push(Fault::fatal("unusable weight", message));
        } else if let (Some(said), false) = (&quantizer.description, is_quantized || !activation_scales.is_empty()) {
            let message = format!(
                "{}: its quantization_config says {said}, but no tensor is quantized, so the tensors are trusted",
                folder.join("config.json").display()
            );
            faults.push(Fault::repairable("false quantization_config", message, Repair::DropQuantizationConfig));
        }
        let (folder, shards) = (folder.to_owned(), shards.into_iter().collect());
        Self { folder, shards, weights: by_name, activation_scales, others, faults }
    }

    /// Every stored tensor.
    pub fn tensors(&self) -> impl Iterator<Item = &StoredTensor> {
        let of_weights = self.weights.values().flat_map(|weight| weight.tensors.iter());
        of_weights.chain(&self.activation_scales).chain(&self.others)
    }

    pub(crate) fn warn(&self) {
        self.faults.iter().for_each(|fault| log::warn!("{}", fault.message));
    }
}
