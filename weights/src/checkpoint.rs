//! Looks up a checkpoint's weights by the model's own tensor names.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::catalog::{self, Catalog, Entry, Matching, Packaging};
use crate::display::first_few;
use crate::weight::{Encoding, LogicalWeight, assemble};
use crate::{Frozen, Layout, Quantization, Schema, Storage, TensorSpec};

/// A checkpoint in which every tensor that the model needs has been found, in its right shape.
#[derive(Clone)]
pub struct Checkpoint {
    entries: Arc<BTreeMap<String, Entry>>,
    storage: BTreeMap<String, Storage>,
    is_here: bool,
}

impl Checkpoint {
    /// Reads the headers only.
    pub fn open(folder: &Path, schema: &Schema) -> Result<Self> {
        Self::new(&Catalog::survey(folder), schema)
    }

    /// `catalog` comes from [`Catalog::survey`]. Its faults become errors and warnings here.
    pub fn new(catalog: &Catalog, schema: &Schema) -> Result<Self> {
        let faults = catalog.faults_if_complete();
        catalog::refuse_fatal(&faults)?;
        let matching = Matching::new(catalog, schema, &BTreeMap::new());
        catalog::refuse_fatal(matching.fault(catalog, schema).as_slice())?;
        let mut storage = BTreeMap::new();
        for spec in &schema.tensors {
            let Some(entry) = matching.entries.get(&spec.name) else { continue };
            let [count, rows, cols] = spec.stack();
            let stored_shape = if entry.is_transposed { [count, cols, rows] } else { [count, rows, cols] };
            let has_four_bits = entry.parts.iter().any(|part| part.format.layout.is_four_bit());
            storage.insert(spec.name.clone(), Storage { has_four_bits, ..entry.layout.storage(stored_shape) });
        }
        let is_here = catalog.tensors().all(|tensor| tensor.is_here());
        // A model that is still on the hub is opened again after the download, and warns then.
        if is_here {
            catalog::warn(&faults);
            warn_of_widened_stacks(&matching.entries);
        }
        Ok(Self { entries: matching.entries.into(), storage, is_here })
    }

    fn weights(&self) -> impl Iterator<Item = &LogicalWeight> {
        self.entries.values().flat_map(|entry| &entry.parts)
    }

    /// Some families store a norm's weight minus one. This is true if MLX has added the one back, which it does
    /// whenever it reorders a `conv1d`.
    pub fn has_one_added_to_norms(&self) -> bool {
        match self.weights().find(|weight| weight.name.ends_with("conv1d.weight")) {
            Some(convolution) => matches!(convolution.encoding, Encoding::ChannelsLast),
            None => self.packaging().for_mlx,
        }
    }

    /// False while some shards are still on the hub, and only their headers have been read.
    pub fn is_here(&self) -> bool {
        self.is_here
    }

    /// Only an [`crate::Role::Alias`] can be absent.
    pub fn contains(&self, spec: &TensorSpec) -> bool {
        self.entries.contains_key(&spec.name)
    }

    /// The memory that each tensor takes before any rounding, by its name in the model.
    pub fn storage(&self) -> &BTreeMap<String, Storage> {
        &self.storage
    }

    pub fn packaging(&self) -> Packaging {
        Packaging::of(self.weights())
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
        let frozen = Frozen { transposed: entry.is_transposed, ..assemble(&entry.parts, spec.stack(), entry.layout)? };
        if self.is_rounded(spec, quantization) { frozen.to_nf4() } else { Ok(frozen) }
    }

    /// Takes a tensor out of the page cache once a device has a copy. Where CPU and GPU share their memory, the model
    /// would otherwise be in it twice.
    pub fn drop_from_cache(&self, spec: &TensorSpec) {
        self.parts(spec).iter().flat_map(|part| part.tensors.iter()).for_each(|tensor| tensor.bytes.drop_from_cache());
    }

    /// Tells models apart without reading them whole: a hash of every tensor's name, type, shape and first values.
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

fn warn_of_widened_stacks(entries: &BTreeMap<String, Entry>) {
    let is_widened =
        |entry: &Entry| entry.layout == Layout::F32 && entry.parts.iter().any(|part| part.format.layout != Layout::F32);
    let names = Vec::from_iter(entries.keys().filter(|&name| is_widened(&entries[name])).cloned());
    if !names.is_empty() {
        log::warn!("only f32 holds all the formats of these experts, so they take more memory: {}", first_few(&names));
    }
}
