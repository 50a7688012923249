//! What a weight's name says about it, in any family's naming.

use std::collections::BTreeSet;

use vlft_weights::{is_vision, short_target_name};

const VISION: &str = "vision tower";
const EXPERTS: &str = "experts";
const ATTENTION: &str = "attention";
const MLP: &str = "mlp";

/// A weight belongs to the first component that lists a dotted part of its name.
const COMPONENTS: [(&str, &[&str]); 7] = [
    ("audio tower", &["audio_tower", "embed_audio"]),
    ("draft layers", &["mtp"]),
    (EXPERTS, &["experts", "switch_mlp"]),
    (ATTENTION, &["self_attn", "linear_attn"]),
    (MLP, &["mlp"]),
    ("embeddings", &["embed_tokens", "embed_tokens_per_layer"]),
    ("output head", &["lm_head"]),
];

pub(super) fn component(name: &str) -> &'static str {
    if is_vision(name) {
        return VISION;
    }
    let found = COMPONENTS.iter().find(|(_, parts)| name.split('.').any(|part| parts.contains(&part)));
    found.map_or("other", |(component, _)| component)
}

/// What `lora.vision_targets`, if `vision` is set, or else `lora.targets` would call its share of these modules.
pub(super) fn targets(modules: &[String], vision: bool) -> BTreeSet<String> {
    let modules = modules.iter().filter(|module| is_vision(module) == vision);
    modules
        .map(|module| if component(module) == EXPERTS { EXPERTS } else { short_target_name(module) }.to_owned())
        .collect()
}

/// The weight's module, if its name and its number of dimensions are those of a linear layer.
pub(super) fn linear_module(name: &str, dimensions: usize) -> Option<&str> {
    let module = name.strip_suffix(".weight").unwrap_or(name);
    match component(name) {
        EXPERTS => (dimensions >= 2).then_some(module),
        VISION | ATTENTION | MLP => {
            (dimensions == 2 && !module.contains("embed") && !module.ends_with("gate")).then_some(module)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn gemmas_connector_is_part_of_the_vision_tower() {
        assert_eq!(super::component("model.embed_vision.embedding_projection.weight"), super::VISION);
    }

    #[test]
    fn an_audio_towers_attention_is_not_the_decoders() {
        let name = "model.audio_tower.layers.0.self_attn.q_proj.linear.weight";
        assert_eq!((super::component(name), super::linear_module(name, 2)), ("audio tower", None));
    }
}
