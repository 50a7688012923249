"""The stage `job`: the whole recipe timed by phase, with its planned and real memory, and then long steps."""

import statistics
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from gpu_check import workload
from gpu_check.harness import Check, Json, events, gibibytes, read_json_lines

LONG_STEPS = 10
# The phase that ends with each event.
PHASES = {"start": "loading", "eval": "validating and answering", "step": "steps"}


class PhaseClock:
    """Notes when each line of a run's metrics.jsonl appears."""

    def __init__(self, run: Path) -> None:
        self.path = run / "metrics.jsonl"
        self.started = time.monotonic()
        self.times: list[float] = []

    def poll(self) -> None:
        lines = self.path.read_bytes().count(b"\n") if self.path.exists() else 0
        self.times += [time.monotonic()] * (lines - len(self.times))

    def phases(self) -> dict[str, float]:
        """In seconds. A checkpoint is saved between two events, and counts for the phase after it."""
        seconds: dict[str, float] = defaultdict(float)
        for event, (start, end) in zip(read_json_lines(self.path), pairwise([self.started, *self.times]), strict=True):
            seconds[PHASES.get(event["event"], "the rest")] += end - start
        return dict(seconds)


def median_step(steps: list[Json]) -> Json:
    return {
        "steps": len(steps),
        "seconds": statistics.median(step["seconds"] for step in steps),
        "tokens": statistics.median(step["tokens"] for step in steps),
    }


def describe_step(step: Json) -> str:
    return f"{step['seconds']:.3f} s for {step['tokens']:.0f} tokens, {step['tokens'] / step['seconds']:.0f} tokens/s"


def time_run(check: Check, name: str, load: workload.Workload) -> None:
    plan = load.plan(check, f"{name}-plan")
    clock = PhaseClock(check.work_path(name))
    run = check.train(name, load.config, load.settings, poll=clock.poll)
    phases = clock.phases()
    steps = events(run, "step")
    memory = {"planned": plan["peak_memory_bytes"], "real": events(run, "end")[0]["peak_memory_bytes"]}
    figures = check.report.figures[name] = {"phase_seconds": phases, "memory_bytes": memory}
    parts = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in phases.items())
    check.note(f"{name}: {sum(phases.values()):.1f} s ({parts})")
    check.note(f"  memory: {gibibytes(memory['real'])}, of {gibibytes(memory['planned'])} planned")
    # The first epoch runs the vision tower, and its first step also tests the model's shapes.
    first_epoch = load.extended("train.epochs=1", "train.max_steps=").counts(check, f"{name}-epoch")["steps"]
    for title, part in (("first epoch", steps[1:first_epoch]), ("later epochs", steps[first_epoch:])):
        if part:
            figures[title] = median_step(part)
            check.note(f"  median step, {title}: {describe_step(figures[title])}")


def job(check: Check) -> None:
    time_run(check, "recipe", workload.recipe(check))
    if not check.config:
        steps = f"train.max_steps={2 if check.rehearsal else LONG_STEPS}"
        time_run(check, "long", workload.long_examples(check).extended(*workload.ONLY_STEPS, steps))
