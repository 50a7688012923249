//! The names that different tools, and different versions of transformers, give to the same weight.

pub(crate) const GATE_UP: &str = "gate_up_proj";
pub(crate) const GATE: &str = "gate_proj";
pub(crate) const UP: &str = "up_proj";
pub(crate) const DOWN: &str = "down_proj";

/// The end of the name of a linear layer that lies inside a wrapper, as in `q_proj.linear`.
pub const WRAPPED: &str = ".linear";

/// A module that transformers puts around some matrices as it loads them.
pub(crate) const FORGET_GATE: &str = "forget_gate";
/// The convolutions that transformers joins into one `conv1d`.
const CONVOLUTIONS: [&str; 3] = ["q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight"];

/// Modules that only wrap the decoder. Tools nest them in different orders.
const WRAPPERS: [&str; 4] = ["model", "language_model", "text_model", "transformer"];
const TOWERS: [&str; 3] = ["visual", "vision_tower", "vision_model"];
const CONNECTORS: [&str; 3] = ["connector", "multi_modal_projector", "embed_vision"];

/// [transformers' prefix, MLX's prefix]. The first row that matches counts, in either direction.
const MLX_PREFIXES: &[[&str; 2]] = &[
    ["model.language_model.", "language_model.model."],
    ["model.text_model.layers.", "language_model.layers."],
    ["model.text_model.embed_tokens", "language_model.embed_tokens"],
    ["model.text_model.norm.", "language_model.norm."],
    ["model.visual.patch_embed.", "vision_tower.patch_embed."],
    ["model.visual.pos_embed.", "vision_tower.pos_embed."],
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

/// The part after the last dot.
pub(crate) fn leaf(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// A name that is the same whichever tool named the module or weight: `layers.0.mlp.up_proj`, or `visual.merger.fc1`.
pub(crate) fn canonical(name: &str) -> String {
    let name = without_mlx_experts(name.strip_suffix(".weight").unwrap_or(name));
    let parts: Vec<_> = name.split('.').filter(|&part| part != FORGET_GATE).collect();
    let wrappers = parts.iter().take_while(|part| WRAPPERS.contains(part) || TOWERS.contains(part)).count();
    let tower = parts[..wrappers].iter().any(|part| TOWERS.contains(part)).then_some(TOWERS[0]);
    Vec::from_iter(tower.into_iter().chain(parts[wrappers..].iter().copied())).join(".")
}

/// Whether a module is in the vision tower or its connector.
pub fn is_vision(name: &str) -> bool {
    name.split('.').any(|part| TOWERS.contains(&part) || CONNECTORS.contains(&part))
}

/// The number of the decoder's layer that a weight is in.
pub(crate) fn decoder_layer(name: &str) -> Option<u64> {
    canonical(name).strip_prefix("layers.")?.split('.').next()?.parse().ok()
}

/// Whether this is one of the decoder's matrices that NF4 and FP8 apply to.
pub(crate) fn is_projection(name: &str) -> bool {
    let name = canonical(name);
    name.starts_with("layers.") && ["_proj", ".in_proj_qkv", ".in_proj_z"].iter().any(|end| name.ends_with(end))
}

/// MLX's name for a module of transformers. `is_stack`: the module is a layer's experts. `is_multimodal`: the model has
/// a vision tower, so MLX keeps its decoder under `language_model`.
pub(crate) fn mlx_name(name: &str, is_stack: bool, is_multimodal: bool) -> String {
    let renamed =
        MLX_PREFIXES.iter().find_map(|[transformers, mlx]| Some(format!("{mlx}{}", name.strip_prefix(transformers)?)));
    let name = match renamed {
        Some(renamed) if is_multimodal => renamed,
        _ if is_multimodal && name.starts_with("model.") => format!("language_model.{name}"),
        _ => name.to_owned(),
    };
    let experts = MLX_EXPERTS.iter().find(|[transformers, _]| is_stack && name.contains(transformers));
    experts.map_or(name.clone(), |[transformers, mlx]| name.replace(transformers, mlx))
}

/// Whether this name of transformers occurs only in multimodal models.
pub(crate) fn is_multimodal(name: &str) -> bool {
    name != "lm_head" && MLX_PREFIXES.iter().any(|[transformers, _]| name.starts_with(transformers))
}

/// transformers' name for a module or weight of MLX. Any other name comes back unchanged.
pub fn transformers_name(name: &str) -> String {
    let renamed =
        MLX_PREFIXES.iter().find_map(|[transformers, mlx]| Some(format!("{transformers}{}", name.strip_prefix(mlx)?)));
    without_mlx_experts(renamed.as_deref().unwrap_or(name))
}

fn without_mlx_experts(name: &str) -> String {
    MLX_EXPERTS.iter().fold(name.to_owned(), |name, [transformers, mlx]| name.replace(mlx, transformers))
}

/// The shortest suffix that identifies a kind of module in `lora.targets`: `q_proj`, but `attn.proj` and `mlp.0`.
pub fn short_target_name(module: &str) -> &str {
    let mut suffixes = module.rmatch_indices('.').map(|(dot, _)| &module[dot + 1..]);
    suffixes
        .find(|suffix| !["proj", &WRAPPED[1..]].contains(suffix) && suffix.starts_with(char::is_alphabetic))
        .unwrap_or(module)
}

/// Where a stored weight lies among the tensors that transformers has in memory, which fuse all of a layer's experts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The tensor in memory that the weight is, or is a part of.
    pub name: String,
    /// Set if the weight is only this expert's matrix.
    pub expert: Option<usize>,
    /// Set if the weight is only the gate (0) or the up (1) half of each matrix's outputs.
    pub half: Option<usize>,
    /// Set if the weight is only the queries' (0), the keys' (1) or the values' (2) third of a convolution's channels.
    pub third: Option<usize>,
}

impl Place {
    /// Reads only the part of `name` that concerns experts or convolutions, and keeps its prefix.
    pub fn of(name: &str) -> Self {
        let whole = Self { name: name.to_owned(), expert: None, half: None, third: None };
        let convolution = CONVOLUTIONS.iter().enumerate().find_map(|(third, end)| {
            Some(Self { name: format!("{}conv1d.weight", name.strip_suffix(end)?), third: Some(third), ..whole })
        });
        convolution.or_else(|| Self::among_experts(name)).unwrap_or(whole)
    }

    fn among_experts(name: &str) -> Option<Self> {
        let (layer, rest) = name.rsplit_once(".experts.").or_else(|| name.rsplit_once(".switch_mlp."))?;
        let rest = rest.strip_suffix(".weight").unwrap_or(rest);
        let (matrix, expert) = match rest.split_once('.') {
            None => (rest, None),
            // Usually `3.up_proj`, but ModelOpt also writes `up_proj.3`.
            Some((first, second)) => match first.parse() {
                Ok(expert) => (second, Some(expert)),
                Err(_) => (first, Some(second.parse().ok()?)),
            },
        };
        let (fused, half) = match matrix {
            GATE => (GATE_UP, Some(0)),
            UP => (GATE_UP, Some(1)),
            GATE_UP | DOWN => (matrix, None),
            _ => return None,
        };
        Some(Self { name: format!("{layer}.experts.{fused}"), expert, half, third: None })
    }

    pub fn is_whole(&self) -> bool {
        self.expert.is_none() && self.half.is_none() && self.third.is_none()
    }
}
