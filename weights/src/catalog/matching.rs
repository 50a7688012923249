//! Holds a catalog's weights against the tensors that a model needs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Result, ensure};

use crate::catalog::fault::{Fault, Repair};
use crate::schema::some_of;
use crate::{Catalog, Layout, LogicalWeight, Place, Role, Schema, TensorSpec};

/// Buffers that some checkpoints carry, and that the model computes for itself.
const KNOWN_EXTRAS: [&str; 2] = ["rotary_emb.inv_freq", "position_ids"];

/// The stored weights that make up one of the model's tensors, in the order of its rows.
pub(crate) struct Entry {
    pub(crate) parts: Vec<LogicalWeight>,
    pub(crate) layout: Layout,
    /// It may be stored as [experts, inputs, outputs].
    pub(crate) is_fused_stack: bool,
}

#[derive(Default)]
pub(crate) struct Matching {
    pub(crate) entries: BTreeMap<String, Entry>,
    pub(crate) experts_transposed: bool,
    missing: Vec<String>,
    /// By stored name.
    unexpected: Vec<String>,
    unusable: Vec<String>,
}

type Parts<'a> = Vec<(Place, &'a LogicalWeight)>;

impl Catalog {
    /// What keeps these weights from being those of the model that has `schema`.
    pub(crate) fn mismatch(&self, schema: &Schema) -> Option<Fault> {
        Matching::new(self, schema, &BTreeMap::new()).fault(self, schema)
    }

    /// AutoGPTQ gives every quantized layer a bias, of zeros where the model has none.
    fn is_idle_bias(&self, bias: &LogicalWeight) -> bool {
        let owner = bias.name.strip_suffix(".bias").and_then(|module| self.weights.get(&format!("{module}.weight")));
        owner.is_some_and(|owner| owner.format.packing.is_some())
            && bias.tensors[0].bytes().iter().all(|&byte| byte == 0)
    }
}

impl Matching {
    /// `renamed` gives some weights other names.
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
        let left = stored.into_values().flatten().filter(|(_, weight)| !catalog.is_idle_bias(weight));
        let left = left.map(|(_, weight)| &weight.name).chain(catalog.others.iter().map(|tensor| &tensor.name));
        let is_known = |name: &String| {
            KNOWN_EXTRAS.iter().any(|extra| name.ends_with(extra))
                || name.split('.').any(|module| schema.ignored_modules.contains(&module))
        };
        matching.unexpected = left.filter(|name| !is_known(name)).cloned().collect();

