//! The names that different tools, and different versions of transformers, give to one and the same weight.

pub(crate) const GATE_UP: &str = "gate_up_proj";
pub(crate) const GATE: &str = "gate_proj";
pub(crate) const UP: &str = "up_proj";
pub(crate) const DOWN: &str = "down_proj";

/// Modules that only wrap a model, in whichever order.
const WRAPPERS: [&str; 4] = ["model", "language_model", "text_model", "transformer"];
const TOWERS: [&str; 3] = ["visual", "vision_tower", "vision_model"];
const TOWER: &str = "visual";
const CONNECTORS: [&str; 3] = ["connector", "multi_modal_projector", "embed_vision"];

/// Prefixes in transformers, each with MLX's. The first that matches counts, in either direction.
const MLX_PREFIXES: [[&str; 2]; 15] = [
    ["model.language_model.", "language_model.model."],
    ["model.text_model.layers.", "language_model.layers."],
    ["model.text_model.embed_tokens", "language_model.embed_tokens"],
    ["model.visual.blocks.", "vision_tower.blocks."],
    ["model.visual.merger.", "vision_tower.merger."],
    ["model.visual.deepstack_merger_list.", "vision_tower.deepstack_merger_list."],
    ["model.vision_tower.", "vision_tower."],
    ["model.vision_model.", "vision_model."],
    ["model.connector.", "connector."],
    ["model.multi_modal_projector.", "multi_modal_projector."],
    ["model.embed_vision.", "embed_vision."],
    ["model.audio_tower.", "audio_tower."],
    ["model.embed_audio.", "embed_audio."],
    ["lm_head", "language_model.lm_head"],
    // Before transformers 4.52.
    ["visual.", "vision_tower."],
];

/// The module of a layer's experts in transformers, and in MLX.
const MLX_EXPERTS: [[&str; 2]; 2] = [[".mlp.experts.", ".mlp.switch_mlp."], [".experts.", ".experts.switch_glu."]];

pub(crate) fn leaf(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// A name that is the same for a module or weight, whichever tool named it.
pub(crate) fn common(name: &str) -> String {
    let name = stack_in_transformers(name.strip_suffix(".weight").unwrap_or(name));
    let parts: Vec<_> = name.split('.').collect();
    let outer = parts.iter().take_while(|part| WRAPPERS.contains(part) || TOWERS.contains(part)).count();
    let tower = parts[..outer].iter().any(|part| TOWERS.contains(part)).then_some(TOWER);
    Vec::from_iter(tower.into_iter().chain(parts[outer..].iter().copied())).join(".")
}

/// Whether a module is in the vision tower or its connector.
pub fn is_vision(name: &str) -> bool {
    name.split('.').any(|part| TOWERS.contains(&part) || CONNECTORS.contains(&part))
}

/// Whether this is one of the decoder's matrices that NF4 and FP8 apply to.
pub(crate) fn is_projection(name: &str) -> bool {
    let name = common(name);
    name.starts_with("layers.") && ["_proj", ".in_proj_qkv", ".in_proj_z"].iter().any(|end| name.ends_with(end))
}

/// `is_multimodal`: the model keeps its decoder under `language_model`, whatever the name says.
pub(crate) fn in_mlx(name: &str, is_stack: bool, is_multimodal: bool) -> String {
    let renamed = MLX_PREFIXES.iter().find_map(|[ours, mlx]| Some(format!("{mlx}{}", name.strip_prefix(ours)?)));
    let name = match renamed {
        Some(renamed) if is_multimodal => renamed,
        _ if is_multimodal && name.starts_with("model.") => format!("language_model.{name}"),
        _ => name.to_owned(),
    };
    let experts = MLX_EXPERTS.iter().find(|[ours, _]| is_stack && name.contains(ours));
    experts.map_or(name.clone(), |[ours, mlx]| name.replace(ours, mlx))
}

/// Whether only a multimodal model has this name.
pub(crate) fn is_multimodal(name: &str) -> bool {
    name != "lm_head" && MLX_PREFIXES.iter().any(|[ours, _]| name.starts_with(ours))
}

pub(crate) fn in_transformers(name: &str) -> String {
    let renamed = MLX_PREFIXES.iter().find_map(|[ours, mlx]| Some(format!("{ours}{}", name.strip_prefix(mlx)?)));
    stack_in_transformers(renamed.as_deref().unwrap_or(name))
}

fn stack_in_transformers(name: &str) -> String {
    MLX_EXPERTS.iter().fold(name.to_owned(), |name, [ours, mlx]| name.replace(mlx, ours))
}
