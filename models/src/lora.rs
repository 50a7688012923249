//! Chooses the weights that get an adapter, and attaches it. Any family's layers are reached by their names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use anyhow::{Result, bail, ensure};
use vlft_data::random;
use vlft_ops::{Engine, LowRank, Var};
use vlft_weights::{Adapter, AdapterSettings, Factors, Target, WRAPPED, short_target_name};

use crate::Model;
use crate::registry::{Adaptable, Place, Purpose};

/// The target name for the routed experts' `gate_up_proj` and `down_proj` together. No other name selects them.
const EXPERTS: &str = "experts";

/// The target name for every linear layer but routers. The head takes no adapter, and a patch embedding is a convolution.
pub const ALL_LINEAR: &str = "all-linear";

/// The weights that are adapted, and at which rank.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Selection {
    targets: BTreeMap<String, Target>,
    has_vision: bool,
    pub(crate) rank: usize,
}

/// An adapter that is attached to a model, with its factors on the device.
pub struct Lora {
    settings: AdapterSettings,
    updates: BTreeMap<String, LowRank>,
}

impl Selection {
    fn new<'a>(chosen: impl IntoIterator<Item = &'a Adaptable>, rank: usize) -> Self {
        let mut selection = Self { rank, ..Self::default() };
        for adaptable @ Adaptable { target, .. } in chosen {
            selection.has_vision |= adaptable.is_vision();
            selection.targets.insert(target.name.clone(), target.clone());
        }
        selection
    }

    pub fn contains(&self, name: &str) -> bool {
        self.targets.contains_key(name)
    }

    pub fn is_empty(&self) -> bool {
        self.targets.is_empty()
    }

    pub fn has_vision(&self) -> bool {
        self.has_vision
    }

    pub fn has_experts(&self) -> bool {
        self.targets.values().any(|target| target.experts.is_some())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.targets.keys().map(String::as_str)
    }

    pub fn parameters(&self) -> usize {
        self.targets.values().map(|target| target.matrices() * self.rank * (target.inputs() + target.outputs)).sum()
    }

    /// PEFT's initialization: `A` uniform within `±1 / sqrt(inputs)`, and `B` zero, so that the model begins unchanged.
    pub fn fresh_adapter(&self, settings: AdapterSettings, seed: u64) -> Adapter {
        let factors = self.targets.iter().map(|(name, target)| {
            let rows = target.matrices() * settings.rank;
            let key = random::key(seed, name);
            let bound = (target.inputs() as f32).sqrt().recip();
            let a = (0..rows * target.inputs()).map(|index| bound * random::uniform(key, index)).collect();
            (name.clone(), Factors { a, b: vec![0.0; rows * target.outputs] })
        });
        Adapter { settings, factors: factors.collect() }
    }
}

impl Adaptable {
    fn is_vision(&self) -> bool {
        self.place == Place::Vision
    }

    fn matches(&self, end: &str) -> bool {
        match self.target.experts {
            Some(_) => end == EXPERTS,
            None if end == ALL_LINEAR => self.purpose == Purpose::Projection && self.target.input_shape.len() == 1,
            None => {
                // A wrapped layer is named with or without its wrapper's child.
                let names = [&self.target.name[..], self.target.name.trim_end_matches(WRAPPED)];
                names
                    .iter()
                    .filter_map(|name| name.strip_suffix(end))
                    .any(|rest| rest.is_empty() || rest.ends_with('.'))
            }
        }
    }

    /// The shortest suffix of the name that identifies the module, such as `q_proj` or `attn.proj`.
    fn short_name(&self) -> &str {
        if self.target.experts.is_some() { EXPERTS } else { short_target_name(&self.target.name) }
    }
}

impl Model {
    /// Every weight that can take an adapter.
    pub fn targets(&self) -> Vec<Target> {
        self.registry.adaptable.iter().map(|adaptable| adaptable.target.clone()).collect()
    }

    /// The [`Model::targets`] that a gradient reaches.
    pub fn trainable_targets(&self) -> Vec<Target> {
        self.trainable().map(|adaptable| adaptable.target.clone()).collect()
    }

    fn trainable(&self) -> impl Iterator<Item = &Adaptable> + Clone {
        self.registry.adaptable.iter().filter(|adaptable| adaptable.purpose != Purpose::Indexer)
    }

