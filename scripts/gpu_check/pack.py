"""The stage `pack`: a stripped and compressed binary, to copy to a GPU machine that has no Rust."""

import lzma
import re
import shutil
from pathlib import Path

from gpu_check.harness import ROOT, Check, Failure

PACKED = ROOT / "target" / "gpu-check" / "vlft.xz"
MAX_BYTES = 60 * 2**20


def unpack(packed: Path, work: Path) -> Path:
    program = work / "vlft"
    with lzma.open(packed) as source, program.open("wb") as target:
        shutil.copyfileobj(source, target)
    program.chmod(0o755)
    return program


def output_of(check: Check, name: str, command: list[str | Path]) -> str:
    output = check.run(name, command)
    if output.status:
        raise Failure(f"{name}: {output.cause()}")
    return output.stdout


def source_bytes(check: Check) -> int:
    """The size of the checkout's files that git does not ignore, or of an unpacked tarball's."""
    if (ROOT / ".git").exists():
        names = output_of(check, "files", ["git", "-C", ROOT, "ls-files", "-z", "-co", "--exclude-standard"])
        paths = [ROOT / name for name in names.split("\0")]
    else:
        paths = [path for folder in ("configs", "kernels", "scripts", "tests") for path in (ROOT / folder).rglob("*")]
    return sum(path.stat().st_size for path in paths if path.is_file())


def pack(check: Check) -> None:
    stripped = check.work_path("vlft")
    output_of(check, "strip", ["strip", "-o", stripped, check.vlft])
    versions = re.findall(r"GLIBC_2\.(\d+)", output_of(check, "versions", ["readelf", "--version-info", stripped]))
    packed = check.work_path(PACKED.name) if check.rehearsal else PACKED
    packed.parent.mkdir(parents=True, exist_ok=True)
    packed.write_bytes(lzma.compress(stripped.read_bytes(), preset=0 if check.rehearsal else 6))

    binary = packed.stat().st_size
    sources = source_bytes(check)
    glibc = f"2.{max(map(int, versions))}"
    check.report.figures |= {"binary_bytes": binary, "source_bytes": sources, "glibc": glibc}
    check.note(f"{packed}: {binary / 2**20:.1f} MiB, and {(binary + sources) / 2**20:.1f} MiB with the checkout")
    check.note(f"it needs glibc {glibc} or later")
    if binary + sources >= MAX_BYTES:
        raise Failure(f"that is not under {MAX_BYTES >> 20} MiB; build for one GPU, as with CUDA_COMPUTE_CAP=90")
    # The later stages test the packed binary.
    check.vlft = unpack(packed, check.work)
