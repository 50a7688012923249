"""The output: summary.json after each stage, and at the end a summary and one archive."""

import dataclasses
import io
import json
import tarfile
from pathlib import Path

from gpu_check.harness import Report

# Before compression, so the archive stays under 16 MiB.
MAX_BYTES = 15 * 2**20
CUT = b"\n[the middle of this file was left out]\n"


def save(reports: list[Report], folder: Path) -> None:
    (folder / "summary.json").write_text(json.dumps(list(map(dataclasses.asdict, reports))) + "\n")


def summary(reports: list[Report]) -> str:
    lines = []
    for report in reports:
        lines.append(f"{report.stage}: {report.status} ({report.seconds:.0f} s)")
        lines += [f"  {line}" for line in report.lines] + [f"  FAULT: {fault}" for fault in report.faults]
    return "\n".join(lines)


def write_archive(folder: Path) -> Path:
    """If the logs exceed MAX_BYTES, the middle of the longest ones is cut out."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    longest = MAX_BYTES
    while sum(min(path.stat().st_size, longest) for path in paths) > MAX_BYTES:
        longest //= 2
    target = folder.with_name(f"{folder.name}.tar.gz")
    with tarfile.open(target, "w:gz") as archive:
        for path in paths:
            with path.open("rb") as file:
                content = file.read(longest)
                if file.read(1):
                    file.seek(-(longest // 2), io.SEEK_END)
                    content = content[: longest // 2] + CUT + file.read()
            member = tarfile.TarInfo(str(path.relative_to(folder.parent)))
            member.size = len(content)
            member.mtime = int(path.stat().st_mtime)
            archive.addfile(member, io.BytesIO(content))
    return target
