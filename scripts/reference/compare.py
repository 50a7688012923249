#!/usr/bin/env python3
"""Compare a run with the reference run of the same config. Exits 1 where they differ.

Adapters are compared by how they moved from their common start: the weights
themselves would agree after a few steps even with wrong gradients.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors.numpy import load_file


class Tolerance(NamedTuple):
    loss: float  # relative, as is grad_norm
    grad_norm: float
    lowest_cosine: float  # between a tensor's change and the reference's
    size_error: float  # relative, of that change's norm


TOLERANCES = {"f32": Tolerance(5e-4, 1e-2, 0.98, 0.05), "bf16": Tolerance(3e-3, 3e-2, 0.93, 0.1)}


def steps(run: Path) -> list[dict]:
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if record["event"] == "step"]


def weights(adapter: Path) -> dict:
    return load_file(adapter / "adapter_model.safetensors")


def differences(reference: Path, run: Path, init: Path, dtype: str) -> Iterator[str]:
    limits = {"tokens": 0, "supervised_tokens": 0, "learning_rate": 1e-6}
    limits |= {"loss": TOLERANCES[dtype].loss, "grad_norm": TOLERANCES[dtype].grad_norm}
    wanted = steps(reference)
    got = steps(run)
    if not wanted or len(wanted) != len(got):
        yield f"{len(got)} steps, the reference has {len(wanted)}"
    for expected, found in zip(wanted, got, strict=False):
        for key, limit in limits.items():
            if not abs(expected[key] - found[key]) <= limit * abs(expected[key]):
                yield f"step {expected['step']}: {key} is {found[key]}, the reference has {expected[key]}"
    yield from adapter_differences(weights(init), weights(reference / "adapter"), weights(run / "adapter"), dtype)


def adapter_differences(start: dict, wanted: dict, got: dict, dtype: str) -> Iterator[str]:
    tolerance = TOLERANCES[dtype]
    if {k: v.shape for k, v in wanted.items()} != {k: v.shape for k, v in got.items()}:
        yield f"adapter keys or shapes differ, such as {sorted(wanted.keys() ^ got.keys())[:2]}"
        return
    for key in wanted:
        expected = (wanted[key] - start[key]).ravel()
        found = (got[key] - start[key]).ravel()
        if not expected.any():
            continue
        size = (found @ found / (expected @ expected)) ** 0.5
        cosine = expected @ found / (expected @ expected) / max(size, 1e-30)
        if not (cosine >= tolerance.lowest_cosine and abs(size - 1) <= tolerance.size_error):
            yield f"{key}: its change has cosine {cosine:.3f} with the reference's, and {size:.2f} times the size"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--init", type=Path, required=True, help="the adapter that both runs started from")
    parser.add_argument("--dtype", choices=TOLERANCES, default="f32")
    args = parser.parse_args()
    found = list(differences(args.reference, args.run, args.init, args.dtype))
    print("\n".join(found[:10]))
    print(f"{len(found)} differences, the first: {found[0]}" if found else "the runs agree")
    sys.exit(1 if found else 0)


if __name__ == "__main__":
    main()
