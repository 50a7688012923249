"""The stage `sanitize`: compute-sanitizer on the self-test and on one step of a tiny mixture of experts."""

import re
from concurrent.futures import ThreadPoolExecutor

from gpu_check.harness import GOLDENS, Check, Failure, Output, Skipped, events, set_options
from gpu_check.probe import find_tool

CONFIG = GOLDENS / "cases" / "qwen3-vl-moe-fp8" / "run.toml"
SETTINGS = ["model.device=cuda", "model.dtype=bf16", "train.max_steps=1"]
# cuBLAS's kernels synchronise in ways that the tools may not follow. initcheck must see their writes.
WITHOUT_CUBLAS = ["--kernel-name-exclude", "regex=^(_Z|nvjet|sm[0-9]+_|ampere_|cutlass)"]
TOOLS = {"memcheck": [], "racecheck": WITHOUT_CUBLAS, "initcheck": [], "synccheck": WITHOUT_CUBLAS}
PREFIX = "========= "  # of the sanitizer's own lines
# Headers and summaries, which report no fault of a kernel.
FRAME = re.compile(r"COMPUTE-SANITIZER|.*SUMMARY|Target application returned|Error: process didn't terminate|$")
# The sanitizer cannot run, as in "Error: Device not supported". But "Error: Race reported" is a finding.
REFUSAL = re.compile(r"Error: (?!Race|Potential)")
NOT_ATTACHED = "terminated before first instrumented API call"


def verdict(output: Output) -> str:
    """Returns the summary line of a clean run. Raises Failure on a finding, and Skipped if the tool cannot run."""
    lines = [line.removeprefix(PREFIX).strip() for line in output.stdout.splitlines() if line.startswith(PREFIX)]
    findings = [line for line in lines if not FRAME.match(line)]
    if refusals := [*filter(REFUSAL.match, findings[:1]), *(line for line in findings if NOT_ATTACHED in line)]:
        raise Skipped(f"compute-sanitizer was refused: {refusals[0]}")
    if findings or output.status:
        raise Failure("; ".join(findings[:2]) or output.cause())
    if warning := output.replaced_kernel():
        raise Failure(warning)
    if not lines:
        raise Failure("compute-sanitizer printed no summary")
    return lines[-1]


def sanitize(check: Check) -> None:
    if check.rehearsal:
        steps = events(check.train("step", CONFIG, SETTINGS), "step")
        check.note(f"the interpreter's own checks stand in for compute-sanitizer; loss {steps[0]['loss']:.4f}")
        return
    if not (sanitizer := find_tool("compute-sanitizer")):
        raise Skipped("found no compute-sanitizer, which comes with the CUDA toolkit")

    def run(tool: str) -> None:
        options = set_options([*SETTINGS, f"train.output_dir={check.work_path(tool)}"])
        command = [sanitizer, "--tool", tool, *TOOLS[tool], "--error-exitcode", "1"]
        command += [str(check.vlft), "train", str(CONFIG), *options]
        try:
            check.note(f"{tool}: {verdict(check.run(tool, command))}")
        except Failure as failure:
            check.fault(f"{tool}: {failure}")

    with ThreadPoolExecutor(len(TOOLS)) as pool:
        list(pool.map(run, TOOLS))
