"""The stage `doctor`: every kernel against its reference, and its speed beside cuBLAS."""

import json
from collections.abc import Mapping

from gpu_check.harness import Check, Failure, Json


def diagnose(check: Check, name: str, variables: Mapping[str, str]) -> tuple[Json, list[str]]:
    """Runs `vlft doctor`, and returns its report on the first GPU and its faults."""
    try:
        with check.half_of_the_time():
            output = check.run(name, [check.vlft, "doctor", "--json"], variables)
    except Failure as hang:
        return {}, [str(hang)]
    if not output.stdout:
        return {}, [output.cause()]
    diagnosis = json.loads(output.stdout)
    gpus = [device for device in diagnosis["devices"] if device["name"].startswith("cuda:")]
    if not gpus and not diagnosis["faults"]:
        return {}, [f"no GPU was tested: {diagnosis['notice'] or 'this build of vlft has no CUDA'}"]
    return gpus[0] if gpus else {}, diagnosis["faults"]


def doctor(check: Check, variables: Mapping[str, str] | None = None) -> None:
    variables = variables or {}
    gpu, faults = diagnose(check, "doctor", variables)
    check.report.figures["doctor"] = gpu
    kernels = gpu.get("kernels", [])
    origins = set(gpu.get("modules", {}).values())
    for origin in sorted(origin for origin in origins if origin.startswith(("cubin", "PTX"))):
        # The interpreter refuses every cubin.
        (check.fault if "refused" in origin and not check.rehearsal else check.note)(f"the driver loaded {origin}")
    check.note(f"{sum(not kernel['fault'] for kernel in kernels)} kernels agree with their references")
    for kernel in kernels:
        if kernel["name"].startswith("matmul_fp8") and kernel["share_of_cublas"]:
            teraflops = kernel["flops_per_second"] / 1e12
            check.note(f"{kernel['name']}: {teraflops:.3g} TFLOP/s, {kernel['share_of_cublas']:.0%} of cuBLAS")
    for fault in faults:
        check.fault(fault)
    if faults:
        # Synchronous launches name the faulty kernel. The conservative path shows whether training can work at all.
        for switch in ("VLFT_CUDA_SYNC", "VLFT_CONSERVATIVE"):
            _, remaining = diagnose(check, f"doctor-{switch}", {**variables, switch: "1"})
            check.note(f"with {switch}=1: {remaining[0] if remaining else 'no fault'}")
