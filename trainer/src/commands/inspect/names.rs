//! What a weight's name says about it, in any family's naming.

use std::collections::BTreeSet;

const VISION: &str = "vision tower";
const EXPERTS: &str = "experts";
const ATTENTION: &str = "attention";
const MLP: &str = "mlp";

/// The first that has a part of the name counts.
const COMPONENTS: [(&str, &[&str]); 6] = [
    ("draft layers", &["mtp"]),
    (EXPERTS, &["experts", "switch_mlp"]),
    (ATTENTION, &["self_attn", "linear_attn"]),
    (MLP, &["mlp"]),
    ("embeddings", &["embed_tokens"]),
    ("output head", &["lm_head"]),
];

pub(super) fn component(name: &str) -> &'static str {
    if vlft_weights::export::is_vision(name) {
        return VISION;
    }
    let found = COMPONENTS.iter().find(|(_, parts)| name.split('.').any(|part| parts.contains(&part)));
    found.map_or("other", |(component, _)| component)
}

/// What `lora.targets` and `lora.vision_targets` would call these modules.
pub(super) fn targets<'a>(modules: impl Iterator<Item = &'a str>) -> [BTreeSet<String>; 2] {
    let mut targets = [BTreeSet::new(), BTreeSet::new()];
    for module in modules {
        targets[usize::from(component(module) == VISION)].insert(target(module).to_owned());
    }
    targets
}

/// The shortest end of a module's name that says what it is.
fn target(module: &str) -> &str {
    let mut ends = module.rmatch_indices('.').map(|(dot, _)| &module[dot + 1..]);
    let is_telling = |end: &&str| *end != "proj" && end.starts_with(char::is_alphabetic);
    if component(module) == EXPERTS { EXPERTS } else { ends.find(is_telling).unwrap_or(module) }
}

/// The module, if a weight of this name and so many dimensions looks like a linear layer's.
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
}
