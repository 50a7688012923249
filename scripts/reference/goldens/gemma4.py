"""The tiny Gemma 4 models: their settings files, and the tensors that only this family has."""

import torch

from goldens import templates, vocabulary

TOKENIZER = vocabulary.gemma_tokenizer()
PATCH = 2
LAYER_TYPES = {"s": "sliding_attention", "f": "full_attention"}
NAMED_TOKENS = {
    "pad_token": "<pad>",
    "eos_token": "<eos>",
    "bos_token": "<bos>",
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}


def files(layers: str, text: dict, vision: dict, template: str) -> dict[str, dict | str]:
    """`layers` has a letter for each layer: s for sliding attention, and f for full."""
    ids = {f"{name}_id": TOKENIZER.token_to_id(token) for name, token in NAMED_TOKENS.items()}
    text_ids = {name: ids.pop(name) for name in ("pad_token_id", "eos_token_id", "bos_token_id")}
    stops = [text_ids["eos_token_id"], TOKENIZER.token_to_id("<turn|>")]
    text_config = {
        "vocab_size": TOKENIZER.get_vocab_size(),
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": len(layers),
        "layer_types": [LAYER_TYPES[layer] for layer in layers],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "global_head_dim": 24,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "sliding_window": 19,  # shorter than an image, and than the recorded answers
        "final_logit_softcapping": 4.0,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {"rope_type": "proportional", "rope_theta": 300.0, "partial_rotary_factor": 0.25},
        },
        **text_ids,
        **text,
    }
    vision_config = {
        "num_hidden_layers": 2,
        "hidden_size": 24,
        "intermediate_size": 37,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "patch_size": PATCH,
        "position_embedding_size": 210,  # the longest side at the smallest budget
        "default_output_length": 70,
        **vision,
    }
    config = {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "dtype": "bfloat16",
        "video_token_id": TOKENIZER.token_to_id("<|video|>"),
        "eos_token_id": stops,
        **ids,
        "text_config": text_config,
        "vision_config": vision_config,
    }
    processor = {
        "processor_class": "Gemma4Processor",
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": PATCH, "max_soft_tokens": 70},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    return {
        "config.json": config,
        "generation_config.json": {"eos_token_id": stops},
        "processor_config.json": processor,
        "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", **NAMED_TOKENS},
        "chat_template.jinja": template,
    }


def small_files() -> dict[str, dict | str]:
    """As E2B. Two layers of each type have keys, so that sharing those of the wrong one shows."""
    text = {
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": TOKENIZER.get_vocab_size(),
    }
    return files("sfsfssf", text, {"use_clipped_linears": True}, templates.GEMMA4)


def large_files(chosen_experts: int = 0) -> dict[str, dict | str]:
    """As 31B, or with experts as 26B-A4B."""
    text: dict = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
    if chosen_experts:
        text |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": chosen_experts}
        text |= {"moe_intermediate_size": 64}
    return files("sf" if chosen_experts else "sfsf", text, {"standardize": True}, templates.GEMMA4_WITH_EMPTY_THOUGHT)


def own_tensor(name: str, shape: torch.Size) -> torch.Tensor | None:
    """Random values at which each clamp and each scale has an effect. None for a tensor like any family's."""
    uniform = torch.rand(shape)
    match name.split(".")[-2:]:
        case [_, "input_min" | "output_min"]:
            return -1.2 - uniform
        case [_, "input_max" | "output_max"]:
            return 1.2 + uniform
        case [_, "layer_scalar"]:
            return 0.7 + uniform / 4
        case [_, "std_scale" | "per_expert_scale"]:
            return 0.5 + uniform
        case [_, "std_bias"]:
            return 8 * uniform - 4
        case [_, "position_embedding_table"]:
            return uniform - 0.5
        case ["router", "scale"]:
            return 4 + 8 * uniform
        case ["k_norm", "weight"]:  # the scores have no other scale
            return (0.8 + uniform) / shape[0] ** 0.5
        case ["embed_tokens", "weight"]:  # with larger ones, the tied head would only repeat the last token
            return (uniform - 0.5) / 8
        case ["norm", "weight"]:  # so that the logits reach the soft cap all the same
            return 4 + 4 * uniform
    return None


def unused_tensors(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """As published, the layers that share keys still have tensors for their own."""
    last = "model.language_model.layers.6.self_attn."
    if f"{last}q_proj.weight" not in weights:
        return {}
    names = ["k_proj.weight", "v_proj.weight", "k_norm.weight"]
    return {last + name: -weights[last.replace("6", "3") + name] for name in names}
