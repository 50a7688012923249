//! Rewrites an adapter in another tool's layout.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use serde_json::{Value, json};

use super::encode::Float;
use crate::adapter::config::alpha_to_json;
use crate::adapter::stored::{AdapterLayout, LeftOut, Lora, Update, mlx, peft};
use crate::frozen::transposed;
use crate::names::{self, GATE, GATE_UP, UP};
use crate::tensors::{Declaration, TensorWriter};
use crate::{Adapter, AdapterSettings, Factors, Place, Staging, Target, files};

pub struct Conversion<'a> {
    pub adapter: &'a Lora,
    pub out: &'a Path,
    /// PEFT's or MLX's.
    pub to: AdapterLayout,
    /// From a single file, keep all the transformer's modules and not only its attention.
    pub include_mlp: bool,
    /// Files beside the adapter to copy along, if they exist.
    pub companions: &'a [&'a str],
}

#[derive(Debug, Serialize)]
pub struct Converted {
    pub modules: usize,
    /// The largest rank of any module.
    pub rank: usize,
    pub left_out: Vec<LeftOut>,
}

/// A module of the new adapter. Its pieces fill its rank one after another, and any rest is padded with zeros.
struct Module<'a> {
    target: Target,
    rank: usize,
    pieces: Vec<Piece<'a>>,
}

/// A range of an update's outputs, which go to the module's outputs from `start` on.
struct Piece<'a> {
    update: &'a Update,
    outputs: Range<usize>,
    start: usize,
}

