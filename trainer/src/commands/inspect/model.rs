//! Describes a checkpoint, whether or not vlft trains its family.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::Result;
use indicatif::HumanCount;
use serde::Serialize;
use serde_json::Value;
use vlft_models::Model;
use vlft_weights::{Catalog, Fault, Quantizer, Source, files, human_bytes};

use super::{field, list, names};
use crate::inputs::base::announced_storage;

/// A model's config, headers and faults, as the loader would find them.
pub(super) struct Survey {
    pub(super) id: String,
    pub(super) source: Source,
    pub(super) config: Value,
    /// The error says why vlft does not train the model.
    pub(super) model: Result<Model>,
    /// None for a folder with only a model's small files.
    pub(super) catalog: Option<Catalog>,
    /// No fault of the weights is fatal.
    pub(super) has_usable_weights: bool,
    pub(super) faults: Vec<Fault>,
}

#[derive(Serialize)]
pub(super) struct ModelSummary {
    model_type: Option<String>,
    architecture: Option<String>,
    layers: Option<u64>,
    hidden_size: Option<u64>,
    experts: Option<u64>,
    trainable: bool,
    why_not_trainable: Option<String>,
    /// What the config says, which the tensors may contradict.
    quantization: Option<String>,
    shards: usize,
    /// True if there are no weights, so that the sizes come from config.json.
    estimated: bool,
    parameters: Option<usize>,
    bytes: Option<usize>,
    components: Vec<Component>,
    lora_targets: BTreeSet<String>,
    lora_vision_targets: BTreeSet<String>,
}

#[derive(Serialize)]
struct Component {
    component: &'static str,
    format: String,
    parameters: usize,
    bytes: usize,
}

impl Survey {
    pub(super) fn of(id: &str) -> Result<Self> {
        let source = Source::open(id, None)?;
        let folder = source.folder();
        let config: Value = files::read_json(&folder.join("config.json"))?;
        let model = Model::describe(folder);
        let catalog = source.survey();
        let mut faults = match &catalog {
            Some(catalog) => catalog.faults_against(model.as_ref().ok().map(Model::schema)),
            None => Catalog::faults_without_shards(folder),
        };
        let has_usable_weights = catalog.is_some() && !faults.iter().any(|fault| fault.is_fatal);
        let is_known = config["model_type"].as_str().is_some_and(Model::is_known);
        faults.extend(model.as_ref().err().filter(|_| is_known).map(|error| Fault::fatal("unusable config", error)));
        faults.extend(source.broken_files());
        Ok(Self { id: id.to_owned(), source, config, model, catalog, has_usable_weights, faults })
    }

    pub(super) fn is_for_mlx(&self) -> bool {
        match &self.catalog {
            Some(catalog) => catalog.packaging().for_mlx,
            None => self.quantization().is_some_and(|description| description.starts_with("mlx")),
        }
    }

    fn quantization(&self) -> Option<String> {
        Quantizer::read(self.source.folder()).ok()?.description
    }

    pub(super) fn summary(&self) -> Result<ModelSummary> {
        let config = &self.config;
        let components = self.components();
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let number = |keys: &[&str]| {
            let places = [&config["text_config"], config];
            keys.iter().find_map(|key| places.iter().find_map(|place| place[key].as_u64()))
        };
        let total = |part: fn(&Component) -> usize| (!components.is_empty()).then(|| components.iter().map(part).sum());
        let modules: Vec<_> = match (&self.model, &self.catalog) {
            (Ok(model), _) => model.trainable_targets().into_iter().map(|target| target.name).collect(),
            (_, catalog) => {
                let weights = catalog.iter().flat_map(|catalog| catalog.weights.values());
                weights
                    .filter_map(|weight| Some(names::linear_module(&weight.name, weight.shape.len())?.to_owned()))
                    .collect()
            }
        };
        Ok(ModelSummary {
            model_type: text(&config["model_type"]),
            architecture: text(&config["architectures"][0]),
            layers: number(&["num_hidden_layers"]),
            hidden_size: number(&["hidden_size"]),
            experts: number(&["num_experts", "num_local_experts", "n_routed_experts"]),
            trainable: self.model.is_ok(),
            why_not_trainable: self.model.as_ref().err().map(|error| format!("{error:#}")),
            quantization: self.quantization(),
            shards: self.catalog.as_ref().map_or(0, |catalog| catalog.shards.len()),
            estimated: self.catalog.is_none(),
            parameters: total(|component| component.parameters),
            bytes: total(|component| component.bytes),
            lora_targets: names::targets(&modules, false),
            lora_vision_targets: names::targets(&modules, true),
            components,
        })
    }

