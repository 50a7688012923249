#!/usr/bin/env python3
"""Train a golden case, and read the run's event file with TensorBoard's own loader: check_tensorboard.py VLFT"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

CONFIG = Path(__file__).resolve().parents[1] / "tests/goldens/cases/qwen3-vl/run.toml"
TAGS = {
    "train/loss": ("step", "loss"),
    "train/grad_norm": ("step", "grad_norm"),
    "train/learning_rate": ("step", "learning_rate"),
    "eval/loss": ("eval", "loss"),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"train.output_dir={folder}", "data.validation_split=0.25", "generate.max_new_tokens=2"]
        # A resume rewrites the event file. A step number above 127 tests a varint of two bytes.
        for steps in (2, 130):
            overrides = [
                f"--set={setting}" for setting in (*settings, "train.eval_every=65", f"train.max_steps={steps}")
            ]
            subprocess.run([sys.argv[1], "train", CONFIG, "--resume", *overrides], check=True, capture_output=True)
        events = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        loaded = EventAccumulator(str(Path(folder, "tensorboard"))).Reload()
    for tag, (kind, key) in TAGS.items():
        logged = [event for event in events if event["event"] == kind]
        for event, scalar in zip(logged, loaded.Scalars(tag), strict=True):
            if scalar.step != event["step"] or not math.isclose(scalar.value, event[key], rel_tol=1e-6):
                sys.exit(f"TensorBoard reads {tag} as {scalar}, and the metrics have {event}")
        print(f"{tag}: {len(logged)} values agree")


if __name__ == "__main__":
    main()
