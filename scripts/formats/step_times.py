#!/usr/bin/env python3
"""Time a training step with each layout of quantized weights, as a multiple of NF4's.

The model is one layer of Qwen3-VL-30B-A3B with random codes, and a golden model's small vocabulary and tower, so
that nearly all of a step is spent in quantized matrices. The times are one thread's CPU time. The layouts take turns,
a step each. Needs numpy and Linux, and 3 GB of disk and 5 GB of memory.
"""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).resolve().parents[2] / "tests" / "goldens" / "models" / "qwen3-vl-moe"
HIDDEN = 2048
HEAD = 128
HEADS = 32
KV_HEADS = 4
EXPERTS = 128
EXPERT_WIDTH = 768
LAYER = "model.language_model.layers.0"

Tensors = dict[str, tuple[str, np.ndarray]]  # with safetensors' name for each type
random = np.random.default_rng(0)


def codes(dtype: str, rows: int, cols: int) -> tuple[str, np.ndarray]:
    kind = np.uint32 if dtype.endswith("32") else np.uint8
    values = random.integers(0, np.iinfo(kind).max, (rows, cols), dtype=kind, endpoint=True)
    return dtype, (values & 0xF7 if dtype == "F8_E4M3" else values)  # no NaN


def reals(value: float, *shape: int) -> tuple[str, np.ndarray]:
    return "F16", (value * random.uniform(0.5, 1.5, shape)).astype(np.float16)


