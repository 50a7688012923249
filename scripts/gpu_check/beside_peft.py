"""The stage `peft`: the same steps in vlft and in PEFT, for their times and for their losses."""

import json
import sys
from pathlib import Path

from gpu_check import workload
from gpu_check.checkpoint import first_layers, random_model
from gpu_check.harness import Check, Failure, Json, Skipped, events, gibibytes, set_options
from gpu_check.job import describe_step, median_step
from gpu_check.parity import BF16_LIMITS, require_within, step_errors
from gpu_check.probe import PACKAGES, package_versions

BASELINE = Path(__file__).resolve().parents[1] / "reference" / "peft_baseline.py"
CANNOT_RUN = 3  # the baseline's status where PyTorch has no GPU, or the model does not fit
WARM_UP_STEPS = 3
TIMED_STEPS = 10
COMPARED_LAYERS = 4
COMPARED_STEPS = 2


def train_with_peft(check: Check, name: str, load: workload.Workload) -> Path:
    run = check.work_path(name)
    device = "cpu" if check.rehearsal else "cuda"
    options = set_options([*load.settings, f"model.device={device}", f"train.output_dir={run}"])
    output = check.run(name, [sys.executable, BASELINE, load.config, *options])
    if output.status:
        raise (Skipped if output.status == CANNOT_RUN else Failure)(f"{name}: {output.cause()}")
    return run


def require_same_tokens(ours: list[Json], theirs: list[Json]) -> None:
    counts = [[(step["tokens"], step["supervised_tokens"]) for step in steps] for steps in (ours, theirs)]
    if counts[0] != counts[1]:
        raise Failure(f"the steps' tokens and supervised tokens are {counts[0]} in vlft, but {counts[1]} in PEFT")


def compare_losses(check: Check, load: workload.Workload) -> None:
    """Shows that the two stacks do the same work. Uses few layers, as bf16's rounding errors add up."""
    shallow = first_layers(random_model(check), COMPARED_LAYERS, check.work_path("shallow"))
    load = load.extended(f"model.id={shallow}", "lora.dropout=0.0", f"train.max_steps={COMPARED_STEPS}")
    peft = train_with_peft(check, "peft-losses", load)
    vlft = check.train("vlft-losses", load.config, [*load.settings, f"lora.init_from={peft / 'init'}"])
    ours = events(vlft, "step")
    theirs = events(peft, "step")
    require_same_tokens(ours, theirs)
    errors = step_errors(ours, theirs)
    check.report.figures["errors"] = errors
    layers = json.loads((shallow / "config.json").read_text())["text_config"]["num_hidden_layers"]
    check.note(
        f"on {layers} layers the first loss is {ours[0]['loss']:.4f}, and PEFT's {theirs[0]['loss']:.4f}; "
        f"the gradient's norm differs by {max(errors['grad_norm']):.1%}"
    )
    try:
        require_within({"loss": errors["loss"]}, BF16_LIMITS)
    except Failure as failure:
        check.fault(f"beside PEFT, the {failure}")


def compare_times(check: Check, load: workload.Workload) -> None:
    """Both run the vision tower in every step. vlft's time includes reading the images, and PEFT's does not."""
    warm_up, timed = (1, 1) if check.rehearsal else (WARM_UP_STEPS, TIMED_STEPS)
    load = load.extended(f"train.max_steps={warm_up + timed}", "train.cache_features=false")

    def note_speed(name: str, run: Path) -> Path:
        step = median_step(events(run, "step")[warm_up:])
        memory = events(run, "end")[0]["peak_memory_bytes"]
        check.report.figures[name] = step | {"peak_memory_bytes": memory}
        check.note(f"{name}: {describe_step(step)}, in {gibibytes(memory)}")
        return run

    vlft = note_speed("vlft", check.train("vlft", load.config, load.settings))
    peft = note_speed("PEFT", train_with_peft(check, "peft", load))
    require_same_tokens(events(vlft, "step"), events(peft, "step"))
    baseline = check.report.figures["baseline"] = events(peft, "start")[0]["baseline"]
    check.note("PEFT ran with " + ", ".join(f"{key} {value}" for key, value in baseline.items()))
    ratio = check.report.figures["PEFT"]["seconds"] / check.report.figures["vlft"]["seconds"]
    check.note(f"vlft's speed is {ratio:.3g} times PEFT's")


def peft(check: Check) -> None:
    installed = package_versions()
    if missing := [name for name in PACKAGES if name not in installed]:
        raise Skipped(f"{sys.executable} lacks {', '.join(missing)}")
    load = workload.recipe(check).extended(*workload.ONLY_STEPS, "model.dtype=bf16")
    if not check.config:
        compare_losses(check, load)
    compare_times(check, load)
