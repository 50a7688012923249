#!/usr/bin/env python3
"""Time one rank beside two in data mode and two in pipeline mode, each with one thread, on one machine.

After `cargo build --release --features mpi`:

    scripts/bench-ranks scripts/reference/bench-30b.toml --set model.id=FOLDER --set model.quantize=nf4

All three take the same first-epoch steps, without validation, so their mean times are comparable.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from gpu_check.harness import ROOT, read_json_lines, set_options

MPIRUN = ["mpirun", "--mca", "btl", "self,vader", *(["--allow-run-as-root"] if os.geteuid() == 0 else [])]


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "RAYON_NUM_THREADS": "1"})
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def sizes(counts: list[int]) -> str:
    return " and ".join(f"{count / 2**30:.2f}" for count in counts) + " GiB"


@dataclass
class Contender:
    name: str
    ranks: int
    parallel: str
    step_seconds: list[float] = field(default_factory=list)
    peak_bytes: list[int] = field(default_factory=list)
    decoder_bytes: list[int] = field(default_factory=list)
    last_loss: float = 0.0

    def run(self, vlft: str, config: str, overrides: list[str]) -> None:
        with tempfile.TemporaryDirectory() as output:
            settings = [*overrides, f"train.parallel={self.parallel}", f"train.output_dir={output}"]
            arguments = [config, *set_options(settings)]
            plan = json.loads(output_of([vlft, "check", *arguments, "--json", "--ranks", str(self.ranks)]))
            output_of([*MPIRUN, "-n", str(self.ranks), vlft, "train", *arguments])
            events = read_json_lines(Path(output, "metrics.jsonl"))
        steps = [event for event in events if event["event"] == "step"]
        end = events[-1]
        self.step_seconds += [step["seconds"] for step in steps]
        self.peak_bytes = end.get("rank_peak_memory_bytes", [end["peak_memory_bytes"]])
        self.decoder_bytes = [rank["decoder_bytes"] for rank in plan["ranks"]]
        self.last_loss = steps[-1]["loss"]

    def row(self, single: "Contender") -> str:
        seconds = statistics.mean(self.step_seconds)
        speed = statistics.mean(single.step_seconds) / seconds
        shares = " and ".join(f"{count / single.decoder_bytes[0]:.0%}" for count in self.decoder_bytes)
        weights = f"{sizes(self.decoder_bytes)} ({shares})"
        cells = [
            self.name,
            f"{seconds:.3g} s",
            f"{speed:.2f}x",
            sizes(self.peak_bytes),
            weights,
            f"{self.last_loss:.5f}",
        ]
        return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[], dest="overrides", metavar="SECTION.KEY=VALUE")
    parser.add_argument("--examples", type=int, default=8, help="in a step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=1, help="how often the three take turns")
    parser.add_argument("--vlft", default=str(ROOT / "target/release/vlft"), help="a build with the mpi feature")
    args = parser.parse_args()

    overrides = ["model.device=cpu", "data.validation=", "data.validation_split=0", "train.batch_size=1"]
    overrides += [f"train.gradient_accumulation={args.examples}", f"train.max_steps={args.steps}", *args.overrides]
    contenders = [
        Contender("One", 1, "data"),
        Contender("Two, data", 2, "data"),
        Contender("Two, pipeline", 2, "pipeline"),
    ]
    for _ in range(args.rounds):
        for contender in contenders:
            contender.run(args.vlft, args.config, overrides)
    print("| Ranks | Mean step | Speed | Peak memory | Decoder's weights | Last loss |")
    print("| --- | --- | --- | --- | --- | --- |")
    for contender in contenders:
        print(contender.row(contenders[0]))


if __name__ == "__main__":
    main()