impl Conversion<'_> {
    pub fn run(&self) -> Result<Converted> {
        let adapter = self.adapter;
        let path = adapter.path().display();
        let mut left_out = adapter.contents.left_out.clone();
        let whole = adapter.contents.replacements.values().cloned();
        left_out.extend(whole.map(|key| LeftOut { key, reason: "a whole tensor, which only `vlft merge` takes" }));
        let mut modules = match (adapter.layout, self.to) {
            (AdapterLayout::SingleFile, AdapterLayout::Peft) => self.for_vllm_omni(&mut left_out)?,
            (AdapterLayout::Mlx, AdapterLayout::Peft) => from_mlx(adapter.updates())?,
            (AdapterLayout::Peft, AdapterLayout::Mlx) => for_mlx(adapter)?,
            (from, to) if from == to && to != AdapterLayout::SingleFile => {
                adapter.updates().iter().map(|update| Module::whole(update, update.target.name.clone())).collect()
            }
            _ => bail!("{path} is a diffusion model's LoRA, which converts only with --to peft"),
        };
        let rank = modules.iter().map(|module| module.rank).max().unwrap_or_default();
        if self.to == AdapterLayout::Mlx {
            modules.iter_mut().for_each(|module| module.rank = rank);
        }
        let scale = most_common_scale(&modules);
        let (name, config, format) = match self.to {
            AdapterLayout::Mlx => (mlx::WEIGHTS, mlx_config(&modules, rank, scale)?, "mlx"),
            _ => (Adapter::WEIGHTS, self.peft_config(&modules, rank, scale), "pt"),
        };

        let staging = Staging::create(self.out)?;
        let tensors: Vec<_> = modules.iter().map(|module| self.declare(module, &modules, scale)).collect();
        let metadata = [("format".to_owned(), format.to_owned())].into();
        let writer = TensorWriter::create(&staging.path(name), tensors.concat(), &metadata)?;
        for (module, tensors) in modules.iter().zip(&tensors) {
            let float = self.float(module, scale);
            for (tensor, mut values) in tensors.iter().zip(self.stored(module, module.factors(adapter, scale)?)) {
                writer.write(&tensor.name, 0, &float.encode(&mut values))?;
            }
        }
        writer.finish()?;
        for name in self.companions.iter().filter(|name| adapter.path().with_file_name(name).exists()) {
            files::copy(&adapter.path().with_file_name(name), &staging.path(name))?;
        }
        files::write_json(&staging.path(Adapter::CONFIG), &config)?;
        staging.publish(Adapter::CONFIG)?;
        left_out.sort_by(|a, b| (a.reason, &a.key).cmp(&(b.reason, &b.key)));
        Ok(Converted { modules: modules.len(), rank, left_out })
    }

    /// vLLM-Omni's names start at the pipeline, so with `transformer.`, and it has `to_out` for diffusers' `to_out.0`.
    fn for_vllm_omni(&self, left_out: &mut Vec<LeftOut>) -> Result<Vec<Module<'_>>> {
        let mut modules = Vec::new();
        for update in self.adapter.updates() {
            let name = &update.target.name;
            if self.include_mlp || name.split('.').any(|part| part.contains("attn") || part == "attention") {
                let name = name.strip_suffix(".to_out.0").map_or(name.clone(), |module| format!("{module}.to_out"));
                modules.push(Module::whole(update, format!("transformer.{name}")));
            } else {
                let alpha = update.keys[0].rsplit_once(".lora").map(|(module, _)| format!("{module}.alpha"));
                let alpha = alpha.filter(|key| self.adapter.file.tensors.contains_key(key));
                let keys = update.keys.iter().cloned().chain(alpha);
                left_out.extend(keys.map(|key| LeftOut { key, reason: "not attention; --include-mlp keeps it" }));
            }
        }
        ensure!(!modules.is_empty(), "{} adapts no attention; add --include-mlp", self.adapter.path().display());
        Ok(modules)
    }

    /// All modules get the same `scale`, so the result does not depend on whether a reader applies `alpha_pattern`.
    fn peft_config(&self, modules: &[Module], rank: usize, scale: f64) -> Value {
        let is_diffusion = self.adapter.layout == AdapterLayout::SingleFile;
        let mut plain = BTreeSet::new();
        let mut stacks = BTreeSet::new();
        for Target { name, experts, .. } in modules.iter().map(|module| &module.target) {
            let list = if experts.is_some() { &mut stacks } else { &mut plain };
            list.insert(if is_diffusion { name_in_block(name) } else { name });
        }
        let source = &self.adapter.config;
        let base = ["base_model_name_or_path", "model"].iter().find_map(|key| source[key].as_str());
        // Going through f32 removes the rounding error of `alpha / rank`, so that a whole alpha stays whole.
        let alpha = |rank: usize| f64::from((scale * rank as f64) as f32);
        let mut config =
            AdapterSettings { rank, alpha: alpha(rank), dropout: 0.0, rslora: false }.config(base, &plain, &stacks);
        for Module { target, rank: module_rank, .. } in modules.iter().filter(|module| module.rank != rank) {
            config["rank_pattern"][&target.name] = json!(module_rank);
            config["alpha_pattern"][&target.name] = alpha_to_json(alpha(*module_rank));
        }
        if source["fan_in_fan_out"] == true {
            config["fan_in_fan_out"] = true.into();
        }
        config
    }

    /// Factors that are only rearranged keep their type. Those that are rescaled or joined are written in f32.
    fn float(&self, module: &Module, scale: f64) -> Float {
        let [Piece { update, .. }] = &module.pieces[..] else { return Float::F32 };
        let [a, b] = update.keys.each_ref().map(|key| self.adapter.file.tensors[key].dtype);
        Float::of(a).filter(|_| a == b && update.scale == scale).unwrap_or(Float::F32)
    }

    fn declare(&self, module: &Module, all: &[Module], scale: f64) -> [Declaration; 2] {
        let Module { target, rank, .. } = module;
        let dtype = self.float(module, scale).dtype();
        let (names, shapes) = if self.to == AdapterLayout::Mlx {
            let shapes = match target.experts {
                Some(experts) => [vec![experts, *rank, target.inputs()], vec![experts, target.outputs, *rank]],
                None => [vec![target.inputs(), *rank], vec![*rank, target.outputs]],
            };
            (mlx::SUFFIXES.map(|suffix| format!("{}{suffix}", target.name)), shapes)
        } else {
            let peft_module = target.peft_module(|name| all.iter().any(|module| module.target.name == name));
            (peft::keys(&peft_module, module.is_embedding()), target.peft_shapes(*rank))
        };
        [0, 1].map(|at| Declaration { name: names[at].clone(), dtype, shape: shapes[at].clone() })
    }

    /// `A` and `B` in the order of the new layout.
    fn stored(&self, Module { target, rank, .. }: &Module, Factors { a, b }: Factors) -> [Vec<f32>; 2] {
        match self.to {
            AdapterLayout::Mlx if target.experts.is_some() => [a, transposed(&b, *rank, target.outputs)],
            AdapterLayout::Mlx => [transposed(&a, *rank, target.inputs()), b],
            _ => [a, target.b_for_peft(*rank, &b)],
        }
    }
}

impl<'a> Module<'a> {
    fn whole(update: &'a Update, name: String) -> Self {
        Self::part(update, name, 0..update.target.outputs)
    }

    fn part(update: &'a Update, name: String, outputs: Range<usize>) -> Self {
        let target = Target { name, outputs: outputs.len(), ..update.target.clone() };
        Self { target, rank: update.rank, pieces: vec![Piece { update, outputs, start: 0 }] }
    }

    fn is_embedding(&self) -> bool {
        self.pieces[0].update.is_embedding
    }

    /// Factors whose product, times `scale`, is the sum of the pieces' updates.
    fn factors(&self, adapter: &Lora, scale: f64) -> Result<Factors> {
        let inputs = self.target.inputs();
        let outputs = self.target.outputs;
        let mut a = vec![0.0; self.target.matrices() * self.rank * inputs];
        let mut b = vec![0.0; self.target.matrices() * self.rank * outputs];
        let mut first_rank = 0;
        for Piece { update, outputs: piece_outputs, start } in &self.pieces {
            let factors = adapter.factors(update)?;
            let ratio = (update.scale / scale) as f32;
            let rows = factors.a.chunks(inputs).zip(factors.b.chunks(update.target.outputs));
            for (from, (a_row, b_row)) in rows.enumerate() {
                let to = from / update.rank * self.rank + first_rank + from % update.rank;
                a[to * inputs..][..inputs].copy_from_slice(a_row);
                let b_out = b[to * outputs + start..].iter_mut();
                b_out.zip(&b_row[piece_outputs.clone()]).for_each(|(out, value)| *out = value * ratio);
            }
            first_rank += update.rank;
        }
        Ok(Factors { a, b })
    }
}

