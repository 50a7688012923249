"""The stage `model`: a checkpoint of Qwen3-VL-30B-A3B-FP8's shapes and layout, with random weights.

The layers repeat one layer's matrices, and each has its own router. Layers add little to the residual stream, so
the routers see each token's embedding and spread the tokens over all experts, as a trained model's do.
"""

import array
import functools
import json
import math
import os
import random
import shutil
import statistics
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpu_check.harness import GOLDENS, Check, Failure, Json, Skipped, gibibytes

TOKENIZER = GOLDENS / "models" / "qwen3-vl-moe-fp8"
TOKEN_IDS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
INDEX = "model.safetensors.index.json"
FP8_BLOCK = 128
FP8_STD = 128.0  # the codes then reach 2.9 standard deviations of E4M3's 448
BYTES = {"BF16": 2, "F8_E4M3": 1, "F32": 4}
BRANCH_GAIN = 0.2  # scales each projection into the residual stream
HEAD_GAIN = 3.0  # logits that differ enough for a wrong hidden state to show in the loss
# 256 equally likely values of a standard normal: a random byte picks one.
QUANTILES = [statistics.NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)]
SMALL_TEXT = {
    **{"vocab_size": 384, "hidden_size": 128, "num_hidden_layers": 2, "moe_intermediate_size": 256},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 8, "num_experts_per_tok": 2},
}
SMALL_VISION = {
    **{"depth": 1, "hidden_size": 72, "intermediate_size": 96, "out_hidden_size": 128, "num_heads": 1},
    **{"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
}


class Tensor(NamedTuple):
    """Normally distributed values. Tensors with equal fields hold equal values."""

    role: str
    dtype: str
    shape: tuple[int, ...]
    std: float
    mean: float = 0.0

    def size(self) -> int:
        return math.prod(self.shape) * BYTES[self.dtype]


Shard = dict[str, Tensor]


def nearest_fp8(value: float) -> int:
    def magnitude(code: int) -> float:
        exponent, mantissa = divmod(code, 8)
        return mantissa * 2**-9 if exponent == 0 else (8 + mantissa) * 2.0 ** (exponent - 10)

    return (0x80 if value < 0 else 0) | min(range(0x7F), key=lambda code: abs(magnitude(code) - abs(value)))


@functools.cache
def tensor_bytes(tensor: Tensor) -> bytes:
    generator = random.Random(tensor.role)
    count = math.prod(tensor.shape)
    # randbytes takes fewer than 2**31 bits at a time.
    picks = b"".join(generator.randbytes(min(2**24, count - start)) for start in range(0, count, 2**24))
    values = [tensor.mean + tensor.std * quantile for quantile in QUANTILES]
    if tensor.dtype == "F32":
        return array.array("f", (values[pick] for pick in picks)).tobytes()
    if tensor.dtype == "F8_E4M3":
        return picks.translate(bytes(map(nearest_fp8, values)))
    as_f32 = struct.pack("<256f", *values)
    interleaved = bytearray(2 * count)
    interleaved[0::2] = picks.translate(as_f32[2::4])
    interleaved[1::2] = picks.translate(as_f32[3::4])
    return bytes(interleaved)


def norm(width: int) -> Tensor:
    return Tensor("norm", "BF16", (width,), std=0.1, mean=1.0)


def linear(name: str, outputs: int, inputs: int, gain: float = 1.0) -> Shard:
    return {
        f"{name}.weight": Tensor(name, "BF16", (outputs, inputs), gain / math.sqrt(inputs)),
        f"{name}.bias": Tensor(f"{name}.bias", "BF16", (outputs,), 0.02),
    }


def layer_norm(name: str, width: int) -> Shard:
    return {f"{name}.weight": norm(width), f"{name}.bias": Tensor("norm.bias", "BF16", (width,), 0.02)}


def fp8(name: str, shape: tuple[int, ...], inputs: int, gain: float = 1.0) -> Shard:
    blocks = (*shape[:-2], *(math.ceil(size / FP8_BLOCK) for size in shape[-2:]))
    scale = gain / math.sqrt(inputs) / FP8_STD
    return {
        name: Tensor(name, "F8_E4M3", shape, FP8_STD),
        f"{name}_scale_inv": Tensor(f"{name}_scale_inv", "F32", blocks, std=scale / 8, mean=scale),
    }


def prefixed(prefix: str, shard: Shard) -> Shard:
    return {f"{prefix}.{name}": tensor for name, tensor in shard.items()}


def decoder_layer(text: Json, layer: int) -> Shard:
    hidden = text["hidden_size"]
    inner = text["moe_intermediate_size"]
    experts = text["num_experts"]
    queries, keys = (text[heads] * text["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    return {
        "input_layernorm.weight": norm(hidden),
        "post_attention_layernorm.weight": norm(hidden),
        "self_attn.q_norm.weight": norm(text["head_dim"]),
        "self_attn.k_norm.weight": norm(text["head_dim"]),
        **fp8("self_attn.q_proj.weight", (queries, hidden), hidden),
        **fp8("self_attn.k_proj.weight", (keys, hidden), hidden),
        **fp8("self_attn.v_proj.weight", (keys, hidden), hidden),
        **fp8(
            "self_attn.o_proj.weight", (hidden, queries), queries, BRANCH_GAIN / math.sqrt(text["num_hidden_layers"])
        ),
        "mlp.gate.weight": Tensor(f"router {layer}", "BF16", (experts, hidden), 1 / math.sqrt(hidden)),
        # Experts are published as [experts, inputs, outputs].
        **fp8("mlp.experts.gate_up_proj", (experts, hidden, 2 * inner), hidden),
        **fp8("mlp.experts.down_proj", (experts, inner, hidden), inner, BRANCH_GAIN),
    }


def tower(vision: Json) -> Shard:
    hidden = vision["hidden_size"]
    inner = vision["intermediate_size"]
    patch = vision["patch_size"]
    merged = hidden * vision["spatial_merge_size"] ** 2
    patch_shape = (3, vision["temporal_patch_size"], patch, patch)
    gain = BRANCH_GAIN / vision["depth"]  # the blocks are identical, so their outputs add up linearly
    block = layer_norm("norm1", hidden) | linear("attn.qkv", 3 * hidden, hidden)
    block |= linear("attn.proj", hidden, hidden, gain) | layer_norm("norm2", hidden)
    block |= linear("mlp.linear_fc1", inner, hidden) | linear("mlp.linear_fc2", hidden, inner, gain)
    merger = linear("linear_fc1", merged, merged) | linear("linear_fc2", vision["out_hidden_size"], merged)
    # Most of a page is blank, so its patches differ by their positions.
    shard = {
        "patch_embed.proj.weight": Tensor(
            "patches", "BF16", (hidden, *patch_shape), 0.2 / math.prod(patch_shape) ** 0.5
        ),
        "patch_embed.proj.bias": Tensor("patches.bias", "BF16", (hidden,), 0.02),
        "pos_embed.weight": Tensor("positions", "BF16", (vision["num_position_embeddings"], hidden), 1.0),
        **prefixed("merger", layer_norm("norm", hidden) | merger),
    }
    for index in range(vision["depth"]):
        shard |= prefixed(f"blocks.{index}", block)
    for index in range(len(vision["deepstack_visual_indexes"])):
        shard |= prefixed(f"deepstack_merger_list.{index}", layer_norm("norm", merged) | merger)
    return shard


def shards(config: Json) -> Iterator[tuple[str, Shard]]:
    """A file for each layer, so that a shallower model can link to the first ones."""
    text = config["text_config"]
    table = (text["vocab_size"], text["hidden_size"])
    ends = {
        "lm_head.weight": Tensor("head", "BF16", table, HEAD_GAIN / math.sqrt(text["hidden_size"])),
        "model.language_model.embed_tokens.weight": Tensor("embeddings", "BF16", table, 1.0),
        "model.language_model.norm.weight": norm(text["hidden_size"]),
    }
    yield "model-rest.safetensors", ends | prefixed("model.visual", tower(config["vision_config"]))
    for layer in range(text["num_hidden_layers"]):
        name = f"model.language_model.layers.{layer}"
        yield f"model-layer-{layer:02}.safetensors", prefixed(name, decoder_layer(text, layer))


def write_shard(path: Path, shard: Shard) -> None:
    # Wider types first, as safetensors has them, so that every tensor is aligned.
    ordered = sorted(shard.items(), key=lambda item: -BYTES[item[1].dtype])
    header: Json = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in ordered:
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.size()]}
        offset += tensor.size()
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.writelines(tensor_bytes(tensor) for _, tensor in ordered)
        # Drop the file from the page cache, so that loading is timed from the disk.
        file.flush()
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def model_config(small: bool, layers: int | None) -> Json:
    config = json.loads(Path(__file__).with_name("qwen3-vl-30b.json").read_text())
    golden = json.loads((TOKENIZER / "config.json").read_text())
    config |= {key: golden[key] for key in TOKEN_IDS}
    if small:
        config["text_config"] |= SMALL_TEXT
        config["vision_config"] |= SMALL_VISION
    if layers:
        config["text_config"]["num_hidden_layers"] = layers
    fp8_settings = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
    return config | {"quantization_config": {"quant_method": "fp8", **fp8_settings}}


