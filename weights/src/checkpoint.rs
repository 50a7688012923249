//! A checkpoint's weights, by the names that a model has for them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::catalog::fault;
use crate::catalog::matching::{Entry, Matching};
use crate::formats::Encoding;
use crate::schema::some_of;
use crate::weight::assemble;
use crate::{Catalog, Frozen, Layout, LogicalWeight, Packaging, Quantization, Schema, Storage, TensorSpec};

/// A checkpoint in which every tensor that the model needs has been found, in its right shape.
#[derive(Clone)]
pub struct Checkpoint {
    entries: Arc<BTreeMap<String, Entry>>,
    storage: BTreeMap<String, Storage>,
    packaging: Packaging,
    has_whole_gains: bool,
    experts_transposed: bool,
    is_here: bool,
}

impl Checkpoint {
    /// Reads the headers only.
    pub fn open(folder: &Path, schema: &Schema) -> Result<Self> {
        Self::new(&Catalog::survey(folder), schema)
    }

    /// `catalog` is a survey: its faults become errors and warnings here.
    pub fn new(catalog: &Catalog, schema: &Schema) -> Result<Self> {
        let faults = catalog.faults_if_whole();
        fault::refuse_fatal(&faults)?;
        let matching = Matching::new(catalog, schema, &BTreeMap::new());
        fault::refuse_fatal(matching.fault(catalog, schema).as_slice())?;
        let Matching { entries, experts_transposed, .. } = matching;
        let is_here = catalog.tensors().all(|tensor| tensor.is_here());
        let weights = entries.values().flat_map(|entry| &entry.parts);
        let packaging = Packaging::of(weights.clone());
        let has_whole_gains = weights
            .filter(|weight| weight.name.ends_with("conv1d.weight"))
            .map(|weight| matches!(weight.encoding, Encoding::ChannelsLast))
            .next()
            .unwrap_or(packaging.for_mlx);
        let mut checkpoint = Self {
            entries: entries.into(),
            storage: BTreeMap::new(),
            packaging,
            has_whole_gains,
            experts_transposed,
            is_here,
        };
        for spec in &schema.tensors {
            if let Some(entry) = checkpoint.entries.get(&spec.name) {
                let [count, rows, cols] = spec.stack();
                let stored = if checkpoint.is_transposed(entry) { [count, cols, rows] } else { [count, rows, cols] };
                let has_four_bits = entry.parts.iter().any(|part| part.format.layout.is_four_bit());
                checkpoint.storage.insert(spec.name.clone(), Storage { has_four_bits, ..entry.layout.storage(stored) });
            }
        }
        // What is still on the hub is opened again once it is here.
        if is_here {
            fault::warn(&faults);
            checkpoint.warn_of_widened_stacks();
        }
        Ok(checkpoint)
    }

    fn warn_of_widened_stacks(&self) {
        let is_widened = |entry: &Entry| {
            entry.layout == Layout::F32 && entry.parts.iter().any(|part| part.format.layout != Layout::F32)
        };
        let names: Vec<_> =
            self.entries.iter().filter(|(_, entry)| is_widened(entry)).map(|(name, _)| name.clone()).collect();
        if !names.is_empty() {
            log::warn!(
                "only f32 holds all the formats of these experts, so they take more memory: {}",
                some_of(&names)
            );
        }
    }

    fn is_transposed(&self, entry: &Entry) -> bool {
        self.experts_transposed && entry.is_fused_stack
    }

    /// Whether experts that are stored as one tensor are [experts, inputs, outputs].
    pub fn experts_transposed(&self) -> bool {
        self.experts_transposed
    }

    /// Whether MLX has added the one to gains that are published without it. It does so as it reorders a `conv1d`.
    pub fn has_whole_gains(&self) -> bool {
        self.has_whole_gains
    }

    /// Otherwise some shards are still on the hub, and only their headers have been read.
    pub fn is_here(&self) -> bool {
        self.is_here
    }

    /// Only an [`crate::Role::Alias`] can be absent.
    pub fn contains(&self, spec: &TensorSpec) -> bool {
        self.entries.contains_key(&spec.name)
    }

    /// How each tensor is held in memory unless it is rounded, by its name there.
    pub fn storage(&self) -> &BTreeMap<String, Storage> {
        &self.storage
    }

    pub fn packaging(&self) -> Packaging {
        self.packaging.clone()
    }

    /// The stored weights that make up a tensor, in the order of its rows.
    pub fn parts(&self, spec: &TensorSpec) -> &[LogicalWeight] {
        self.entries.get(&spec.name).map_or(&[], |entry| &entry.parts)
    }

    /// Whether `quantization` changes the tensor's values.
    pub fn is_rounded(&self, spec: &TensorSpec, quantization: Quantization) -> bool {
        self.storage.get(&spec.name).is_some_and(|&stored| spec.rounded(stored, quantization).is_some())
    }

    pub fn warn_if_not_rounded(&self, schema: &Schema, quantization: Quantization) {
        let is_kept = |spec: &TensorSpec| spec.is_projection() && !self.is_rounded(spec, quantization);
        if quantization == Quantization::Nf4 && schema.tensors.iter().any(is_kept) {
            log::warn!("the matrices that are stored in four bits stay as they are, and are not rounded again to NF4");
        }
    }

    pub fn read(&self, spec: &TensorSpec, quantization: Quantization) -> Result<Frozen> {
        ensure!(self.is_here, "the model's weights have not been downloaded");
        let entry = self.entries.get(&spec.name).with_context(|| format!("the checkpoint has no {}", spec.name))?;
        let frozen = assemble::frozen(&entry.parts, spec.stack(), entry.layout)?;
        let frozen = Frozen { transposed: self.is_transposed(entry), ..frozen };
        Ok(if self.is_rounded(spec, quantization) { frozen.to_nf4() } else { frozen })
    }

    /// Tells models apart without reading them whole: it covers every tensor's name, type, shape and first values.
    pub fn fingerprint(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for (name, entry) in self.entries.iter() {
            for values in entry.parts.iter().map(|part| &part.tensors[0]) {
                let head = 0..values.bytes.len().min(4096);
                hasher.update(format!("{name} {:?} {:?}", values.dtype, values.shape).as_bytes());
                hasher.update(&values.bytes[head.clone()]);
                values.bytes.release(head);
            }
        }
        hasher.finalize().to_hex().to_string()
    }
}
