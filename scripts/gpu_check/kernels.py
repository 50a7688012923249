"""The stage `kernels`: compiles the `.cu` files with nvcc, and has vlft load, test and profile the result."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_check.doctor import doctor
from gpu_check.harness import ROOT, Check, Failure, Skipped
from gpu_check.kernel_profile import profile
from gpu_check.probe import find_tool

SOURCES = ROOT / "kernels" / "src" / "cuda" / "device"


def kernels(check: Check) -> None:
    if not (nvcc := find_tool("nvcc")):
        raise Skipped("found no nvcc, which comes with the CUDA toolkit")
    folder = check.work_path("compiled")
    sources = sorted(SOURCES.glob("*.cu"))
    folder.mkdir()
    kind = "ptx" if check.rehearsal else "cubin"  # the interpreter runs only PTX

    def compile_one(source: Path) -> None:
        options = [f"-{kind}", "-std=c++17", f"-arch=sm_{check.gpu['capability']}", "--resource-usage"]
        output = check.run(f"nvcc-{source.stem}", [nvcc, *options, source, "-o", folder / f"{source.stem}.{kind}"])
        if output.status:
            raise Failure(f"nvcc cannot compile {source.name}: {output.stderr[:1000]}")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, sources))
    check.note(f"compiled {len(sources)} files of {SOURCES.relative_to(ROOT)}")
    doctor(check, {"VLFT_KERNELS": str(folder)})
    profile(check, {"VLFT_KERNELS": str(folder)})