def write_settings(folder: Path, config: Json) -> None:
    for name in ("chat_template.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TOKENIZER / name, folder / name)
    images = json.loads((TOKENIZER / "preprocessor_config.json").read_text())
    images |= {
        "patch_size": config["vision_config"]["patch_size"],
        "size": {"shortest_edge": 2**10, "longest_edge": 2**24},
    }
    index = {"metadata": {}, "weight_map": {name: file for file, shard in shards(config) for name in shard}}
    for name, content in (("preprocessor_config.json", images), ("config.json", config), (INDEX, index)):
        (folder / name).write_text(json.dumps(content))


def random_model(check: Check) -> Path:
    """The checkpoint's folder. The first call writes it."""
    folder = check.work / "model"
    config = model_config(check.rehearsal, check.layers)
    if (folder / INDEX).exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    size = sum(tensor.size() for _, shard in shards(config) for tensor in shard.values())
    if (free := shutil.disk_usage(check.work).free) < 1.1 * size:
        raise Failure(f"the checkpoint takes {gibibytes(size)}, and {gibibytes(free)} is free; use --work or --layers")
    started = time.monotonic()
    folder.mkdir()
    for name, shard in shards(config):
        check.require_time("writing the checkpoint")
        write_shard(folder / name, shard)
    tensor_bytes.cache_clear()
    write_settings(folder, config)
    layers = config["text_config"]["num_hidden_layers"]
    seconds = time.monotonic() - started
    check.report.figures["checkpoint"] = {"layers": layers, "bytes": size, "seconds": seconds}
    check.note(f"wrote {layers} layers of random FP8 weights, {size / 1e9:.3g} GB, in {seconds:.0f} s")
    return folder


def first_layers(model: Path, layers: int, folder: Path) -> Path:
    """A checkpoint of at most the random model's first `layers` layers."""
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["num_hidden_layers"] = min(layers, config["text_config"]["num_hidden_layers"])
    folder.mkdir()
    for name, _ in shards(config):
        (folder / name).symlink_to(model / name)
    write_settings(folder, config)
    return folder


def model(check: Check) -> None:
    if check.config:
        raise Skipped("--config names the model")
    random_model(check)
