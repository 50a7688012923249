//! The tokenizer classes of the Qwen families, and the tokens around their boxes.

use vlft_data::{Coordinates, Grounding, TokenizerClass, TokenizerSpec};

const QWEN2: TokenizerClass = TokenizerClass {
    name: "Qwen2Tokenizer",
    pattern: r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    overrides_file: false,
};

/// Unlike Qwen2's, this pattern keeps combining marks (`\p{M}`) with their letters.
const QWEN3_5: TokenizerClass = TokenizerClass {
    name: "Qwen3_5Tokenizer",
    pattern: concat!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
    overrides_file: true,
};

pub(super) const FROM_CONFIG: TokenizerSpec = TokenizerSpec::OneOf(&[QWEN2, QWEN3_5]);
pub(super) const ALWAYS_QWEN3_5: TokenizerSpec = TokenizerSpec::Always(&QWEN3_5);

const BOX_TOKENS: &[&str] =
    &["<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>", "<|quad_start|>", "<|quad_end|>"];

pub(super) fn grounding(coordinates: Coordinates) -> Grounding {
    Grounding { tokens: BOX_TOKENS, coordinates: Some(coordinates) }
}
