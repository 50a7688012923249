"""The stage `profile`: each kernel's time in a step, by CUDA events, and how long the GPU idles."""

import statistics
from collections import defaultdict
from collections.abc import Mapping

from gpu_check import workload
from gpu_check.harness import Check, Json, read_json_lines

# An epoch is two steps of four examples. Step 1 includes self-tests, step 2 shows the vision tower without them,
# and later steps use cached vision features.
EXAMPLES = 8
STEPS = 6
LISTED_KERNELS = 8


def by_kernel(rows: list[Json]) -> list[Json]:
    """Each kernel's totals over all shapes, slowest first."""
    sums: dict[str, Json] = defaultdict(lambda: dict.fromkeys(("launches", "seconds", "flops", "bytes"), 0))
    for row in rows:
        for key in sums[row["kernel"]]:
            sums[row["kernel"]][key] += row[key]
    return sorted(
        ({"kernel": kernel, "shape": [], **totals} for kernel, totals in sums.items()), key=lambda row: -row["seconds"]
    )


def table(rows: list[Json]) -> list[str]:
    lines = [f"{'kernel':44}{'launches':>9}{'ms':>10}{'GB/s':>9}{'TFLOP/s':>9}"]
    for row in rows:
        title = f"{row['kernel']} {'x'.join(map(str, row['shape']))}"
        seconds = max(row["seconds"], 1e-9)
        rates = f"{row['bytes'] / seconds / 1e9:9.1f}{row['flops'] / seconds / 1e12:9.2f}"
        lines.append(f"{title:44}{row['launches']:9}{1e3 * seconds:10.2f}{rates}")
    return lines


def summarize(check: Check, step: Json) -> Json:
    rows = by_kernel(step["kernels"])
    busy = sum(row["seconds"] for row in rows)
    launches = sum(row["launches"] for row in rows)
    lines = [*table(rows), "", *table(step["kernels"])]
    check.result_path(f"step-{step['step']}.txt").write_text("\n".join(lines) + "\n")
    idle = step["seconds"] - busy
    check.note(f"step {step['step']}: {launches} launches in {step['seconds']:.3f} s; the GPU idles for {idle:.3f} s")
    return {"seconds": step["seconds"], "idle_seconds": idle, "launches": launches, "kernels": rows}


def profile(check: Check, variables: Mapping[str, str] | None = None) -> None:
    load = workload.recipe(check, EXAMPLES)
    load = load.extended(*workload.ONLY_STEPS, f"train.max_steps={2 if check.rehearsal else STEPS}")
    path = check.work_path("steps.jsonl")
    check.train("profiled", load.config, load.settings, {**(variables or {}), "VLFT_PROFILE": str(path)})
    steps = read_json_lines(path)
    for step in {step["step"]: step for step in [*steps[1:2], steps[-1]]}.values():
        check.report.figures[f"step {step['step']}"] = summarize(check, step)
    for line in table(by_kernel(steps[-1]["kernels"])[:LISTED_KERNELS]):
        check.note(line)
    if rows := [count for layer in steps[-1]["expert_rows"] for count in layer]:
        check.report.figures["expert_rows"] = steps[-1]["expert_rows"]
        spread = f"{min(rows)} to {max(rows)}, median {statistics.median(rows):.0f}"
        check.note(f"rows for each expert: {spread}; {rows.count(0) / len(rows):.0%} have none")