/// MLX keeps the experts' gate and up matrices in two stacks, so a fused update is split, and both get its `A`.
fn for_mlx(adapter: &Lora) -> Result<Vec<Module<'_>>> {
    let class = adapter.config["auto_mapping"]["base_model_class"].as_str().unwrap_or_default();
    let is_multimodal = class.ends_with("ForConditionalGeneration")
        || adapter.updates().iter().any(|update| names::is_multimodal(&update.target.name));
    let mut modules = Vec::new();
    for update in adapter.updates() {
        let Target { name, experts, outputs, .. } = &update.target;
        let path = adapter.path().display();
        ensure!(!update.is_convolution(), "{path} adapts {name}, but MLX adapts no convolution; use `vlft merge`");
        let is_one_expert = Place::of(name).expert.is_some();
        ensure!(!is_one_expert, "{path} adapts {name}, but MLX adapts experts only all together; use `vlft merge`");
        let name = names::mlx_name(name, experts.is_some(), is_multimodal);
        match name.strip_suffix(GATE_UP).filter(|_| experts.is_some()) {
            Some(module) => modules.extend([
                Module::part(update, format!("{module}{GATE}"), 0..outputs / 2),
                Module::part(update, format!("{module}{UP}"), outputs / 2..*outputs),
            ]),
            None => modules.push(Module::whole(update, name)),
        }
    }
    Ok(modules)
}

/// MLX's gate and up stacks have different `A`s, so the fused stack needs the sum of their ranks.
fn from_mlx(updates: &[Update]) -> Result<Vec<Module<'_>>> {
    let mut modules = BTreeMap::<String, Module>::new();
    for update in updates {
        let name = names::transformers_name(&update.target.name);
        let outputs = update.target.outputs;
        let half = [(GATE, 0), (UP, outputs)].into_iter().find(|(leaf, _)| names::leaf(&name) == *leaf);
        let (target, start) = match half.filter(|_| update.target.experts.is_some()) {
            Some((leaf, start)) => {
                let name = format!("{}{GATE_UP}", &name[..name.len() - leaf.len()]);
                (Target { name, outputs: 2 * outputs, ..update.target.clone() }, start)
            }
            None => (Target { name, ..update.target.clone() }, 0),
        };
        let empty = Module { target: target.clone(), rank: 0, pieces: Vec::new() };
        let module = modules.entry(target.name.clone()).or_insert(empty);
        ensure!(module.target == target, "{} differs in shape from the rest of {}", update.keys[0], target.name);
        module.rank += update.rank;
        module.pieces.push(Piece { update, outputs: 0..outputs, start });
    }
    Ok(modules.into_values().collect())
}

fn mlx_config(modules: &[Module], rank: usize, scale: f64) -> Result<Value> {
    let keys: Vec<_> = modules.iter().map(|module| module.target.name.as_str()).collect();
    let mut parameters = json!({"rank": rank, "scale": scale, "dropout": 0.0});
    // mlx-vlm's `keys` can list only linear layers. Without `keys` it adapts every layer of the decoder, and those that
    // the file lacks have a zero update.
    let is_linear = |module: &Module| module.target.experts.is_none() && !module.is_embedding();
    if modules.iter().all(is_linear) || !keys.iter().any(|key| key.starts_with("language_model.")) {
        parameters["keys"] = json!(keys);
    } else if let Some(key) = keys.iter().find(|key| !names::canonical(key).starts_with("layers.")) {
        bail!(
            "mlx-vlm adapts no embedding, and experts only with the decoder's layers, not with {key}; use `vlft merge`"
        );
    }
    Ok(json!({"fine_tune_type": "lora", "num_layers": -1, "lora_parameters": parameters}))
}

/// The scale with which the fewest factors must be rescaled.
fn most_common_scale(modules: &[Module]) -> f64 {
    let mut counts = BTreeMap::<u64, usize>::new();
    for piece in modules.iter().flat_map(|module| &module.pieces).filter(|piece| piece.update.scale != 0.0) {
        *counts.entry(piece.update.scale.to_bits()).or_default() += 1;
    }
    counts.into_iter().max_by_key(|&(_, count)| count).map_or(1.0, |(bits, _)| f64::from_bits(bits))
}

/// A diffusion module's entry in `target_modules`: `to_q` for attention, and else its name in the block,
/// `img_mlp.net.2`.
fn name_in_block(name: &str) -> &str {
    if names::leaf(name).contains('_') && name.contains("attn") {
        return names::leaf(name);
    }
    let after_number =
        name.match_indices('.').map(|(at, _)| at).find(|&at| name[..at].ends_with(|c: char| c.is_ascii_digit()));
    after_number.map_or(name, |at| &name[at + 1..])
}
