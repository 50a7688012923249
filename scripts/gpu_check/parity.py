"""The stage `parity`: the golden cases against what transformers and PEFT gave, and runs that must repeat."""

import array
import json
import math
import os
import tomllib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from gpu_check.harness import GOLDENS, Check, Failure, Json, events, read_json_lines

CASES = GOLDENS / "cases"
ADAPTER = "adapter_model.safetensors"
GOLDEN_ANSWER_TOKENS = 24
MAX_PROCESSES = 8
# The share of the experts' rows that rounding may move. On the interpreter it moves at most 0.8%.
MAX_MOVED_ROWS = 0.03


# Limits of relative errors, as in the CPU's tests. "change" is an adapter tensor's error over its change in training.
F32_LIMITS = {"loss": 1e-5, "grad_norm": 1e-4, "change": 1e-2}
BF16_LIMITS = {"loss": 3e-3, "grad_norm": 3e-2}
TIMES_PYTORCHS_ERROR = 1.5


def read_tensors(path: Path) -> dict[str, array.array]:
    """A safetensors file of f32."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    spans = {name: entry["data_offsets"] for name, entry in json.loads(data[8:start]).items() if name != "__metadata__"}
    return {name: array.array("f", data[start + first : start + end]) for name, (first, end) in spans.items()}


def experts(case: str) -> tuple[int, int]:
    """The case's number of experts for each token, and in all. Both are 0 for a dense model."""
    model = CASES / case / tomllib.loads((CASES / case / "run.toml").read_text())["model"]["id"]
    text = json.loads((model / "config.json").read_text()).get("text_config", {})
    chosen = text.get("num_experts_per_tok") or text.get("top_k_experts") or 0
    return chosen, text.get("num_experts") or text.get("num_local_experts") or text.get("n_routed_experts") or 0


def step_errors(ours: list[Json], theirs: list[Json]) -> dict[str, list[float]]:
    """The relative errors of each step's loss and gradient norm."""
    if len(ours) != len(theirs):
        raise Failure(f"{len(ours)} steps, not {len(theirs)}")
    pairs = list(zip(ours, theirs, strict=True))
    return {
        key: [abs(found[key] - wanted[key]) / wanted[key] for found, wanted in pairs] for key in ("loss", "grad_norm")
    }


def require_within(errors: dict[str, list[float]], limits: dict[str, float]) -> Json:
    """Fails if an error exceeds its limit, and otherwise returns the largest error of each kind."""
    for kind, values in errors.items():
        limit = limits[kind]
        if beyond := [error for error in values if not error <= limit]:
            raise Failure(f"{kind} is off by {max(beyond):.2g}, and the limit is {limit:.2g}")
    return {kind: max(values) for kind, values in errors.items()}


def in_f32(check: Check, case: str) -> Json:
    golden = CASES / case
    run = check.train(f"{case}-f32", golden / "run.toml", [])
    errors = step_errors(events(run, "step"), events(golden, "step"))
    start = read_tensors(golden / "init" / ADAPTER)
    ours = read_tensors(run / "adapter" / ADAPTER)
    errors["change"] = [
        math.dist(ours[name], values) / math.dist(start[name], values)
        for name, values in read_tensors(golden / "adapter.safetensors").items()
    ]
    return require_within(errors, F32_LIMITS)


def first_gradients(run: Path) -> list[array.array]:
    """After one step, Adam's first moment is a multiple of the gradient."""
    state = read_tensors(run / "checkpoints" / "step-1" / "optimizer.safetensors")
    return [state[name] for name in sorted(state) if name.endswith(".exp_avg")]


def in_bf16(check: Check, case: str) -> Json:
    """Compares the first gradients with the CPU's in f32. The limit is a multiple of PyTorch's error in bf16."""
    golden = CASES / case
    saving = ["train.save_every=1", "train.keep_checkpoints=0"]
    run = check.train(f"{case}-bf16", golden / "run.toml", [*saving, "model.dtype=bf16"])
    exact = first_gradients(check.train(f"{case}-cpu", golden / "run.toml", [*saving, "model.device=cpu"]))
    distances = [math.dist(*pair) for pair in zip(first_gradients(run), exact, strict=True)]
    sizes = [math.hypot(*gradient) for gradient in exact]
    errors = step_errors(events(run, "step"), events(golden, "step"))
    errors["whole"] = [math.hypot(*distances) / math.hypot(*sizes)]
    errors["worst_tensor"] = [distance / size for distance, size in zip(distances, sizes, strict=True)]
    pytorch = json.loads((golden / "bf16-error.json").read_text())
    return require_within(errors, BF16_LIMITS | {kind: TIMES_PYTORCHS_ERROR * error for kind, error in pytorch.items()})