def fp8(rows: int, cols: int) -> Tensors:
    return {"weight": codes("F8_E4M3", rows, cols), "weight_scale_inv": reals(3e-4, rows // 128, cols // 128)}


def gptq(rows: int, cols: int, group: int = 128) -> Tensors:
    zeros = codes("I32", cols // group, rows // 8)
    return {"qweight": codes("I32", cols // 8, rows), "qzeros": zeros, "scales": reals(3e-3, cols // group, rows)}


def shuffled_gptq(rows: int, cols: int) -> Tensors:
    return gptq(rows, cols) | {"g_idx": ("I32", random.permutation(cols).astype(np.int32) // 128)}


def mlx(rows: int, cols: int, bits: int, group: int) -> Tensors:
    scales = reals(0.06 / 2**bits, rows, cols // group)
    biases = reals(-0.03, rows, cols // group)
    return {"weight": codes("U32", rows, cols * bits // 32), "scales": scales, "biases": biases}


def nvfp4(rows: int, cols: int) -> Tensors:
    scales = codes("F8_E4M3", rows, cols // 16)
    return {"weight": codes("U8", rows, cols // 2), "weight_scale": scales, "weight_scale_2": reals(1e-4, 1)}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
# Each layout's tensors and quantization_config. NF4 is the FP8 model, rounded while it loads.
LAYOUTS: dict[str, tuple[Callable[[int, int], Tensors], dict]] = {
    "fp8": (fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "int4, groups of 128": (gptq, GPTQ),
    "int4, groups of 32": (lambda rows, cols: gptq(rows, cols, 32), GPTQ | {"group_size": 32}),
    "int4, shuffled": (shuffled_gptq, GPTQ),
    "int4 with biases, groups of 64": (lambda rows, cols: mlx(rows, cols, 4, 64), {"bits": 4, "group_size": 64}),
    "int8 with biases, groups of 64": (lambda rows, cols: mlx(rows, cols, 8, 64), {"bits": 8, "group_size": 64}),
    "nvfp4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


def plain_tensors(vocabulary: int) -> Tensors:
    stored = (GOLDEN / "model.safetensors").read_bytes()
    header = json.loads(stored[8 : 8 + int.from_bytes(stored[:8], "little")])
    shapes = {name: info["shape"] for name, info in header.items() if ".visual." in name}
    for name in [name for name in shapes if "merger" in name and "linear_fc2" in name]:
        shapes[name][0] = HIDDEN
    shapes |= {name: [vocabulary, HIDDEN] for name in ("model.language_model.embed_tokens.weight", "lm_head.weight")}
    shapes[f"{LAYER}.mlp.gate.weight"] = [EXPERTS, HIDDEN]
    tensors: Tensors = {
        name: ("F16", random.normal(0, 0.05, shape).astype(np.float16)) for name, shape in shapes.items()
    }
    for norm in ("model.language_model.norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"):
        tensors[f"{norm}.weight"] = reals(1, HIDDEN)
    return tensors | {f"{LAYER}.self_attn.{head}_norm.weight": reals(1, HEAD) for head in "qk"}


def write_model(folder: Path, layout: str) -> None:
    make, quantization = LAYOUTS[layout]
    shutil.copytree(GOLDEN, folder)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    text = config["text_config"]
    text |= {"hidden_size": HIDDEN, "head_dim": HEAD, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    text |= {"num_hidden_layers": 1, "num_experts": EXPERTS, "num_experts_per_tok": 8}
    text["moe_intermediate_size"] = EXPERT_WIDTH
    text["rope_scaling"]["mrope_section"] = [24, 20, 20]
    config["vision_config"]["out_hidden_size"] = HIDDEN
    (folder / "config.json").write_text(json.dumps(config))

    modules = {f"self_attn.{name}_proj": make(KV_HEADS * HEAD, HIDDEN) for name in "kv"}
    modules |= {"self_attn.q_proj": make(HEADS * HEAD, HIDDEN), "self_attn.o_proj": make(HIDDEN, HEADS * HEAD)}
    inward = make(EXPERT_WIDTH, HIDDEN)
    outward = make(HIDDEN, EXPERT_WIDTH)
    for expert in range(EXPERTS):
        matrices = {"gate_proj": inward, "up_proj": inward, "down_proj": outward}
        modules |= {f"mlp.experts.{expert}.{name}": parts for name, parts in matrices.items()}
    tensors = plain_tensors(text["vocab_size"])
    tensors |= {f"{LAYER}.{module}.{end}": part for module, parts in modules.items() for end, part in parts.items()}
    header = {}
    end = 0
    for name, (dtype, values) in tensors.items():
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [end, end := end + values.nbytes]}
    listing = json.dumps(header).encode()
    listing += b" " * (-len(listing) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(listing).to_bytes(8, "little") + listing)
        file.writelines(values.tobytes() for _, values in tensors.values())


class Run:
    """A training run that is paused with SIGSTOP between its steps."""

    def __init__(self, vlft: Path, model: Path, quantize: str) -> None:
        out = model.with_name(f"out-{model.name}-{quantize}")
        settings = [f"model.id={model}", f"model.quantize={quantize}", f"train.output_dir={out}"]
        command = [str(vlft), "train", "run.toml", *(f"--set={setting}" for setting in settings)]
        variables = os.environ | {"RAYON_NUM_THREADS": "1"}
        self.process = subprocess.Popen(command, cwd=model.parent, env=variables, stderr=subprocess.PIPE)
        self.metrics = out / "metrics.jsonl"
        self.steps = 0
        self.seconds = 0.0

    def step(self) -> float:
        """Takes one step, and returns its CPU seconds."""
        self.process.send_signal(signal.SIGCONT)
        while not self.metrics.exists() or self.metrics.read_text().count('"event":"step"') == self.steps:
            assert self.process.poll() is None, self.process.communicate()[1].decode()
            time.sleep(0.01)
        self.process.send_signal(signal.SIGSTOP)
        user, system = Path(f"/proc/{self.process.pid}/stat").read_text().split()[13:15]
        before = self.seconds
        self.seconds = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
        self.steps += 1
        return self.seconds - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vlft", type=Path, default=Path("target/release/vlft"))
    parser.add_argument("--letters", type=int, default=500, help="of an answer: about a token each")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        work = Path(scratch)
        answer = "".join(chr(code) for code in random.integers(33, 127, args.letters))
        messages = [{"role": "user", "content": "Read."}, {"role": "assistant", "content": answer}]
        (work / "train.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
        (work / "run.toml").write_text(
            '[model]\ndevice = "cpu"\n'
            '[data]\ntrain = "train.jsonl"\nvalidation_split = 0.0\n[train]\nmax_steps = 99\n'
            "gradient_accumulation = 1\nsave_every = 99\n"
        )
        models = {"nf4": (work / "0", "nf4")}
        for number, layout in enumerate(LAYOUTS):
            write_model(work / str(number), layout)
            models[layout] = (work / str(number), "none")
        runs = {}
        for layout, (model, quantize) in models.items():
            runs[layout] = Run(args.vlft.resolve(), model, quantize)
            cleanup.callback(runs[layout].process.kill)
            runs[layout].step()  # untimed, as it includes loading
        rounds = [{layout: run.step() for layout, run in runs.items()} for _ in range(args.rounds)]
        times = {layout: [seconds[layout] for seconds in rounds] for layout in runs}
        tokens = json.loads(runs["nf4"].metrics.read_text().splitlines()[1])["tokens"]
    print(f"| Layout, {tokens} tokens a step | CPU seconds | Range | Over NF4's |\n| --- | --- | --- | --- |")
    for layout, seconds in times.items():
        median = statistics.median(seconds)
        ratio = statistics.median(seconds) / statistics.median(times["nf4"])
        print(f"| {layout} | {median:.2f} | {min(seconds):.2f} to {max(seconds):.2f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
