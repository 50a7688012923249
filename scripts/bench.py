#!/usr/bin/env python3
"""Time vlft beside transformers + PEFT on one config, alternating them within one run.

Run it with the Python that has scripts/reference/requirements.txt, after `cargo build --release`:

    scripts/bench CONFIG --steps 4                 # first-epoch steps, without validation
    scripts/bench CONFIG --whole                   # the job as configured, from command to adapter
    scripts/bench CONFIG --steps 4 --variant model.quantize=nf4 --variant model.id=FP8_FOLDER

"Of peak" compares vlft's GFLOP/s with a register-only loop, which the kernel benchmark times in the same run.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from gpu_check.harness import ROOT, read_json_lines, set_options

# Restricts both stacks to AVX2.
AVX2 = {
    "VLFT_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass
class Contender:
    name: str
    command: list[str]
    step_seconds: list[float] = field(default_factory=list)
    job_seconds: list[float] = field(default_factory=list)
    flop_rates: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    device: str = ""
    validation_loss: float | None = None

    def run(self, overrides: list[str]) -> None:
        (ROOT / "target").mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=ROOT / "target") as output:
            command = [*self.command, *set_options([*overrides, f"train.output_dir={output}"])]
            started = time.perf_counter()
            done = subprocess.run(command, capture_output=True, text=True)
            self.job_seconds.append(time.perf_counter() - started)
            if done.returncode:
                sys.exit(f"{self.name} failed:\n{done.stderr[-2000:]}")
            events = read_json_lines(Path(output, "metrics.jsonl"))
        steps = [event for event in events if event["event"] == "step"]
        self.step_seconds += [step["seconds"] for step in steps]
        self.flop_rates += [step["flops"] / step["seconds"] for step in steps if "flops" in step]
        self.peak_bytes = max(self.peak_bytes, events[-1]["peak_memory_bytes"])
        self.device = events[0].get("device", "")
        self.validation_loss = next((event["loss"] for event in reversed(events) if event["event"] == "eval"), None)
        print(f"{self.name}: {self.job_seconds[-1]:.1f} s", file=sys.stderr, flush=True)

    def seconds(self, whole: bool) -> float:
        return statistics.median(self.job_seconds if whole else self.step_seconds)


def peak_gflops(device: str) -> float | None:
    """The register-only rate of the instruction set that vlft used, where the kernel benchmark has a loop for it."""
    instructions = re.search(r"cpu \(([\w-]+)", device)
    if not instructions:
        return None
    command = ["cargo", "bench", "--quiet", "-p", "vlft-kernels", "--bench", "kernels", "--", instructions[1]]
    table = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout
    print(table.strip(), end="\n\n")
    peak = re.search(r"peak of .*: (\d+)", table)
    return float(peak[1]) if peak else None


def report(baselines: list[Contender], ours: list[Contender], whole: bool) -> None:
    baseline = min(baselines, key=lambda contender: contender.seconds(whole))
    peak = peak_gflops(ours[0].device)
    print(f"| Stack | Median {'job' if whole else 'step'} | Speed | Peak memory | Memory | GFLOP/s | Of peak | Loss |")
    print("| --- " * 8 + "|")
    for contender in [*baselines, *ours]:
        rate = statistics.median(contender.flop_rates) / 1e9 if contender.flop_rates else None
        cells = [
            contender.name,
            f"{contender.seconds(whole):.2f} s",
            f"{baseline.seconds(whole) / contender.seconds(whole):.2f}x",
            f"{contender.peak_bytes / 2**30:.2f} GiB",
            f"{contender.peak_bytes / baseline.peak_bytes:.0%}",
            f"{rate:.0f}" if rate else "",
            f"{rate / peak:.0%}" if rate and peak else "",
            f"{contender.validation_loss:.4f}" if contender.validation_loss is not None else "",
        ]
        print("| " + " | ".join(cells) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--steps", type=int)
    length.add_argument("--whole", action="store_true")
    parser.add_argument("--rounds", type=int, default=2, help="how often each stack runs")
    parser.add_argument("--set", action="append", default=[], help="an override for both stacks")
    parser.add_argument("--variant", action="append", help="adds a vlft run with this override")
    parser.add_argument("--peft-dtypes", default="bf16,f32", help="the faster is the baseline")
    parser.add_argument("--avx2", action="store_true", help="restrict both stacks to AVX2")
    parser.add_argument("--vlft", default=str(ROOT / "target/release/vlft"))
    args = parser.parse_args()
    if args.avx2:
        os.environ.update(AVX2)

    peft = [sys.executable, str(ROOT / "scripts/reference/peft_train.py"), args.config, *set_options(args.set)]
    vlft = [args.vlft, "train", args.config, *set_options(args.set)]
    vlft += ["--set", f"train.cache_features={str(args.whole).lower()}"]
    baselines = [
        Contender(f"PEFT, {dtype}", [*peft, "--set", f"model.dtype={dtype}"]) for dtype in args.peft_dtypes.split(",")
    ]
    variants = [Contender(f"vlft, {variant}", [*vlft, "--set", variant]) for variant in args.variant or []]
    ours = variants or [Contender("vlft", vlft)]
    # The same examples in the same order as PEFT, and no validation.
    short = [f"train.max_steps={args.steps}", "data.shuffle=false", "data.validation=", "data.validation_split=0"]
    for _ in range(args.rounds):
        for contender in [*baselines, *ours]:
            contender.run([] if args.whole else short)
    report(baselines, ours, args.whole)


if __name__ == "__main__":
    main()
