//! Matches a catalog's weights to the tensors that a model needs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Result, ensure};

use super::fault::{Fault, Repair};
use crate::display::first_few;
use crate::{Catalog, Layout, LogicalWeight, Place, Role, Schema, TensorSpec};

/// Buffers that some checkpoints carry, and that the model computes for itself.
const KNOWN_EXTRAS: [&str; 2] = ["rotary_emb.inv_freq", "position_ids"];

/// The stored weights that make up one of the model's tensors, in the order of its rows.
pub(crate) struct Entry {
    pub(crate) parts: Vec<LogicalWeight>,
    pub(crate) layout: Layout,
    /// The experts are stored as one tensor of [experts, inputs, outputs].
    pub(crate) is_transposed: bool,
}

#[derive(Default)]
pub(crate) struct Matching {
    pub(crate) entries: BTreeMap<String, Entry>,
    missing: Vec<String>,
    /// By stored name.
    unexpected: Vec<String>,
    unusable: Vec<String>,
}

type Parts<'a> = Vec<(Place, &'a LogicalWeight)>;

/// AutoGPTQ gives every quantized layer a bias, of zeros where the model has none.
fn is_zero_bias(catalog: &Catalog, bias: &LogicalWeight) -> bool {
    let owner = bias.name.strip_suffix(".bias").and_then(|module| catalog.weights.get(&format!("{module}.weight")));
    owner.is_some_and(|owner| owner.format.packing.is_some()) && bias.tensors[0].bytes().iter().all(|&byte| byte == 0)
}

impl Matching {
    /// `renamed` has new names by stored name, to try out a repair.
    pub(crate) fn new(catalog: &Catalog, schema: &Schema, renamed: &BTreeMap<String, String>) -> Self {
        let mut stored = BTreeMap::<_, Parts>::new();
        for weight in catalog.weights.values() {
            let place = schema.place(renamed.get(&weight.name).unwrap_or(&weight.name));
            stored.entry(place.name.clone()).or_default().push((place, weight));
        }
        let mut matching = Self::default();
        let mut found = Vec::new();
        for spec in &schema.tensors {
            match stored.remove(&spec.name) {
                Some(mut parts) => {
                    parts.sort_by(|a, b| a.0.cmp(&b.0));
                    found.push((spec, parts));
                }
                None if spec.role == Role::Alias => {}
                None => matching.missing.push(spec.name.clone()),
            }
        }
        let leftover = stored.into_values().flatten().filter(|(_, weight)| !is_zero_bias(catalog, weight));
        let leftover = leftover.map(|(_, weight)| &weight.name).chain(catalog.others.iter().map(|tensor| &tensor.name));
        let is_known = |name: &String| {
            KNOWN_EXTRAS.iter().any(|extra| name.ends_with(extra))
                || name.split('.').any(|module| schema.ignored_modules.contains(&module))
                || schema.is_unused(name)
        };
        matching.unexpected = leftover.filter(|name| !is_known(name)).cloned().collect();

        // Fused experts are stored in either orientation, so take the one with fewer misfits. A square matrix fits
        // both, but a layer's gate_up_proj and down_proj are never both square.
        let [as_in_memory, transposed] = [false, true].map(|transposed| {
            let checks = found.iter().map(|(spec, parts)| check_shapes(spec, parts, transposed));
            checks.filter_map(|result| Some(result.err()?.to_string())).collect::<Vec<_>>()
        });
        let experts_transposed = transposed.len() < as_in_memory.len();
        matching.unusable = if experts_transposed { transposed } else { as_in_memory };
        for (spec, parts) in found {
            let [_, rows, cols] = parts[0].1.stack();
            let layouts = parts.iter().map(|(_, part)| part.format.layout);
            let layout = layouts.reduce(|a, b| a.common_with(b, [rows, cols])).expect("there is a part");
            let is_transposed = experts_transposed && spec.role == Role::Experts && parts[0].0.is_whole();
            let parts = parts.into_iter().map(|(_, part)| part.clone()).collect();
            matching.entries.insert(spec.name.clone(), Entry { parts, layout, is_transposed });
        }
        matching
    }

    fn is_match(&self) -> bool {
        self.missing.is_empty() && self.unexpected.is_empty() && self.unusable.is_empty()
    }

    pub(crate) fn fault(&self, catalog: &Catalog, schema: &Schema) -> Option<Fault> {
        if self.is_match() {
            return None;
        }
        let folder = catalog.folder.display();
        if let Some((prefixes, repair)) = self.other_prefixes(catalog, schema) {
            let message = format!("the tensors in {folder} have another key prefix than the model's: {prefixes}");
            return Some(Fault { is_fatal: true, ..Fault::repairable("key prefix", message, repair) });
        }
        let kinds = [("missing", &self.missing), ("unexpected", &self.unexpected), ("unusable", &self.unusable)];
        let found = kinds.iter().filter(|(_, names)| !names.is_empty());
        let report: String = found.map(|(kind, names)| format!("\n  {kind}: {}", first_few(names))).collect();
        let message = format!(
            "the tensors in {folder} do not match its config.json:{report}\nUse the config and shards of the same \
             model, or download it again"
        );
        Some(Fault::fatal("mismatch", message))
    }

