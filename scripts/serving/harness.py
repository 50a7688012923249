"""What the serving checks share: running vlft, and judging a difference by the size of the adapter's effect."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

GOLDENS = Path(__file__).resolve().parents[2] / "tests/goldens"
# The share of the adapter's effect by which two results may differ.
TOLERANCE = 0.1
VLLM_CPU_FLAGS = ["--enforce-eager", "--max-model-len=512", "--max-num-seqs=2", "--max-num-batched-tokens=512"]


def vlft(*words: object) -> str:
    done = subprocess.run([os.environ["VLFT"], *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"vlft {words} failed:\n{done.stderr}")
    return done.stdout


def vlft_json(*words: object) -> Any:
    return json.loads(vlft(*words, "--json"))


class Run:
    """A golden case, trained until its adapter has a clear effect."""

    def __init__(self, case: str, folder: Path, *overrides: str) -> None:
        self.folder = folder
        self.adapter = folder / "adapter"
        settings = [f"train.output_dir={folder}", "train.max_steps=12", "train.learning_rate=0.003", *overrides]
        self.config = [GOLDENS / "cases" / case / "run.toml", *(f"--set={setting}" for setting in settings)]
        self.printed = vlft("train", *self.config)
        self.model = Path(json.loads((self.adapter / "adapter_config.json").read_text())["base_model_name_or_path"])

    def losses(self, data: Path) -> tuple[float, float]:
        """The loss without the adapter, and with it."""
        base, adapted = (vlft_json("eval", *self.config, "--data", data, *flag)["loss"] for flag in (["--base"], []))
        return base, adapted

    def merge(self, name: str, *flags: str) -> Path:
        vlft("merge", "--model", self.model, "--adapter", self.adapter, "--out", self.folder / name, *flags)
        return self.folder / name


class Verdicts:
    def __init__(self) -> None:
        self.failed = 0

    def require(self, name: str, holds: bool, detail: str = "") -> None:
        self.failed += not holds
        print(f"{'ok    ' if holds else 'FAILED'} {name}{detail and ': '}{detail}", flush=True)

    def compare(self, name: str, error: float, effect: float) -> None:
        detail = f"off by {error:.2g}, or {error / effect:.2%} of the adapter's effect of {effect:.3g}"
        self.require(name, error <= TOLERANCE * effect, detail)

    def compare_losses(self, name: str, theirs: float, ours: tuple[float, float]) -> None:
        self.compare(name, abs(theirs - ours[1]), abs(ours[0] - ours[1]))

    def finish(self) -> None:
        raise SystemExit(f"{self.failed} checks failed" if self.failed else 0)