        // A square matrix fits either way, but a layer's two stacks are never both square.
        let [as_in_memory, transposed] = [false, true].map(|transposed| {
            let checks = found.iter().map(|(spec, parts)| check(spec, parts, transposed));
            checks.filter_map(|check| Some(check.err()?.to_string())).collect::<Vec<_>>()
        });
        matching.experts_transposed = transposed.len() < as_in_memory.len();
        matching.unusable = if matching.experts_transposed { transposed } else { as_in_memory };
        for (spec, parts) in found {
            let [_, rows, cols] = parts[0].1.stack();
            let layouts = parts.iter().map(|(_, part)| part.format.layout);
            let layout = layouts.reduce(|a, b| a.shared_with(b, [rows, cols])).expect("there is a part");
            let is_fused_stack = spec.role == Role::Experts && parts[0].0.is_whole();
            let parts = parts.into_iter().map(|(_, part)| part.clone()).collect();
            matching.entries.insert(spec.name.clone(), Entry { parts, layout, is_fused_stack });
        }
        matching
    }

    fn is_sound(&self) -> bool {
        self.missing.is_empty() && self.unexpected.is_empty() && self.unusable.is_empty()
    }

    pub(crate) fn fault(&self, catalog: &Catalog, schema: &Schema) -> Option<Fault> {
        if self.is_sound() {
            return None;
        }
        let folder = catalog.folder.display();
        if let Some((prefixes, repair)) = self.other_prefixes(catalog, schema) {
            let message = format!("the tensors in {folder} have another key prefix than the model's: {prefixes}");
            return Some(Fault { is_fatal: true, ..Fault::repairable("key prefix", message, repair) });
        }
        let kinds = [("missing", &self.missing), ("unexpected", &self.unexpected), ("unusable", &self.unusable)];
        let found = kinds.iter().filter(|(_, names)| !names.is_empty());
        let report: String = found.map(|(kind, names)| format!("\n  {kind}: {}", some_of(names))).collect();
        let message = format!(
            "the tensors in {folder} do not match its config.json:{report}\nUse the config and shards of one and the \
             same model, or download it again"
        );
        Some(Fault::fatal("mismatch", message))
    }

    /// The prefixes, if changing them puts every unexpected weight in an empty place, and leaves none empty.
    fn other_prefixes(&self, catalog: &Catalog, schema: &Schema) -> Option<(String, Repair)> {
        // Each end of two or more parts, with the one absent tensor that has it, or None if several do.
        let mut absent = HashMap::new();
        for spec in schema.tensors.iter().filter(|spec| !self.entries.contains_key(&spec.name)) {
            for end in ends(&spec.name) {
                absent.entry(end).and_modify(|only| *only = None).or_insert(Some(&spec.name));
            }
        }
        let mut prefixes = BTreeSet::new();
        for name in self.unexpected.iter().map(|name| Place::of(name).name) {
            if let Some((end, Some(wanted))) = ends(&name).find_map(|end| Some((end, absent.get(end)?))) {
                prefixes.insert([&name, wanted].map(|name| name[..name.len() - end.len()].to_owned()));
            }
        }
        // A number is a layer's, and another layer is another weight.
        prefixes
            .retain(|pair| !pair.iter().flat_map(|prefix| prefix.split('.')).any(|part| part.parse::<u32>().is_ok()));
        let mut prefixes: Vec<_> = prefixes.into_iter().collect();
        prefixes.sort_by_key(|[old, _]| std::cmp::Reverse(old.len()));
        let rename = |name: &String| {
            let new = prefixes.iter().find_map(|[old, new]| Some(format!("{new}{}", name.strip_prefix(old)?)));
            Some((name.clone(), new?))
        };
        let renamed = self.unexpected.iter().map(rename).collect::<Option<_>>()?;
        if !Self::new(catalog, schema, &renamed).is_sound() {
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
        let said: Vec<_> = prefixes.iter().map(|[old, new]| format!("{old:?} for {new:?}")).collect();
        Some((some_of(&said), Repair::Rename(tensors.filter_map(|tensor| rename(&tensor.name)).collect())))
    }
}

/// `name` and its ends, longest first, down to its last two parts.
fn ends(name: &str) -> impl Iterator<Item = &str> {
    let starts = [0].into_iter().chain(name.match_indices('.').map(|(dot, _)| dot + 1));
    starts.map(|start| &name[start..]).filter(|end| end.contains('.'))
}

fn check(spec: &TensorSpec, parts: &Parts, transposed: bool) -> Result<()> {
    for pair in parts.windows(2) {
        let (first, one) = &pair[0];
        let (second, other) = &pair[1];
        let is_alike =
            (first.expert.is_some(), first.half.is_some()) == (second.expert.is_some(), second.half.is_some());
        ensure!(is_alike && first != second, "one tensor is stored as both {} and {}", one.name, other.name);
    }
    let mut shape = spec.shape.clone();
    let (first, one) = &parts[0];
    if spec.role == Role::Experts {
        let experts: Vec<_> = if first.expert.is_some() { (0..shape[0]).map(Some).collect() } else { vec![None] };
        let halves: &[_] = if first.half.is_some() { &[Some(0), Some(1)] } else { &[None] };
        let mut places = parts.iter();
        for (&expert, &half) in experts.iter().flat_map(|expert| halves.iter().map(move |half| (expert, half))) {
            let is_here = places.next().is_some_and(|(place, _)| (place.expert, place.half) == (expert, half));
            let matrix = half.map_or("matrix", |half| ["gate_proj", "up_proj"][half]);
            let owner = || expert.map_or("the experts".into(), |expert| format!("experts.{expert}"));
            ensure!(is_here, "{} lacks the {matrix} of {}, beside {}", spec.name, owner(), one.name);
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
    for (_, part) in parts {
        // NF4's shape is not in the header.
        let is_unread = part.format.layout == Layout::Nf4 && !part.tensors[0].is_here();
        let fits =
            part.shape == shape || is_unread && part.elements() == shape.iter().product::<usize>().next_multiple_of(2);
        ensure!(fits, "{} has the shape {:?} and not {shape:?}", part.name, part.shape);
    }
    Ok(())
}
