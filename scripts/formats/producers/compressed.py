"""compressed-tensors, driven as llm-compressor drives it: experts become linear layers, scaled by their ranges."""

import shutil
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

from producers.common import Weights, read_tensors


def unfused(weights: Weights) -> Weights:
    split = {}
    for name, values in weights.items():
        experts, _, stack = name.rpartition(".")
        if not experts.endswith(".experts"):
            split[name] = values
            continue
        matrices = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for number, expert in enumerate(values):
            for matrix, part in zip(matrices, expert.chunk(len(matrices)), strict=True):
                split[f"{experts}.{number}.{matrix}.weight"] = part.clone()
    return split


def linear_layers(weights: Weights) -> torch.nn.Module:
    """Takes the decoder's projections out of `weights`, into modules of the same names."""
    root = torch.nn.Module()
    for name in [name for name in weights if "language_model" in name and name.endswith("_proj.weight")]:
        *path, leaf, _ = name.split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        layer = torch.nn.Linear(*weights[name].shape[::-1], bias=False, dtype=weights[name].dtype)
        layer.weight.data = weights.pop(name)
        parent.add_module(leaf, layer)
    return root


def calibrate(layer: torch.nn.Module) -> None:
    settings = layer.quantization_scheme.weights
    weight = layer.weight.data
    counts = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.view(counts[0], weight.shape[0] // counts[0], counts[1], -1)
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max()).view(1)
    global_scale = getattr(layer, "weight_global_scale", None)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, global_scale)
    layer.weight_scale.data.copy_(scale.view(layer.weight_scale.shape))
    layer.weight_zero_point.data.copy_(zero.view(layer.weight_zero_point.shape))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(layer, name):
            getattr(layer, name).data.fill_(1)


def produce(source: Path, folder: Path, schemes: dict[str, dict], activations: dict | None = None) -> Weights:
    """`schemes`: the weights' settings, by a pattern for the modules that have them."""
    plain = unfused(read_tensors(source))
    model = linear_layers(plain)
    groups = {
        f"group_{number}": {"targets": [f"re:{pattern}"], "weights": weights, "input_activations": activations}
        for number, (pattern, weights) in enumerate(schemes.items())
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "quantization_scheme")}
    for layer in layers.values():
        calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, folder)
    save_file(
        plain | {name: tensor.contiguous() for name, tensor in model.state_dict().items()}, folder / "model.safetensors"
    )
    compressor.update_config(str(folder))
    return {f"{name}.weight": decode(layer) for name, layer in layers.items()}


def decode(layer: torch.nn.Module) -> torch.Tensor:
    stored = dict(layer.state_dict())
    scheme = layer.quantization_scheme
    stored["weight_scale"] = stored["weight_scale"].float()
    if "weight_global_scale" not in stored:
        decoder = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
        return decoder.decompress(stored, scheme)["weight"]
    # These are the two steps of NVFP4's `decompress`, which would round to bf16.
    rows, pairs = stored["weight_packed"].shape
    levels = unpack_fp4_from_uint8(stored["weight_packed"], rows, 2 * pairs, torch.float32)
    return dequantize(levels, stored["weight_scale"], args=scheme.weights, global_scale=stored["weight_global_scale"])
