"""AutoRound, which writes its own format, GPTQ's, AWQ's and block FP8. AutoAWQ decodes the AWQ files."""

import importlib.util
import runpy
import shutil
import tempfile
from pathlib import Path

import torch
from auto_round import AutoRound
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from producers.common import Weights, modules_ending, read_config, read_tensors


def export(source: Path, folder: Path, layout: str, **settings: object) -> Weights:
    """Rounds to the nearest, which needs no calibration data."""
    with tempfile.TemporaryDirectory() as saved:
        rounder = AutoRound(
            str(source),
            iters=0,
            disable_opt_rtn=True,
            device_map="cpu",
            disable_model_free=True,
            low_cpu_mem_usage=False,
            enable_torch_compile=False,
            **settings,
        )
        rounder.quantize_and_save(saved, format=layout)
        shutil.copytree(next(Path(saved).rglob("config.json")).parent, folder)
    return read_tensors(folder)


def decode_gptq(tensors: Weights, zeros_minus_one: bool) -> Weights:
    """The layer's product with the identity, in f32, is its transposed matrix."""
    values = {}
    for module in modules_ending(tensors, ".qweight"):
        stored = {key.removeprefix(f"{module}."): part for key, part in tensors.items() if key.startswith(f"{module}.")}
        stored.pop("bias", None)
        groups, outputs = stored["scales"].shape
        bits = stored["qzeros"].shape[1] * 32 // outputs
        inputs = stored["qweight"].shape[0] * 32 // bits
        kind = qlinear_torch_zp.QuantLinear if zeros_minus_one else qlinear_torch.QuantLinear
        # With `g_idx`, QuantLinear fails on more outputs than inputs, so decode 32 outputs at a time.
        layer = kind(bits, inputs // groups, inputs, 32, bias=False, g_idx="g_idx" in stored).float()
        rows = []
        for part in range(outputs // 32):
            strips = {key: stored[key].chunk(outputs // 32, 1)[part] for key in ("qweight", "qzeros", "scales")}
            layer.load_state_dict(stored | strips)
            rows.append(layer(torch.eye(inputs)).T)
        values[f"{module}.weight"] = torch.cat(rows)
    return values


def gptq(source: Path, folder: Path, layout: str, **settings: object) -> Weights:
    tensors = export(source, folder, layout, **settings)
    packing = read_config(folder)["quantization_config"].get("packing_format", "auto_gptq")
    return decode_gptq(tensors, zeros_minus_one="auto_gptq" in packing)


def shuffled_gptq(source: Path, folder: Path, **settings: object) -> Weights:
    """AutoRound reads any `g_idx` but writes only the plain order, so each module's is shuffled here."""
    tensors = export(source, folder, "auto_gptq", **settings)
    for module in sorted(modules_ending(tensors, ".g_idx")):
        groups = tensors[f"{module}.g_idx"]
        tensors[f"{module}.g_idx"] = groups[torch.randperm(len(groups))]
    for stale in folder.glob("model*"):
        stale.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return decode_gptq(tensors, zeros_minus_one=True)


def awq(source: Path, folder: Path, group_size: int) -> Weights:
    tensors = export(source, folder, "auto_awq", scheme="W4A16", group_size=group_size, sym=False)
    # The awq package does not import with this transformers, so run only the file that is needed.
    package = importlib.util.find_spec("awq")
    assert package and package.origin
    dequantize = runpy.run_path(str(Path(package.origin).parent / "utils" / "packing_utils.py"))["dequantize_gemm"]
    values = {}
    for module in modules_ending(tensors, ".qweight"):
        codes, zeros, scales = (tensors[f"{module}.{end}"] for end in ("qweight", "qzeros", "scales"))
        values[f"{module}.weight"] = dequantize(codes, zeros, scales.float(), 4, group_size).T
    return values


def block_fp8(source: Path, folder: Path, block: int) -> Weights:
    tensors = export(source, folder, "fp8", scheme="FP8_BLOCK", group_size=(block, block))
    decoder = Fp8Dequantize(None)
    return {
        name: decoder._dequantize_one(tensors[name], tensors[f"{name}_scale_inv"], torch.float32)
        for name in modules_ending(tensors, "_scale_inv")
    }
