#!/usr/bin/env python3
"""Regenerate tests/goldens/export/gemma4: an 8-bit model, an adapter in each layout, and MLX's merged weights.

Needs the packages that scripts/check-serving installs for MLX.
"""

import shutil
import tempfile
from pathlib import Path

import mlx.core as mx

import gemma4
from harness import GOLDENS

TARGETS = [f"language_model.model.layers.{name}" for name in ("0.self_attn.q_proj", "3.mlp.down_proj")]


def main() -> None:
    out = GOLDENS / "export/gemma4"
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryDirectory() as work:
        gemma4.write_model(Path(work) / "model", bits=8)
        shutil.copytree(Path(work) / "model", out / "model", ignore=shutil.ignore_patterns("README.md"))
    for layout in ("A", "lora_a"):
        model = gemma4.write_adapter(out / "model", out / layout, legacy=layout == "A", targets=TARGETS)
        model.set_dtype(mx.float32)
        layers = dict(model.named_modules())
        sums = {}
        for name in TARGETS:
            inputs = layers[name]["A" if layout == "A" else "lora_a"].shape[0]
            # The adapted layer's output for the identity is its merged weight, transposed.
            sums[f"{name}.weight"] = mx.contiguous(layers[name](mx.eye(inputs)).T)
        mx.save_safetensors(str(out / layout / "sums.safetensors"), sums)


if __name__ == "__main__":
    main()
