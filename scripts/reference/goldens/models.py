"""What each tiny model is: its settings files, its tokenizer and how its weights are stored."""

from dataclasses import dataclass
from typing import Literal

import torch
from tokenizers import Tokenizer

from goldens import gemma4, glm5_next, templates, vocabulary

QWEN = vocabulary.qwen_tokenizer()
SMOLVLM = vocabulary.smolvlm_tokenizer()
SPARE_EMBEDDINGS = 11  # published models have more embedding rows than tokens
PATCH = 4
# Channels differ, so that swapping them shows.
NORMALISATION = {"image_mean": [0.45, 0.5, 0.4], "image_std": [0.3, 0.25, 0.35]}
# With the published RoPE bases, most frequencies would hardly turn within a hundred tokens.
ROPE_THETA = 50.0

QWEN_STOP_IDS = {"bos_token_id": QWEN.token_to_id("<|endoftext|>"), "eos_token_id": QWEN.token_to_id("<|im_end|>")}
QWEN_VISION_IDS = {
    "image_token_id": QWEN.token_to_id("<|image_pad|>"),
    "video_token_id": QWEN.token_to_id("<|video_pad|>"),
    "vision_start_token_id": QWEN.token_to_id("<|vision_start|>"),
    "vision_end_token_id": QWEN.token_to_id("<|vision_end|>"),
}
QWEN_PATCHES = {"patch_size": PATCH, "temporal_patch_size": 2}
QWEN_IMAGES = {"image_processor_type": "Qwen2VLImageProcessor", "merge_size": 2, **QWEN_PATCHES, **NORMALISATION}
QWEN_GENERATION = {"eos_token_id": [QWEN_STOP_IDS["eos_token_id"], QWEN_STOP_IDS["bos_token_id"]]}
# A family-specific tokenizer class would replace the pre-tokenizer that tokenizer.json describes.
GENERIC_TOKENIZER = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
QWEN_TOKENIZER = {**GENERIC_TOKENIZER, "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}

Layout = Literal["plain", "qwen2.5-shards", "experts-in-out", "fp8", "resaved", "qwen3.5", "qwen3.5-fp8", "glm-fp8"]


@dataclass(frozen=True)
class Model:
    name: str
    tokenizer: Tokenizer
    files: dict[str, dict | str]  # JSON or text, by file name
    layout: Layout = "plain"
    dtype: torch.dtype = torch.bfloat16


def decoder(tokenizer: Tokenizer) -> dict:
    return {
        "vocab_size": tokenizer.get_vocab_size() + SPARE_EMBEDDINGS,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": ROPE_THETA,
        "max_position_embeddings": 4096,
    }


def qwen2_5_files() -> dict[str, dict | str]:
    config = {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": True,
        **decoder(QWEN),
        "rope_scaling": {"type": "mrope", "mrope_section": [1, 3, 4]},
        **QWEN_STOP_IDS,
        **QWEN_VISION_IDS,
        "vision_config": {
            "depth": 3,
            "fullatt_block_indexes": [1],
            "window_size": 8 * PATCH,  # four tokens a side, which most of the images do not fill evenly
            "hidden_size": 24,
            "intermediate_size": 37,
            "out_hidden_size": 64,
            "num_heads": 2,
            "hidden_act": "silu",
            "in_chans": 3,
            "spatial_merge_size": 2,
            "tokens_per_second": 2,
            **QWEN_PATCHES,
        },
    }
    images = {"processor_class": "Qwen2_5_VLProcessor", "min_pixels": 1024, "max_pixels": 4096, **QWEN_IMAGES}
    return {
        "config.json": config,
        "generation_config.json": QWEN_GENERATION,
        "preprocessor_config.json": images,
        "tokenizer_config.json": {**QWEN_TOKENIZER, "chat_template": templates.TEXT_ONLY},
        "chat_template.json": {"chat_template": templates.QWEN2_5},
    }


def qwen3_files(text: dict, vision: dict, dtype: str = "bfloat16") -> dict[str, dict | str]:
    """The files of a Qwen3-VL without its template: dense and tied, or untied where `text` has experts."""
    has_experts = "num_experts" in text
    model_type = "qwen3_vl_moe" if has_experts else "qwen3_vl"
    text_config = {
        "model_type": f"{model_type}_text",
        "dtype": dtype,
        **decoder(QWEN),
        "head_dim": 16,
        "attention_bias": False,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 3, 1]},
        **QWEN_STOP_IDS,
        **text,
    }
    config = {
        "architectures": [f"Qwen3VL{'Moe' if has_experts else ''}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": not has_experts,
        **QWEN_VISION_IDS,
        "text_config": text_config,
        "vision_config": {
            "model_type": model_type,
            "depth": 2,
            "deepstack_visual_indexes": [0],
            "hidden_size": 16,
            "intermediate_size": 37,
            "out_hidden_size": text_config["hidden_size"],
            "num_heads": 2,
            "hidden_act": "gelu_pytorch_tanh",
            "in_channels": 3,
            "num_position_embeddings": 81,  # nine a side: some images have more patches, some fewer
            "spatial_merge_size": 2,
            **QWEN_PATCHES,
            **vision,
        },
    }
    size = {"shortest_edge": 1024, "longest_edge": 4096}
    return {
        "config.json": config,
        "generation_config.json": QWEN_GENERATION,
        "preprocessor_config.json": {"processor_class": "Qwen3VLProcessor", "size": size, **QWEN_IMAGES},
        "tokenizer_config.json": QWEN_TOKENIZER,
    }


def qwen3_dense_files() -> dict[str, dict | str]:
    # DeepStack features added after the last layer reach no supervised token, so two levels need three layers.
    text = {"num_hidden_layers": 3, "num_attention_heads": 8, "intermediate_size": 64}
    files = qwen3_files(text, {"depth": 3, "deepstack_visual_indexes": [0, 1], "hidden_size": 24})
    return files | {"tokenizer_config.json": {**QWEN_TOKENIZER, "chat_template": templates.QWEN3}}


def qwen3_thinking_files() -> dict[str, dict | str]:
    files = qwen3_files({"hidden_size": 32, "intermediate_size": 75}, {}, dtype="float32")
    return files | {"chat_template.jinja": templates.QWEN3_THINKING}


def qwen3_moe_files(expert_width: int, dense_layers: list[int], chosen: int = 2) -> dict[str, dict | str]:
    text = {
        "num_experts": 4,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": expert_width,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": dense_layers,
    }
    return qwen3_files(text, {}) | {"chat_template.json": {"chat_template": templates.QWEN3}}


def qwen3_5_files(layers: str, text: dict) -> dict[str, dict | str]:
    """`layers` has a letter for each layer: l for linear attention, and f for full."""
    suffix = "_moe" if "num_experts" in text else ""
    rope = {"rope_type": "default", "rope_theta": ROPE_THETA, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    hybrid = {
        "model_type": f"qwen3_5{suffix}_text",
        "num_hidden_layers": len(layers),
        "layer_types": [{"l": "linear_attention", "f": "full_attention"}[layer] for layer in layers],
        "full_attention_interval": 2,  # mlx-vlm reads only this
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        # With heads of 8 and 16, bf16 moves a gradient's norm by up to 4%, in transformers too: that would hide faults.
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 48,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": rope,
    }
    files = qwen3_files(hybrid | text, {"model_type": f"qwen3_5{suffix}", "deepstack_visual_indexes": []})
    config = files["config.json"]
    assert isinstance(config, dict)
    config["architectures"] = [f"Qwen3_5{'Moe' if suffix else ''}ForConditionalGeneration"]
    config["model_type"] = f"qwen3_5{suffix}"
    for key in ["rope_theta", "rope_scaling", *(["intermediate_size"] if suffix else [])]:
        del config["text_config"][key]
    return files | {"chat_template.jinja": templates.QWEN3_THINKING}


def qwen3_5_moe_files(chosen: int = 2) -> dict[str, dict | str]:
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    return qwen3_5_files("lf", {"num_experts": 4, "num_experts_per_tok": chosen, **sizes})


def smolvlm_files() -> dict[str, dict | str]:
    tile = 8 * PATCH
    scale_factor = 2
    padding = {"pad_token_id": SMOLVLM.token_to_id("<|im_end|>")}
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": False,
        "image_token_id": SMOLVLM.token_to_id("<image>"),
        **padding,
        "scale_factor": scale_factor,
        "text_config": {"model_type": "llama", **decoder(SMOLVLM), "head_dim": 16, "rms_norm_eps": 1e-5, **padding},
        "vision_config": {
            "model_type": "idefics3",
            "num_hidden_layers": 2,
            "hidden_size": 24,
            "intermediate_size": 37,
            "num_attention_heads": 2,
            "hidden_act": "gelu_pytorch_tanh",
            "layer_norm_eps": 1e-6,
            "num_channels": 3,
            "image_size": tile,
            "patch_size": PATCH,
        },
    }
    processor = {"processor_class": "Idefics3Processor"}
    images = {
        "image_processor_type": "Idefics3ImageProcessor",
        "do_image_splitting": True,
        "size": {"longest_edge": 3 * tile},
        "max_image_size": {"longest_edge": tile},
        "resample": 1,  # Lanczos
        **NORMALISATION,
    }
    named_tokens = {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"}
    return {
        "config.json": config,
        "generation_config.json": {"eos_token_id": SMOLVLM.token_to_id("<end_of_utterance>"), **padding},
        "preprocessor_config.json": processor | images,
        "processor_config.json": {**processor, "image_seq_len": (tile // PATCH // scale_factor) ** 2},
        "tokenizer_config.json": GENERIC_TOKENIZER | named_tokens,
        "chat_template.json": {"chat_template": templates.SMOLVLM},
    }


# Experts 32 wide make gate_up square and experts 64 wide make down square: neither shape alone gives the orientation.
MODELS = [
    Model("qwen2.5-vl", QWEN, qwen2_5_files(), "qwen2.5-shards"),
    Model("qwen3-vl", QWEN, qwen3_dense_files()),
    Model("qwen3-vl-thinking", QWEN, qwen3_thinking_files(), dtype=torch.float32),
    Model("qwen3-vl-moe", QWEN, qwen3_moe_files(32, dense_layers=[]), "experts-in-out"),
    Model("qwen3-vl-moe-fp8", QWEN, qwen3_moe_files(64, dense_layers=[]), "fp8"),
    Model("qwen3-vl-moe-resaved", QWEN, qwen3_moe_files(32, dense_layers=[0]), "resaved", torch.float16),
    Model("qwen3.5", QWEN, qwen3_5_files("lfl", {"intermediate_size": 64}), "qwen3.5"),
    Model("qwen3.5-moe", QWEN, qwen3_5_moe_files(), "qwen3.5"),
    Model("qwen3.5-moe-fp8", QWEN, qwen3_5_moe_files(), "qwen3.5-fp8"),
    Model("smolvlm", SMOLVLM, smolvlm_files()),
    Model("gemma4-e", gemma4.TOKENIZER, gemma4.small_files()),
    Model("gemma4", gemma4.TOKENIZER, gemma4.large_files(), "resaved"),
    Model("gemma4-moe", gemma4.TOKENIZER, gemma4.large_files(chosen_experts=2)),
    Model("glm5-next", glm5_next.TOKENIZER, glm5_next.choosing_files(), "glm-fp8"),
    # Every token goes to every expert, so that rounding to bf16 cannot change the routing.
    Model("all-experts-qwen3-vl", QWEN, qwen3_moe_files(64, dense_layers=[], chosen=4), "fp8"),
    Model("all-experts-qwen3.5", QWEN, qwen3_5_moe_files(chosen=4), "qwen3.5-fp8"),
    Model("gemma4-all-experts", gemma4.TOKENIZER, gemma4.large_files(chosen_experts=4)),
    Model("glm5-all-experts", glm5_next.TOKENIZER, glm5_next.smooth_files(), "resaved"),
]
