//! The table of layouts: what merging and serving must know about a `model_type`, beyond what its tensors show.
//!
//! MLX's prefixes need no `model_type`. They are in `names`, as the loader uses them too.

use serde_json::Value;

#[derive(Clone, Copy, Default)]
pub struct ModelLayout {
    /// transformers reads the experts only as stacks. Quantizers save them one by one.
    pub(super) needs_stacked_experts: bool,
    /// Those stacks are [experts, inputs, outputs].
    pub(super) has_transposed_stacks: bool,
    /// The FP8 release has a matrix for each expert, so loaders expect that of FP8.
    pub(super) has_unstacked_fp8_experts: bool,
    /// The decoder has always been under `model.language_model`, so vLLM ignores adapter keys under `model.layers`.
    pub(super) vllm_ignores_old_prefix: bool,
    /// vLLM's `packed_modules_mapping` has no entry for the vision tower's `qkv`, so it ignores an adapter there.
    pub(super) vllm_ignores_vision_qkv: bool,
    /// vLLM takes PEFT's stacks of experts only with a flag, and with a field in each request that loads them.
    pub(super) vllm_refuses_expert_stacks: bool,
    /// The `--reasoning-parser` of vLLM for a model that thinks.
    pub reasoning_parser: &'static str,
    /// llama.cpp's name for the decoder.
    pub gguf_architecture: Option<&'static str>,
    /// llama.cpp's RoPE pairs neighbouring channels, so its converter interleaves the halves of each q and k head.
    pub(super) gguf_interleaves_heads: bool,
    /// How llama.cpp's images differ from transformers'.
    pub llama_cpp_images: &'static str,
}

impl ModelLayout {
    /// `config` is a model's config.json, or null if the model is unknown.
    pub fn of(config: &Value) -> Self {
        let usual = Self { reasoning_parser: "qwen3", ..Self::default() };
        let resized = Self { llama_cpp_images: "resizes pages with another filter", ..usual };
        let qwen3 = |name| Self { vllm_ignores_old_prefix: true, gguf_architecture: Some(name), ..resized };
        match config["model_type"].as_str().unwrap_or_default() {
            "qwen2_5_vl" => Self { gguf_architecture: Some("qwen2vl"), ..resized },
            "qwen3_vl" | "qwen3_vl_text" => qwen3("qwen3vl"),
            "qwen3_vl_moe_text" => qwen3("qwen3vlmoe"),
            "qwen3_vl_moe" => Self {
                needs_stacked_experts: true,
                has_transposed_stacks: true,
                vllm_ignores_vision_qkv: true,
                ..qwen3("qwen3vlmoe")
            },
            "qwen3_5" => qwen3("qwen35"),
            "qwen3_5_moe" => Self { has_unstacked_fp8_experts: true, ..qwen3("qwen35moe") },
            "idefics3" | "smolvlm" => Self {
                gguf_architecture: Some("llama"),
                gguf_interleaves_heads: true,
                llama_cpp_images: "pads a page with black where training stretched it, and adds white space to the prompt",
                ..usual
            },
            "gemma4" => Self { needs_stacked_experts: true, reasoning_parser: "gemma4", ..usual },
            "glm5_next" => Self {
                has_unstacked_fp8_experts: true,
                vllm_refuses_expert_stacks: true,
                reasoning_parser: "glm45",
                ..usual
            },
            _ => usual,
        }
    }
}
