"""The stage `probe`: describes the machine, and finds the libraries and tools that the other stages need."""

import importlib.metadata
import json
import os
import platform
import shutil
import sys
from pathlib import Path

from gpu_check.harness import GOLDENS, Check, Failure, gibibytes

CUBLAS = "libcublas.so.13"
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
PACKAGES = ("torch", "torchvision", "transformers", "peft")


def find_tool(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=TOOLKIT / "bin")


def package_versions() -> dict[str, str]:
    return {name: package.version for name in PACKAGES for package in importlib.metadata.distributions(name=name)}


def find_cublas(check: Check) -> None:
    """If the loader finds no cuBLAS, adds the toolkit's or PyTorch's to LD_LIBRARY_PATH."""
    if check.run("cublas", [sys.executable, "-c", f"import ctypes; ctypes.CDLL('{CUBLAS}')"]).status == 0:
        return
    in_packages = (path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{CUBLAS}"))
    library = next(iter([*TOOLKIT.glob(f"lib*/{CUBLAS}"), *in_packages]), None)
    if not library:
        raise Failure(f"found no {CUBLAS}; install the CUDA 13 toolkit, or `pip install nvidia-cublas`")
    folders = [check.environment.get("LD_LIBRARY_PATH"), str(library.parent)]
    check.environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    check.note(f"cuBLAS is not on the loader's path; to run vlft yourself, add {library.parent} to LD_LIBRARY_PATH")


def require_usable_gpu(check: Check) -> None:
    """Fails if vlft cannot open the GPU. A self-test that fails or hangs is left for the stage `doctor`."""
    command = [str(check.vlft), "check", str(GOLDENS / "cases" / "qwen3-vl" / "run.toml"), "--set", "model.device=cuda"]
    try:
        with check.half_of_the_time():
            output = check.run("open", command)
    except Failure:
        return
    if "cannot use cuda:" in output.stderr or "does not have CUDA" in output.stderr:
        raise Failure(output.cause())


def probe(check: Check) -> None:
    version = check.run("version", [check.vlft, "--version"])
    if version.status:
        raise Failure(f"{check.vlft} does not start: {version.cause()}")
    machine = {
        "vlft": version.stdout.strip(),
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "free_disk_bytes": shutil.disk_usage(check.work).free,
    }
    packages = {"python": platform.python_version(), **package_versions()}
    check.report.figures |= machine | {"packages": packages}
    check.note(f"{machine['vlft']} on {machine['system']}, {machine['cores']} cores")
    sizes = [gibibytes(check.report.figures[key]) for key in ("memory_bytes", "free_disk_bytes")]
    check.note(f"{sizes[0]} of memory, {sizes[1]} of free disk")
    check.note(", ".join(f"{name} {number}" for name, number in packages.items()))
    for tool, arguments in [
        ("ldd", [str(check.vlft)]),
        ("nvidia-smi", ["--query-gpu=name,driver_version,memory.used,clocks.max.sm,power.limit", "--format=csv"]),
        ("nvcc", ["--version"]),
        ("compute-sanitizer", ["--version"]),
    ]:
        if program := find_tool(tool):
            check.run(tool, [program, *arguments])
        else:
            check.note(f"no {tool}")

    driver = check.run("driver", [sys.executable, Path(__file__).with_name("driver.py")])
    if driver.status:
        raise Failure(driver.cause())
    gpu = check.report.figures["gpu"] = json.loads(driver.stdout)
    major, minor = divmod(gpu["driver_cuda_version"] // 10, 100)
    check.note(f"{gpu['name']}, sm_{gpu['capability']}, {gibibytes(gpu['memory_bytes'])}, CUDA {major}.{minor}")
    if "interpreter" in gpu["name"] and not check.rehearsal:
        raise Failure("this driver is the PTX interpreter; take it off LD_LIBRARY_PATH, or pass --rehearse")
    find_cublas(check)
    require_usable_gpu(check)
    check.gpu = gpu