def against_conservative_path(check: Check, case: str) -> Json:
    """One step on each path. They round differently, so losses are compared only if both choose the same experts."""

    def step(path: str) -> tuple[list[Json], list[int]]:
        profile = check.result_path(f"{case}-{path}-profile.jsonl")
        variables = {"VLFT_CONSERVATIVE": str(int(path == "conservative")), "VLFT_PROFILE": str(profile)}
        run = check.train(
            f"{case}-{path}", CASES / case / "run.toml", ["model.dtype=bf16", "train.max_steps=1"], variables
        )
        return events(run, "step"), [rows for layer in read_json_lines(profile)[0]["expert_rows"] for rows in layer]

    fast, fast_rows = step("fast")
    conservative, rows = step("conservative")
    errors = step_errors(fast, conservative)
    moved = sum(abs(ours - theirs) for ours, theirs in zip(fast_rows, rows, strict=True)) / 2 / sum(rows)
    if moved > MAX_MOVED_ROWS:
        raise Failure(f"{moved:.0%} of the rows go to other experts")
    return {"moved_rows": moved, **(errors if moved else require_within(errors, BF16_LIMITS))}


def greedy_tokens(check: Check, case: str) -> Json:
    golden = CASES / case
    predictions = check.result_path(f"{case}-answers.jsonl")
    files = ["--adapter", str(golden / "init"), "--data", str(GOLDENS / "data" / "train.jsonl")]
    arguments = ["eval", str(golden / "run.toml"), *files, "--generate", "--predictions", str(predictions)]
    settings = [f"generate.max_new_tokens={GOLDEN_ANSWER_TOKENS}", f"train.output_dir={check.work_path(case)}"]
    check.run_vlft(f"{case}-answers", arguments, settings)
    ours = [prediction["tokens"] for prediction in read_json_lines(predictions)]
    if ours != json.loads((golden / "answers.json").read_text()):
        raise Failure("the tokens differ from transformers'")
    return {"tokens": sum(map(len, ours))}


def repeat_and_resume(check: Check) -> Json:
    config = CASES / "qwen3-vl-moe-fp8" / "run.toml"
    settings = ["model.dtype=bf16", "lora.dropout=0.1", "train.schedule=constant", "train.max_steps=2"]
    runs = {name: check.train(name, config, settings) for name in ("first", "repeated")}
    runs["resumed"] = check.train("resumed", config, [*settings, "train.max_steps=1"])
    check.run_vlft("resume", ["train", config, "--resume"], [*settings, f"train.output_dir={runs['resumed']}"])
    adapters = {name: (run / "adapter" / ADAPTER).read_bytes() for name, run in runs.items()}
    for name, adapter in adapters.items():
        if adapter != adapters["first"]:
            raise Failure(f"the {name} run ends with another adapter")
    return {"equal_bytes": len(adapters["first"])}


def parity(check: Check) -> None:
    comparisons: dict[str, Callable[[], Json]] = {"a repeat and a resume": partial(repeat_and_resume, check)}
    for case in check.cases:
        comparisons[f"{case} in f32"] = partial(in_f32, check, case)
        comparisons[f"{case}'s greedy tokens"] = partial(greedy_tokens, check, case)
        chosen, count = experts(case)
        if count:
            comparisons[f"{case} in bf16, on both paths"] = partial(against_conservative_path, check, case)
        # Otherwise rounding to bf16 sends some tokens to other experts, and the run diverges from the golden.
        if chosen == count:
            comparisons[f"{case} in bf16"] = partial(in_bf16, check, case)

    def compare(title: str) -> None:
        try:
            check.report.figures[title] = comparisons[title]()
        except Failure as failure:
            check.fault(f"{title}: {failure}")

    with ThreadPoolExecutor(min(MAX_PROCESSES, os.cpu_count() or 1)) as pool:
        list(pool.map(compare, comparisons))
    check.note(
        f"{len(check.report.figures)} of {len(comparisons)} comparisons passed; golden cases: {len(check.cases)}"
    )
    if rerouted := sum(bool(figures.get("moved_rows")) for figures in check.report.figures.values()):
        check.note(
            f"in {rerouted} of them the two paths chose other experts for a few rows, so only the routing was compared"
        )
