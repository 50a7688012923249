"""Random weights for a tiny model, written in its on-disk layout."""

import json
import re
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from goldens import gemma4, glm5_next
from goldens.files import write_json
from goldens.models import Model
from make_checkpoint import ShardWriter, random_tensor, to_fp8

Weights = dict[str, torch.Tensor]

FP8_BLOCK = 32
SHARD_BYTES = 100_000
OWN_TENSORS = {"gemma4": gemma4.own_tensor, "glm5_next": glm5_next.own_tensor}


def write_settings(model: Model, folder: Path) -> None:
    folder.mkdir()
    model.tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    for name, content in model.files.items():
        if isinstance(content, str):
            (folder / name).write_text(content)
        else:
            write_json(folder / name, content)


def random_weights(model: Model, settings: Path) -> Weights:
    """Weights under the names and in the orientation that transformers holds them."""
    config = AutoConfig.from_pretrained(settings)
    with torch.device("meta"):
        shapes = AutoModelForImageTextToText.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    weights = {}
    for name, meta in shapes.items():
        own = OWN_TENSORS[config.model_type](name, meta.shape) if config.model_type in OWN_TENSORS else None
        weights[name] = (random_tensor(name, meta.shape, model.name) if own is None else own).to(model.dtype)
    return weights


def transpose_experts(weights: Weights) -> Weights:
    return {name: values.mT.contiguous() if ".experts." in name else values for name, values in weights.items()}


def save_single_file(weights: Weights, folder: Path) -> None:
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def save_qwen2_5_shards(weights: Weights, folder: Path) -> None:
    writer = ShardWriter(folder, SHARD_BYTES)
    for name, values in weights.items():
        writer.add(name.replace("model.visual.", "visual.").replace("model.language_model.", "model."), values)
    writer.close()


def save_qwen3_5_shard(weights: Weights, folder: Path) -> None:
    """As published: one oddly named shard, some vectors in f32, and a draft layer (mtp.*) with decoder names."""
    wide = ("A_log", "linear_attn.norm.weight")
    stored = {name: values.float() if name.endswith(wide) else values for name, values in weights.items()}
    for name, values in weights.items():
        if re.search(r"layers\.1\.(self_attn\.q_proj|input_layernorm)", name):
            stored[name.replace("model.language_model.layers.1", "mtp.layers.0")] = values.clone()
    shard = "model.safetensors-00001-of-00001.safetensors"
    save_file(stored, folder / shard, {"format": "pt"})
    index = {"metadata": {"total_size": sum(values.nbytes for values in stored.values())}}
    write_json(folder / "model.safetensors.index.json", index | {"weight_map": dict.fromkeys(stored, shard)})


def declare_fp8(folder: Path, exceptions: dict[str, list[str]]) -> None:
    config = json.loads((folder / "config.json").read_text())
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    config["quantization_config"] = {**settings, "weight_block_size": [FP8_BLOCK, FP8_BLOCK], **exceptions}
    write_json(folder / "config.json", config)


def save_qwen3_5_fp8(weights: Weights, folder: Path) -> Weights:
    """As `save_fp8`, with separate tensors for each expert."""
    stored = {}
    decoded = {}
    for name, values in weights.items():
        module = name.removesuffix(".weight")
        if "language_model" not in name or not module.endswith(("_proj", "in_proj_qkv", "in_proj_z")):
            stored[name] = values
            decoded[name] = values.float()
            continue
        codes, scales, decoded[name] = to_fp8(values, FP8_BLOCK)
        if ".experts." not in name:
            stored[name] = codes
            stored[f"{name}_scale_inv"] = scales
            continue
        experts, stack = name.rsplit(".", 1)
        matrices = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for suffix, whole in [("", codes), ("_scale_inv", scales)]:
            for expert, stacked in enumerate(whole):
                for matrix, part in zip(matrices, stacked.chunk(len(matrices)), strict=True):
                    stored[f"{experts}.{expert}.{matrix}.weight{suffix}"] = part.clone()
    save_qwen3_5_shard(stored, folder)
    declare_fp8(
        folder, {"modules_to_not_convert": ["lm_head", "conv1d", "in_proj_a", "in_proj_b", "shared_expert_gate"]}
    )
    return decoded


def save_glm_fp8(weights: Weights, folder: Path) -> Weights:
    """As `save_fp8`, with the published names and a draft layer."""
    stored = dict(weights)
    decoded = {name: values.float() for name, values in weights.items()}
    for name in filter(glm5_next.is_fp8, weights):
        stored[name], stored[f"{name}_scale_inv"], decoded[name] = to_fp8(weights[name], FP8_BLOCK)
    save_single_file(dict(part for item in stored.items() for part in glm5_next.as_published(*item)), folder)
    declare_fp8(folder, {"modules_to_not_convert": ["lm_head"]})
    return decoded


def save_fp8(weights: Weights, folder: Path) -> Weights:
    """Store the decoder's projections as block FP8, and return the weights that the file stands for."""
    stored = {}
    decoded = {}
    for name, values in transpose_experts(weights).items():
        if "language_model" in name and name.removesuffix(".weight").endswith("_proj"):
            stored[name], stored[f"{name}_scale_inv"], decoded[name] = to_fp8(values, FP8_BLOCK)
        else:
            stored[name] = values
            decoded[name] = values.float()
    save_single_file(stored, folder)
    declare_fp8(folder, {"ignored_layers": ["lm_head"]})  # incomplete, as the published lists are
    return transpose_experts(decoded)


def check_loads_as(weights: Weights, folder: Path) -> None:
    loaded = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).state_dict()
    for name, values in weights.items():
        assert torch.equal(loaded[name], values.float()), f"transformers misreads {name} of {folder.name}"


def write(model: Model, folder: Path, twin: Path) -> Path:
    """Write the checkpoint, and return a folder from which transformers reads the same weights.

    That is `twin` for FP8, and where experts are stored [E, in, out]: transformers does not transpose square ones,
    and drops their FP8 scales.
    """
    torch.manual_seed(zlib.crc32(model.name.encode()))
    write_settings(model, twin)
    weights = random_weights(model, twin)
    if model.layout != "resaved":
        write_settings(model, folder)
    match model.layout:
        case "plain":
            save_single_file(weights | gemma4.unused_tensors(weights), folder)
        case "qwen2.5-shards":
            save_qwen2_5_shards(weights, folder)
        case "experts-in-out":
            save_single_file(transpose_experts(weights), folder)
        case "fp8":
            weights = save_fp8(weights, folder)
        case "qwen3.5":
            save_qwen3_5_shard(weights, folder)
        case "qwen3.5-fp8":
            weights = save_qwen3_5_fp8(weights, folder)
        case "glm-fp8":
            weights = save_glm_fp8(weights, folder)
    save_single_file(weights, twin)
    if model.layout == "resaved":
        AutoModelForImageTextToText.from_pretrained(twin, dtype=model.dtype).save_pretrained(folder)
        AutoProcessor.from_pretrained(twin).save_pretrained(folder)
    readable = twin if model.layout in ("experts-in-out", "fp8", "qwen3.5-fp8", "glm-fp8") else folder
    check_loads_as(weights, readable)
    return readable