    /// The weights whose names end in one of the given ones. Without `language`, the family's default targets.
    pub fn select(&self, language: Option<&[String]>, vision: &[String], rank: usize) -> Result<Selection> {
        let in_language = self.registry.adaptable.iter().filter(|adaptable| !adaptable.is_vision());
        let is_present = |name: &&&str| in_language.clone().any(|adaptable| adaptable.matches(name));
        let default: Vec<_> =
            self.network.default_targets.iter().filter(is_present).map(|&name| name.to_owned()).collect();
        let requests = [
            ("lora.targets", "language model", false, language.unwrap_or(&default)),
            ("lora.vision_targets", "vision tower and connector", true, vision),
        ];
        let mut chosen = Vec::new();
        for (key, place, is_vision, ends) in requests {
            let candidates = self.trainable().filter(|adaptable| adaptable.is_vision() == is_vision);
            for end in ends {
                let before = chosen.len();
                chosen.extend(candidates.clone().filter(|adaptable| adaptable.matches(end)));
                if chosen.len() == before {
                    let names = Vec::from_iter(candidates.map(Adaptable::short_name).collect::<BTreeSet<_>>());
                    bail!("{key}: {end:?} matches nothing in the {place}; these would: {}", names.join(", "));
                }
            }
        }
        ensure!(!chosen.is_empty(), "lora.targets and lora.vision_targets are both empty; name something to train");
        Ok(Selection::new(chosen, rank))
    }

    pub fn selection_of(&self, adapter: &Adapter) -> Selection {
        Selection::new(
            self.registry.adaptable.iter().filter(|adaptable| adapter.factors.contains_key(&adaptable.target.name)),
            adapter.settings.rank,
        )
    }

    /// The names of [`Lora::parameters`], by the kind of target that they adapt, as the config would name it.
    pub fn parameter_groups(&self, lora: &Lora) -> BTreeMap<String, BTreeSet<String>> {
        let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
        for adaptable in
            self.registry.adaptable.iter().filter(|adaptable| lora.updates.contains_key(&adaptable.target.name))
        {
            let key = if adaptable.is_vision() { "lora.vision_targets" } else { "lora.targets" };
            groups
                .entry(format!("{:?} in {key}", adaptable.short_name()))
                .or_default()
                .extend(factor_names(&adaptable.target.name));
        }
        groups
    }

    /// Makes the model compute with the adapter.
    pub fn attach(&self, engine: &Engine, Adapter { settings, mut factors }: Adapter) -> Result<Lora> {
        let mut updates = BTreeMap::new();
        for Adaptable { target, slot, .. } in &self.registry.adaptable {
            let Some(Factors { a, b }) = factors.remove(&target.name) else { continue };
            let rows = target.matrices() * settings.rank;
            let update = LowRank {
                a: Var::parameter(engine.tensor_with((rows, target.inputs()), || Ok(a))?),
                b: Var::parameter(engine.tensor_with((rows, target.outputs), || Ok(b))?),
                scale: settings.scale() as f32,
                // As in PEFT, which has no dropout for experts.
                dropout: if target.experts.is_some() { 0.0 } else { settings.dropout as f32 },
                dropout_key: random::key(0, &target.name),
            };
            slot.update.fill(update.clone())?;
            updates.insert(target.name.clone(), update);
        }
        ensure!(factors.is_empty(), "the adapter was read for another model");
        Ok(Lora { settings, updates })
    }

    /// While the adapter is disabled, the model computes as its base does.
    pub fn disable_adapter(&self, is_disabled: bool) {
        for Adaptable { slot, .. } in &self.registry.adaptable {
            slot.is_disabled.store(is_disabled, Ordering::Relaxed);
        }
    }
}

fn factor_names(target: &str) -> [String; 2] {
    ["a", "b"].map(|factor| format!("{target}.{factor}"))
}

impl Lora {
    /// Each factor with its name, in a fixed order.
    pub fn parameters(&self) -> Vec<(String, Var)> {
        let named = |(name, update): (&String, &LowRank)| {
            factor_names(name).into_iter().zip([update.a.clone(), update.b.clone()])
        };
        self.updates.iter().flat_map(named).collect()
    }

    /// Copies the factors' current values to the host.
    pub fn adapter(&self) -> Result<Adapter> {
        let factors = self
            .updates
            .iter()
            .map(|(name, update)| Ok((name.clone(), Factors { a: update.a.to_vec()?, b: update.b.to_vec()? })));
        Ok(Adapter { settings: self.settings, factors: factors.collect::<Result<_>>()? })
    }
}
