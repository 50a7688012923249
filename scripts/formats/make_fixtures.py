#!/usr/bin/env python3
"""Regenerate tests/formats: the golden models, quantized by each format's own producer.

Each checkpoint's expected/ folder holds every seventh weight as the producer decodes it, and the metrics of three
steps that transformers and PEFT take on the decoded weights. Needs requirements.txt, and no network.
"""

import argparse
import functools
import importlib
import multiprocessing
import re
import shutil
import sys
import tempfile
import zlib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.utils import logging

sys.path.append(str(Path(__file__).resolve().parents[1] / "reference"))

import peft_train  # noqa: E402
from goldens import cases, checkpoints, gemma4  # noqa: E402
from goldens.files import write_json_lines  # noqa: E402
from producers.common import GOLDENS, Weights, copy_settings, read_tensors  # noqa: E402

MOE = "qwen3-vl-moe"
DENSE = "qwen2.5-vl"
# Every STRIDE-th weight is kept. The stride shares no factor with any width, so the samples reach every column.
STRIDE = 7


@dataclass(frozen=True)
class Fixture:
    name: str
    model: str  # the name of a golden model and of its case
    producer: str
    settings: dict = field(default_factory=dict)


def mlx(name: str, model: str, **settings: object) -> Fixture:
    return Fixture(name, model, "apple.produce", {"model": model, **settings})


def integers(bits: int, group_size: int, symmetric: bool) -> dict:
    return {"num_bits": bits, "type": "int", "strategy": "group", "group_size": group_size, "symmetric": symmetric}


FP8 = {"num_bits": 8, "type": "float"}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
W4 = {"scheme": "W4A16", "group_size": 32}
LAYER = "model.language_model.layers"
OVERRIDES = {
    f"{LAYER}.0.self_attn.q_proj": {"bits": 8},
    f"{LAYER}.0.self_attn.k_proj": {"bits": 16},
    f"{LAYER}.1.self_attn.o_proj": {"group_size": 64},
    f"{LAYER}.0.mlp.experts.1.up_proj": {"bits": 8, "group_size": 64},
    f"{LAYER}.1.mlp.experts.2.down_proj": {"bits": 16},
}
FIXTURES = [
    Fixture("bitsandbytes", DENSE, "bnb.produce", {"nested": False}),
    Fixture("bitsandbytes-nested", DENSE, "bnb.produce", {"nested": True}),
    Fixture("auto-round", MOE, "intel.gptq", {**W4, "layout": "auto_round", "layer_config": OVERRIDES}),
    Fixture("auto-round-plain-zeros", MOE, "intel.gptq", {**W4, "layout": "auto_round:gptqmodel", "sym": False}),
    Fixture("gptq-shuffled", MOE, "intel.shuffled_gptq", {**W4, "sym": False}),
    Fixture("awq", MOE, "intel.awq", {"group_size": 32}),
    Fixture("fp8-per-expert", MOE, "intel.block_fp8", {"block": 16}),
    Fixture(
        "compressed-int",
        MOE,
        "compressed.produce",
        {
            "schemes": {
                ".*[qkv]_proj": integers(4, 32, symmetric=True),
                ".*o_proj": integers(8, 32, symmetric=False),
                ".*experts": integers(4, 16, symmetric=False),
            }
        },
    ),
    Fixture(
        "compressed-fp8",
        MOE,
        "compressed.produce",
        {
            "schemes": {
                ".*self_attn": {**FP8, "strategy": "channel"},
                ".*(gate|up)_proj": {**FP8, "strategy": "tensor"},
                ".*down_proj": {**FP8, "strategy": "block", "block_structure": [16, 16]},
            },
            "activations": FP8,
        },
    ),
    Fixture(
        "compressed-nvfp4",
        MOE,
        "compressed.produce",
        {"schemes": {".*_proj": {**NVFP4, "scale_dtype": torch.float8_e4m3fn}}},
    ),
    Fixture("modelopt", MOE, "nvidia.produce"),
    mlx("mlx-4bit", MOE, bits=4, group_size=32, dtype="bfloat16", wider="mlp.gate"),
    mlx("mlx-8bit", DENSE, bits=8, group_size=64, dtype="float16", wider="down_proj"),
    mlx("mlx-qwen3.5", "qwen3.5-moe", bits=4, group_size=32, dtype="float32", wider="gate"),
    mlx("mlx-smolvlm", "smolvlm", bits=4, group_size=64, dtype="float32", wider="embed_tokens"),
    mlx("mlx-gemma4-e", "gemma4-e", bits=8, group_size=32, dtype="bfloat16", wider="gate"),
    mlx("mlx-gemma4-moe", "gemma4-moe", bits=4, group_size=32, dtype="bfloat16", wider="router.proj"),
    Fixture(
        "compressed-gemma4-moe",
        "gemma4-moe",
        "compressed.produce",
        {
            "schemes": {
                ".*(self_attn|mlp)": {**FP8, "strategy": "channel"},
                ".*experts": {**NVFP4, "scale_dtype": torch.float8_e4m3fn},
            }
        },
    ),
]

