#!/usr/bin/env python3
"""Measure the memory of `vlft merge` on layers of Qwen3-VL-30B-A3B's shapes, and fail above 4 GiB.

The model is one sparse shard of zeros. The adapter changes attention, all experts and the head, and says that it was
trained on NF4, so every step of a merge runs. Needs no Python package, and room on the disk for one merged model.
"""

import argparse
import json
import math
import os
import random
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

LIMIT = 4 << 30
HIDDEN = 2048
EXPERTS = 128
INNER = 768
VOCABULARY = 151936
ATTENTION = {"q_proj": [4096, HIDDEN], "k_proj": [512, HIDDEN], "v_proj": [512, HIDDEN], "o_proj": [HIDDEN, 4096]}
Shapes = dict[str, list[int]]


def write_tensors(path: Path, shapes: Shapes, dtype: str, filling: bytes = b"") -> int:
    header = {}
    end = 0
    for name, shape in shapes.items():
        start = end
        end = end + math.prod(shape) * (4 if dtype == "F32" else 2)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _ in range(math.ceil(end / len(filling)) if filling else 0):
            file.write(filling)
        file.truncate(8 + len(text) + end)
    return end


def write_case(work: Path, layers: int, rank: int) -> None:
    model = {name: [VOCABULARY, HIDDEN] for name in ("model.language_model.embed_tokens.weight", "lm_head.weight")}
    adapted = {"lm_head": (VOCABULARY, HIDDEN, rank)}
    for layer in (f"model.language_model.layers.{index}" for index in range(layers)):
        for name, (outputs, inputs) in ATTENTION.items():
            model[f"{layer}.self_attn.{name}.weight"] = [outputs, inputs]
            adapted[f"{layer}.self_attn.{name}"] = (outputs, inputs, rank)
        model[f"{layer}.mlp.experts.gate_up_proj"] = [EXPERTS, HIDDEN, 2 * INNER]
        model[f"{layer}.mlp.experts.down_proj"] = [EXPERTS, INNER, HIDDEN]
        adapted[f"{layer}.mlp.experts.base_layer"] = (2 * INNER, HIDDEN, EXPERTS * rank)
        adapted[f"{layer}.mlp.experts"] = (HIDDEN, INNER, EXPERTS * rank)
    factors: Shapes = {}
    for name, (outputs, inputs, rows) in adapted.items():
        factors[f"base_model.model.{name}.lora_A.weight"] = [rows, inputs]
        factors[f"base_model.model.{name}.lora_B.weight"] = [outputs, rows]
    noise = b"".join(struct.pack("<f", random.gauss(0, 0.02)) for _ in range(100_003))
    sizes = [
        write_tensors(work / "model/model.safetensors", model, "BF16"),
        write_tensors(work / "adapter/adapter_model.safetensors", factors, "F32", noise),
    ]
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    settings = {
        "model/config.json": {"model_type": "qwen3_vl_moe", "tie_word_embeddings": False},
        "adapter/adapter_config.json": {"peft_type": "LORA", "r": rank, "lora_alpha": 32, "target_parameters": stacks},
        "adapter/vlft.json": {"format_version": 1, "quantize": "nf4", "held_out": ""},
    }
    for name, content in settings.items():
        (work / name).write_text(json.dumps(content))
    print(f"model {sizes[0] / 2**30:.2f} GiB, adapter {sizes[1] / 2**30:.2f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vlft", type=Path)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--formats", nargs="+", default=["bf16", "fp8"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        write_case(Path(work), args.layers, args.rank)
        for kind in args.formats:
            words = ["merge", "--model", "model", "--adapter", "adapter", "--out", "merged", "--format", kind]
            _, status, usage = os.wait4(subprocess.Popen([args.vlft.resolve(), *words], cwd=work).pid, 0)
            peak = usage.ru_maxrss * 1024
            print(f"{kind}: {peak / 2**20:.0f} MiB at most, {usage.ru_utime:.0f} s of user time", flush=True)
            if status or peak > LIMIT:
                raise SystemExit("the merge failed" if status else "that is over the limit")
            shutil.rmtree(Path(work) / "merged")


if __name__ == "__main__":
    main()
