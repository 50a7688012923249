//! What vLLM needs in order to apply a whole adapter. It loads many that it then ignores, in part or altogether.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

use super::ModelLayout;
use crate::adapter::stored::{AdapterLayout, Lora, Update};
use crate::display::first_few;
use crate::names::{self, DOWN, FORGET_GATE, GATE_UP};

/// The values that `--max-lora-rank` takes, from its default up to the one below `HIGHEST_RANK`.
const RANKS: [usize; 6] = [16, 32, 64, 128, 256, 320];
const HIGHEST_RANK: usize = 512;
/// The prefixes that a key can have in a model of transformers.
const ROOTS: [&str; 7] =
    ["model.", "visual.", "lm_head", "language_model.", "vision_tower.", "multi_modal_projector.", "transformer."];

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct VllmFit {
    /// The arguments that `vllm serve` needs besides `--enable-lora`.
    pub flags: Vec<String>,
    /// Why vLLM would refuse the adapter, or ignore some of it. Empty if it fits.
    pub obstacles: Vec<String>,
}

/// `config` is the model's config.json, or null if no model is known.
pub fn vllm_fit(adapter: &Lora, config: &Value) -> VllmFit {
    let layout = ModelLayout::of(config);
    let updates = adapter.updates();
    let rank = adapter.largest_rank();
    let mut flags = Vec::new();
    if rank > RANKS[0] {
        let limit = RANKS.into_iter().find(|&limit| limit >= rank).unwrap_or(HIGHEST_RANK);
        flags.extend(["--max-lora-rank".to_owned(), limit.to_string()]);
    }
    if updates.iter().any(|update| names::is_vision(&update.target.name)) {
        flags.push("--enable-tower-connector-lora".to_owned());
    }
    if adapter.layout != AdapterLayout::Peft {
        return VllmFit { flags, obstacles: vec!["vLLM reads only PEFT's layout, which `vlft convert` writes".into()] };
    }

    let adapted: BTreeSet<_> = updates.iter().map(|update| update.target.name.as_str()).collect();
    let is_unpaired = |update: &Update| {
        let module = update.target.name.rsplit_once('.').map_or("", |(module, _)| module);
        let has = |stack| adapted.contains(format!("{module}.{stack}").as_str());
        update.target.experts.is_some() && !(has(GATE_UP) && has(DOWN))
    };
    let lacks_qkv = |update: &Update| {
        let module = update.target.name.strip_suffix(".in_proj_z");
        module.is_some_and(|module| !adapted.contains(format!("{module}.in_proj_qkv").as_str()))
    };
    let is_misnamed = |update: &Update| {
        let name = &update.target.name;
        !ROOTS.iter().any(|root| name.starts_with(root))
            || name.starts_with("model.model.")
            || (layout.vllm_ignores_old_prefix && name.starts_with("model.layers."))
    };
    let is_unmapped = |update: &Update| layout.vllm_ignores_vision_qkv && update.target.name.ends_with(".attn.qkv");
    let is_refused_stack = |update: &Update| layout.vllm_refuses_expert_stacks && update.target.experts.is_some();
    type Applies<'a> = &'a dyn Fn(&Update) -> bool;
    let rules: [(&str, Applies); 9] = [
        ("has no name for the matrices in forget_gate", &|update| update.target.name.contains(FORGET_GATE)),
        (
            "takes this architecture's experts only with --enable-mixed-moe-lora-format and is_3d_lora_weight",
            &is_refused_stack,
        ),
        ("ignores an adapter on the vision tower's qkv in this architecture", &is_unmapped),
        ("ignores an adapter on a convolution", &Update::is_convolution),
        ("ignores keys with another prefix than the model's", &is_misnamed),
        ("needs both gate_up_proj and down_proj of the experts adapted", &is_unpaired),
        ("fails on in_proj_z without in_proj_qkv", &lacks_qkv),
        ("misreads the swapped factors that PEFT 0.18 saves for experts", &|update| update.is_swapped),
        ("takes no rank above 512", &|update| update.rank > HIGHEST_RANK),
    ];
    let broken = rules.into_iter().map(|(rule, applies)| {
        (rule, updates.iter().filter(|update| applies(update)).map(|update| update.target.name.clone()).collect())
    });
    // PEFT saves a copy of an adapted embedding or head, which vLLM skips.
    let is_base_layer = |key: &&String| key.ends_with(".base_layer.weight");
    let whole: Vec<_> = adapter.contents.replacements.values().filter(|key| !is_base_layer(key)).cloned().collect();
    let broken =
        broken.chain([("refuses tensors that were trained whole", whole)]).filter(|(_, modules)| !modules.is_empty());
    let obstacles = broken.map(|(rule, modules)| format!("vLLM {rule}: {}", first_few(&modules)));
    VllmFit { flags, obstacles: unloadable(&config["quantization_config"]).into_iter().chain(obstacles).collect() }
}

/// Why vLLM 0.32 does not load a model with this `quantization_config`. None if it does.
fn unloadable(quantization: &Value) -> Option<String> {
    let has_groups = |settings: &Value| settings["group_size"] != -1;
    let values = |key: &str| quantization[key].as_object().into_iter().flat_map(|groups| groups.values());
    let is_reordered =
        values("dynamic").chain([quantization]).any(|settings| settings["desc_act"] == true && has_groups(settings))
            || values("config_groups")
                .any(|group| matches!(group["weights"]["actorder"].as_str(), Some("group" | "dynamic")));
    if quantization["quant_method"] == "bitsandbytes" || quantization["load_in_4bit"] == true {
        return Some("vLLM loads bitsandbytes weights only with a plugin".into());
    }
    is_reordered.then(|| "vLLM refuses weights whose groups are in activation order (desc_act)".into())
}
