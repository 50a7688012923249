"""Fails if modules of a crate import each other, or if a model family is named outside its folder."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CRATES = ["kernels", "weights", "ops", "data", "models", "trainer"]
FAMILY = re.compile(r"qwen|smolvlm|idefics|\bgemma|\bglm", re.IGNORECASE)
MAY_NAME_FAMILIES = ("models/src/families/", "weights/src/export/layouts.rs")

RustPath = tuple[str, ...]


def sources(crate: str) -> Iterator[tuple[Path, str]]:
    """Each file with its text, without tests."""
    for file in sorted((ROOT / crate / "src").rglob("*.*")):
        if file.suffix in (".rs", ".cu", ".cuh") and "tests" not in file.with_suffix("").parts[len(ROOT.parts) :]:
            yield file, re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", file.read_text())[0]


def flatten(tree: str) -> list[str]:
    """The paths in a `use` tree: a::{b, c} gives a::b and a::c."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        items = [group[1] + item.strip() for item in group[2].split(",") if item.strip()]
        tree = tree.replace(group[0], ",".join(items))
    return tree.split(",")


class Crate:
    def __init__(self, name: str) -> None:
        self.code: dict[RustPath, str] = {}
        for file, text in sources(name):
            parts = file.relative_to(ROOT / name / "src").with_suffix("").parts
            if file.suffix == ".rs" and parts != ("main",):
                self.code[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = re.sub(r"//.*", "", text)
        self.imports = {module: list(self.paths_in(module)) for module in self.code}

    def paths_in(self, module: RustPath) -> Iterator[RustPath]:
        """The items of this crate that a module names, each by its path from the crate's root."""
        code = self.code[module]
        imported = [path for tree in re.findall(r"\buse ([^;]+);", code) for path in flatten(tree)]
        for path in imported + re.findall(r"\b(?:crate|super)(?:::\w+)+", code):
            parts = tuple(part for part in path.split()[0].split("::") if part != "self")
            if parts[0] == "crate":
                yield parts[1:]
            elif ups := parts.count("super"):
                yield module[: len(module) - ups] + parts[ups:]
            elif (*module, parts[0]) in self.code:
                yield module + parts

    def definer(self, path: RustPath) -> RustPath:
        """The module that defines an item, through any re-exports."""
        depth = max(depth for depth in range(len(path) + 1) if path[:depth] in self.code)
        for source in self.imports[path[:depth]]:
            if source[-1:] == path[depth : depth + 1] and source != path[: depth + 1]:
                return self.definer(source)
        return path[:depth]

    def cycle(self) -> list[RustPath]:
        """A cycle among sibling modules, each with all that is inside it. Empty if there is none."""
        graph = defaultdict(set)
        for module, paths in self.imports.items():
            for other in map(self.definer, paths):
                depth = next((n + 1 for n, (a, b) in enumerate(zip(module, other, strict=False)) if a != b), 0)
                if depth:
                    graph[module[:depth]].add(other[:depth])
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            return list(error.args[1])
        return []


def faults() -> Iterator[str]:
    for crate in CRATES:
        if cycle := Crate(crate).cycle():
            yield f"{crate}: these modules import each other: {', '.join('::'.join(module) for module in cycle[1:])}"
        for file, text in sources(crate):
            name = file.relative_to(ROOT).as_posix()
            for number, line in enumerate(text.splitlines(), 1):
                if FAMILY.search(line) and not name.startswith(MAY_NAME_FAMILIES):
                    yield f"{name}:{number} names a model family"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