    /// By component and format, largest first.
    fn components(&self) -> Vec<Component> {
        let mut sums = BTreeMap::new();
        let mut add = |name: &str, format: String, parameters: usize, bytes: usize| {
            let component = names::component(name);
            let empty = Component { component, format: format.clone(), parameters: 0, bytes: 0 };
            let sum = sums.entry((component, format)).or_insert(empty);
            sum.parameters += parameters;
            sum.bytes += bytes;
        };
        let schema = self.model.as_ref().ok().map(Model::schema);
        if let Some(catalog) = &self.catalog {
            // A tied weight counts once.
            let aliases: Vec<_> =
                schema.iter().flat_map(|schema| &schema.tensors).filter(|spec| spec.parameters() == 0).collect();
            for weight in catalog.weights.values() {
                let is_alias = schema
                    .is_some_and(|schema| aliases.iter().any(|spec| spec.name == schema.place(&weight.name).name));
                let parameters = if is_alias { 0 } else { weight.elements() };
                add(&weight.name, weight.format.to_string(), parameters, weight.stored_bytes());
            }
            for tensor in catalog.activation_scales.iter().chain(&catalog.others) {
                add("", "no weights".into(), 0, tensor.size());
            }
        } else if let Ok(model) = &self.model {
            let storage = announced_storage(self.source.folder(), model).unwrap_or_default();
            for spec in &model.schema().tensors {
                storage
                    .get(&spec.name)
                    .inspect(|stored| add(&spec.name, stored.format.into(), spec.parameters(), stored.bytes));
            }
        }
        let mut components = Vec::from_iter(sums.into_values());
        components.sort_by_key(|component| std::cmp::Reverse(component.bytes));
        components
    }
}

impl fmt::Display for ModelSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let class = self.architecture.as_ref().map_or(String::new(), |class| format!(" ({class})"));
        field(f, "architecture", format_args!("{}{class}", self.model_type.as_deref().unwrap_or("unnamed")))?;
        let sizes = [(self.layers, "layers"), (self.hidden_size, "wide"), (self.experts, "experts")];
        let sizes: Vec<_> = sizes.iter().filter_map(|(count, unit)| Some(format!("{} {unit}", (*count)?))).collect();
        if !sizes.is_empty() {
            field(f, "decoder", sizes.join(", "))?;
        }
        let trainable = self.why_not_trainable.as_ref().map_or("yes".into(), |reason| format!("no: {reason}"));
        field(f, "vlft trains it", trainable)?;
        if let Some(quantization) = &self.quantization {
            field(f, "config says", quantization)?;
        }
        match (self.estimated, self.components.is_empty()) {
            (false, _) => field(f, "shards", self.shards)?,
            (true, true) => field(f, "shards", "none here")?,
            (true, false) => field(f, "shards", "none here, so the sizes follow from config.json")?,
        }
        list(f, "LoRA targets", &self.lora_targets)?;
        list(f, "vision targets", &self.lora_vision_targets)?;
        let (Some(parameters), Some(bytes)) = (self.parameters, self.bytes) else { return Ok(()) };
        writeln!(f, "\n  {:<16}{:<26}{:>16}{:>14}", "component", "format", "parameters", "size")?;
        let total = Component { component: "all", format: String::new(), parameters, bytes };
        for Component { component, format, parameters, bytes } in self.components.iter().chain([&total]) {
            let parameters = HumanCount(*parameters as u64).to_string();
            let size = human_bytes(*bytes as u64);
            writeln!(f, "  {component:<16}{format:<26}{parameters:>16}{size:>14}")?;
        }
        Ok(())
    }
}
