//! How each config key is treated, beyond its type.

use super::values::SchemaSource;

/// How a key's value is parsed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Relative to the config file.
    InputPath,
    /// Relative to the working directory.
    OutputPath,
    /// One of a few words, in any letter case.
    Keyword,
    /// Stays a string on the command line, even if it looks like a number.
    Text,
    /// A list of module names.
    Names,
    /// Any TOML value.
    Toml,
}

/// How far a key's value must stay the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// It may differ between ranks, as it names local files or hardware. The files' contents are compared instead.
    Machine,
    /// It must be equal on all ranks, but a resume may change it.
    Launch,
    /// Not even a resume may change it, as the saved adapter, optimizer state or data position depends on it.
    Run,
}

/// A key that is not listed is [`Kind::Toml`] and [`Scope::Launch`].
const KEYS: [(&str, Kind, Scope); 36] = [
    ("model.id", Kind::InputPath, Scope::Machine),
    ("model.revision", Kind::Text, Scope::Machine),
    ("model.quantize", Kind::Keyword, Scope::Run),
    ("model.dtype", Kind::Keyword, Scope::Launch),
    ("model.device", Kind::Keyword, Scope::Machine),
    ("model.stream_experts", Kind::Keyword, Scope::Launch),
    ("data.train", Kind::InputPath, Scope::Machine),
    ("data.validation", Kind::InputPath, Scope::Machine),
    ("data.prompt", Kind::Text, Scope::Launch),
    ("data.thinking", Kind::Toml, Scope::Run),
    ("data.image_root", Kind::InputPath, Scope::Machine),
    ("data.image_column", Kind::Text, Scope::Launch),
    ("data.prompt_column", Kind::Text, Scope::Launch),
    ("data.answer_column", Kind::Text, Scope::Launch),
    ("data.messages_column", Kind::Text, Scope::Launch),
    ("data.encoding", Kind::Text, Scope::Launch),
    ("data.max_pixels", Kind::Toml, Scope::Run),
    ("data.longest_edge", Kind::Toml, Scope::Run),
    ("data.max_image_tokens", Kind::Toml, Scope::Run),
    ("data.shuffle", Kind::Toml, Scope::Run),
    ("data.augment", Kind::Toml, Scope::Run),
    ("data.trim_margins", Kind::Toml, Scope::Run),
    ("lora.rank", Kind::Toml, Scope::Run),
    ("lora.alpha", Kind::Toml, Scope::Run),
    ("lora.rslora", Kind::Toml, Scope::Run),
    ("lora.targets", Kind::Names, Scope::Launch),
    ("lora.vision_targets", Kind::Names, Scope::Launch),
    ("lora.init_from", Kind::InputPath, Scope::Machine),
    ("train.output_dir", Kind::OutputPath, Scope::Machine),
    ("train.feature_cache", Kind::OutputPath, Scope::Machine),
    ("train.schedule", Kind::Keyword, Scope::Launch),
    ("train.seed", Kind::Toml, Scope::Run),
    ("train.memory_limit", Kind::Text, Scope::Machine),
    ("train.parallel", Kind::Keyword, Scope::Launch),
    ("train.recompute", Kind::Keyword, Scope::Launch),
    ("generate.schema", Kind::InputPath, Scope::Machine),
];

/// The keys of a path or a text that may also be a list of those.
pub(super) const MAY_BE_LISTS: [&str; 3] = ["data.train", "data.validation", "data.answer_column"];

/// Whether `text` is a word that the key takes in place of a path.
pub(super) fn is_keyword(key: &str, text: &str) -> bool {
    key == "generate.schema" && !matches!(text.to_owned().into(), SchemaSource::File(_))
}

impl Kind {
    pub(crate) fn of(key: &str) -> Self {
        KEYS.iter().find(|(name, ..)| *name == key).map_or(Self::Toml, |&(_, kind, _)| kind)
    }

    pub(crate) fn is_path(self) -> bool {
        matches!(self, Self::InputPath | Self::OutputPath)
    }
}

impl Scope {
    pub(crate) fn of(key: &str) -> Self {
        KEYS.iter().find(|(name, ..)| *name == key).map_or(Self::Launch, |&(.., scope)| scope)
    }
}