# Patterns for the prefixes of stored names, each with the prefix that transformers uses. They apply in order.
QWEN_PREFIXES = [
    (r"^(model\.(?=layers|embed|norm)|language_model\.model\.)", "model.language_model."),
    (r"^(visual|vision_tower)\.", "model.visual."),
    (r"^language_model\.", ""),
]
SMOLVLM_PREFIXES = [
    (r"^language_model\.(?=lm_head)", ""),
    (r"^language_model\.", "model.text_model."),
    (r"^(?=vision_model|connector)", "model."),
]
GEMMA_PREFIXES = [
    (r"^language_model\.model\.", "model.language_model."),
    (r"^(?=vision_tower|embed_vision)", "model."),
]
PREFIXES = {"smolvlm": SMOLVLM_PREFIXES, "gemma4": GEMMA_PREFIXES}


def as_in_memory(stored: Weights, model: str) -> Weights:
    """The weights under transformers' names, with each layer's experts fused."""
    weights = {}
    is_mlx_qwen3_5 = model.startswith("qwen3.5") and "language_model.model.norm.weight" in stored
    for name, values in stored.items():
        for pattern, prefix in PREFIXES.get(model.split("-")[0], QWEN_PREFIXES):
            name = re.sub(pattern, prefix, name)
        if "patch_embed" in name and values.shape[-1] == 3 or "conv1d" in name and values.shape[-1] == 1:
            values = values.movedim(-1, 1)
        if is_mlx_qwen3_5 and re.search(r"(layernorm|model\.norm|[qk]_norm)\.weight$", name):
            values = values - 1
        weights[name.replace(".experts.switch_glu.", ".switch_mlp.")] = values
    for router in [name for name in weights if name.endswith((".mlp.gate.weight", ".router.proj.weight"))]:
        mlp = router.removesuffix(".gate.weight").removesuffix(".router.proj.weight")
        if f"{mlp}.experts.down_proj" in weights:
            continue
        count = len(weights[router])
        gate, up, down = (
            weights[f"{mlp}.switch_mlp.{matrix}.weight"]
            if f"{mlp}.switch_mlp.{matrix}.weight" in weights
            else torch.stack([weights[f"{mlp}.experts.{number}.{matrix}.weight"].float() for number in range(count)])
            for matrix in ("gate_proj", "up_proj", "down_proj")
        )
        weights[f"{mlp}.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        weights[f"{mlp}.experts.down_proj"] = down
    return weights


def golden_weights(model: str) -> Weights:
    weights = as_in_memory(read_tensors(GOLDENS / "models" / model), model)
    if model == MOE:
        return checkpoints.transpose_experts(weights)
    unused = gemma4.unused_tensors(weights)
    return {name: values for name, values in weights.items() if not name.startswith("mtp.") and name not in unused}


def write_plain(model: str, weights: Weights, folder: Path) -> Path:
    copy_settings(model, folder)
    checkpoints.save_single_file({name: values.contiguous() for name, values in weights.items()}, folder)
    return folder


def reference_steps(case: str, checkpoint: Path) -> list[dict]:
    config = peft_train.read_config(GOLDENS / "cases" / case / "run.toml", [f"model.id={checkpoint}"])
    conversations = peft_train.read_conversations(config["data"]["train"], config["data"]["prompt"])
    encode = cases.checked_encoder(checkpoint, config["data"])
    steps = peft_train.train(peft_train.load_model(config), encode, conversations, config["train"])
    return [{key: value for key, value in step.items() if key != "seconds"} for step in steps]


@functools.cache
def process_of(_module: str) -> ProcessPoolExecutor:
    """Producers patch transformers when they are imported, so each runs in a separate process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def produce(fixture: Fixture, source: Path, folder: Path) -> Weights:
    torch.manual_seed(zlib.crc32(fixture.name.encode()))
    module, function = fixture.producer.split(".")
    return getattr(importlib.import_module(f"producers.{module}"), function)(source, folder, **fixture.settings)


def write(fixture: Fixture, folder: Path, scratch: Path) -> None:
    golden = golden_weights(fixture.model)
    made = scratch / "made"
    source = write_plain(fixture.model, golden, scratch / "source")
    values = process_of(fixture.producer.split(".")[0]).submit(produce, fixture, source, made).result()
    assert values and all(tensor.dtype == torch.float32 for tensor in values.values()), "the values were rounded again"

    weights = as_in_memory(read_tensors(made) | values, fixture.model)
    for name, original in golden.items():
        error = (weights[name].float() - original.float()).norm() / original.float().norm()
        assert error < 0.6, f"{name} is not what was quantized"  # misplaced values would give 1.4
    twin = write_plain(fixture.model, {name: weights[name].float() for name in golden}, scratch / "twin")
    steps = reference_steps(fixture.model, twin)

    # The tokenizer, template and image settings stay the golden model's, which the tests copy in.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for path in [made / "config.json", *made.glob("*quant*.json"), *made.glob("model*")]:
        shutil.copyfile(path, folder / path.name)
    samples = {name: tensor.flatten()[::STRIDE].contiguous() for name, tensor in values.items()}
    (folder / "expected").mkdir()
    save_file(samples, folder / "expected" / "values.safetensors")
    write_json_lines(folder / "expected" / "metrics.jsonl", steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default all")
    names = parser.parse_args().names
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    for fixture in FIXTURES:
        if fixture.name in names or not names:
            with tempfile.TemporaryDirectory() as scratch:
                write(fixture, GOLDENS.parent / "formats" / fixture.name, Path(scratch))
            print(f"wrote {fixture.name}", flush=True)


if __name__ == "__main__":
    main()