    /// Looks for a change of key prefixes that makes the checkpoint match. Returns its description and its repair.
    fn other_prefixes(&self, catalog: &Catalog, schema: &Schema) -> Option<(String, Repair)> {
        // For each suffix of a missing tensor's name: that tensor, or None if several share the suffix.
        let mut absent = HashMap::new();
        for spec in schema.tensors.iter().filter(|spec| !self.entries.contains_key(&spec.name)) {
            for suffix in suffixes(&spec.name) {
                absent.entry(suffix).and_modify(|only| *only = None).or_insert(Some(&spec.name));
            }
        }
        let mut prefixes = BTreeSet::new();
        for name in self.unexpected.iter().map(|name| Place::of(name).name) {
            if let Some((suffix, Some(wanted))) = suffixes(&name).find_map(|suffix| Some((suffix, absent.get(suffix)?)))
            {
                prefixes.insert([&name, wanted].map(|name| name[..name.len() - suffix.len()].to_owned()));
            }
        }
        // A prefix with a number in it would move a weight to another layer.
        prefixes
            .retain(|pair| !pair.iter().flat_map(|prefix| prefix.split('.')).any(|part| part.parse::<u32>().is_ok()));
        let mut prefixes: Vec<_> = prefixes.into_iter().collect();
        prefixes.sort_by_key(|[old, _]| std::cmp::Reverse(old.len()));
        let rename = |name: &String| {
            let new = prefixes.iter().find_map(|[old, new]| Some(format!("{new}{}", name.strip_prefix(old)?)));
            Some((name.clone(), new?))
        };
        let renamed = self.unexpected.iter().map(rename).collect::<Option<_>>()?;
        if !Self::new(catalog, schema, &renamed).is_match() {
            return None;
        }
        let tensors = self.unexpected.iter().flat_map(|name| catalog.weights[name].tensors.iter());
        // An activation's scale moves with the weights of its module.
        let module = |name: &str| name.rsplit_once('.').map(|(module, _)| format!("{module}."));
        let moves = |name: &str| {
            module(name).is_some_and(|module| {
                renamed.range(module.clone()..).next().is_some_and(|(next, _)| next.starts_with(&module))
            })
        };
        let tensors = tensors.chain(catalog.activation_scales.iter().filter(|scale| moves(&scale.name)));
        let pairs: Vec<_> = prefixes.iter().map(|[old, new]| format!("{old:?} for {new:?}")).collect();
        let renamed = tensors.filter_map(|tensor| rename(&tensor.name)).collect();
        Some((first_few(&pairs), Repair { renamed, ..Repair::default() }))
    }
}

/// `name` and its dotted suffixes, longest first, down to its last two parts.
fn suffixes(name: &str) -> impl Iterator<Item = &str> {
    let starts = [0].into_iter().chain(name.match_indices('.').map(|(dot, _)| dot + 1));
    starts.map(|start| &name[start..]).filter(|suffix| suffix.contains('.'))
}

/// Fails unless `parts` make up the tensor exactly: each expert and each half once, in the right shape.
fn check_shapes(spec: &TensorSpec, parts: &Parts, transposed: bool) -> Result<()> {
    for pair in parts.windows(2) {
        let (first, one) = &pair[0];
        let (second, other) = &pair[1];
        let kind = |place: &Place| [place.expert, place.half, place.third].map(|part| part.is_some());
        let is_alike = kind(first) == kind(second);
        ensure!(is_alike && first != second, "one tensor is stored as both {} and {}", one.name, other.name);
    }
    let mut shape = spec.shape.clone();
    let (first, one) = &parts[0];
    if spec.role == Role::Experts {
        let experts: Vec<_> = if first.expert.is_some() { (0..shape[0]).map(Some).collect() } else { vec![None] };
        let halves: &[_] = if first.half.is_some() { &[Some(0), Some(1)] } else { &[None] };
        let mut places = parts.iter();
        for (&expert, &half) in experts.iter().flat_map(|expert| halves.iter().map(move |half| (expert, half))) {
            let is_present = places.next().is_some_and(|(place, _)| (place.expert, place.half) == (expert, half));
            let matrix = half.map_or("matrix", |half| ["gate_proj", "up_proj"][half]);
            let owner = || expert.map_or("the experts".into(), |expert| format!("experts.{expert}"));
            ensure!(is_present, "{} lacks the {matrix} of {}, beside {}", spec.name, owner(), one.name);
        }
        if let Some((_, surplus)) = places.next() {
            anyhow::bail!("{} is past the config's {} experts", surplus.name, shape[0]);
        }
        shape[1] /= halves.len();
        if first.expert.is_some() {
            shape.remove(0);
        } else if transposed && first.is_whole() {
            shape.swap(1, 2);
        }
    }
    if first.third.is_some() {
        ensure!(parts.len() == 3, "{} lacks one of q_conv1d, k_conv1d and v_conv1d, beside {}", spec.name, one.name);
        shape[0] /= 3;
    }
    for (_, part) in parts {
        // bitsandbytes keeps the shape in a tensor's bytes, so before the download only the element count is known.
        let is_unread = part.format.layout == Layout::Nf4 && !part.tensors[0].is_here();
        let fits =
            part.shape == shape || is_unread && part.elements() == shape.iter().product::<usize>().next_multiple_of(2);
        ensure!(fits, "{} has the shape {:?} and not {shape:?}", part.name, part.shape);
    }
    Ok(())
}
