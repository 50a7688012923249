"""The tiny GLM models: their settings files, the tensors that only this family has, and their published layout."""

import re
from collections.abc import Iterator

import torch

from goldens import templates, vocabulary

TOKENIZER = vocabulary.glm_tokenizer()
PATCH = 4
LAYER_TYPES = {"d": "linear_attention", "l": "deepseek_sparse_attention"}
MARKERS = {
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_end_token_id": "<|end_of_video|>",
}


def files(layers: str, text: dict, limit: float, image_tokens: tuple[int, int]) -> dict[str, dict | str]:
    """`layers` has a letter for each layer: d for the delta rule, and l for latent attention."""
    stops = [TOKENIZER.token_to_id(token) for token in ("<|endoftext|>", "<|user|>")]
    text_config = {
        "vocab_size": TOKENIZER.get_vocab_size(),
        "eos_token_id": stops,
        "pad_token_id": stops[0],
        "hidden_size": 64,
        "intermediate_size": 64,
        "swiglu_limit": limit,
        "num_hidden_layers": len(layers),
        "layer_types": [LAYER_TYPES[layer] for layer in layers],
        "mlp_layer_types": ["dense", *["sparse"] * (len(layers) - 1)],
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "index_n_heads": 32,  # with few, ReLU leaves pools tied at zero
        "index_head_dim": 8,
        "index_kpool": 4,
        "linear_attn_config": {"num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
        **text,
    }
    patches = {"patch_size": PATCH, "temporal_patch_size": 2}
    vision_config = {
        "depth": 2,
        "hidden_size": 24,
        "intermediate_size": 37,
        "projection_intermediate_size": 40,
        "out_hidden_size": 64,
        "num_heads": 2,
        "swiglu_limit": limit,
        **patches,
    }
    config = {
        "architectures": ["Glm5NextForConditionalGeneration"],
        "model_type": "glm5_next",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        **{key: TOKENIZER.token_to_id(token) for key, token in MARKERS.items()},
        "text_config": text_config,
        "vision_config": vision_config,
    }
    limits = dict(zip(["min_image_tokens", "max_image_tokens"], image_tokens, strict=True))
    processor = {
        "processor_class": "Glm5NextProcessor",
        "image_processor": {"image_processor_type": "Glm5NextImageProcessor", **patches, **limits},
        "video_processor": {"video_processor_type": "Glm5NextVideoProcessor"},
    }
    named_tokens = dict.fromkeys(["eos_token", "pad_token"], "<|endoftext|>")
    return {
        "config.json": config,
        "generation_config.json": {"eos_token_id": stops},
        "processor_config.json": processor,
        "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", **named_tokens},
        "chat_template.jinja": templates.GLM,
    }


def choosing_files() -> dict[str, dict | str]:
    """The router, the indexer and the clamps all choose. Images are only padded, so that no pixel differs."""
    return files("ldld", {"num_experts_per_tok": 2, "index_topk": 24}, 1.5, (4, 100))


def smooth_files() -> dict[str, dict | str]:
    """Nothing is left to choose, so rounding flips nothing. Images are enlarged, reduced, or only padded."""
    return files("ddl", {"num_experts_per_tok": 4, "index_topk": 2048}, 10.0, (16, 40))


def own_tensor(name: str, shape: torch.Size) -> torch.Tensor | None:
    """None for a tensor like any family's."""
    match name.rsplit(".", 1)[-1]:
        case "dt_bias":  # from channels that remember across chunks to those at the lower bound
            return 12 * torch.rand(shape) - 8
        case "A_log" | "e_score_correction_bias":
            return (torch.rand(shape) - 0.5) / 2
        case "scale":
            return 0.5 + torch.rand(shape)
        case "base" | "index_kpool_compress_ape":
            return torch.randn(shape)
    return None


def is_fp8(name: str) -> bool:
    """As published, the delta rule's matrices are not."""
    return bool(re.search(r"language_model.*(mlp\..*_proj|q_[ab]_proj|with_mqa)", name))


def as_published(name: str, values: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors on disk for one in memory, or for its FP8 scales. The draft layer, 4, is a copy of layer 2."""
    if ".layers.2." in name and "_hc." not in name:
        yield from as_published(name.replace(".layers.2.", ".layers.4."), values)
    name = re.sub(r"(attn|ffn)_hc\.", r"hc_\1_", name).replace("forget_gate.", "")
    if stack := re.fullmatch(r"(.*experts)\.(gate_up_proj|down_proj)(_scale_inv|)", name):
        matrices = ["gate_proj", "up_proj"] if stack[2] == "gate_up_proj" else [stack[2]]
        for expert, stacked in enumerate(values):
            for matrix, part in zip(matrices, stacked.chunk(len(matrices)), strict=True):
                yield f"{stack[1]}.{expert}.{matrix}.weight{stack[3]}", part.clone()
    elif name.endswith(".conv1d.weight"):
        for letter, part in zip("qkv", values.chunk(3), strict=True):
            yield name.replace("conv1d", f"{letter}_conv1d"), part.clone()
    else:
        yield name, values.clone()
