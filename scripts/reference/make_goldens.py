#!/usr/bin/env python3
"""Regenerate tests/goldens: tiny checkpoints and data, and what transformers and PEFT compute from them.

Needs only the packages of requirements.txt: no network and no published files. On one machine every run writes the
same bytes; another processor may round the last bits differently.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import torch
from transformers.utils import logging

from goldens import cases, checkpoints, data, expressions, formats, models, optimizer, resize

GOLDENS = Path(__file__).resolve().parents[2] / "tests" / "goldens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=GOLDENS)
    parser.add_argument("--only", default="", help="only the models whose names have this prefix, and their cases")
    args = parser.parse_args()
    out = args.out
    torch.set_num_threads(1)  # the order of a sum depends on the number of threads
    logging.disable_progress_bar()
    if not args.only:
        for name in ("cases", "data", "models", "resize"):
            shutil.rmtree(out / name, ignore_errors=True)
            (out / name).mkdir(parents=True)
        data.write(out / "data")
        resize.write(out / "resize")
        expressions.write(out / "expressions.json")
        formats.write(out / "formats.safetensors")
        optimizer.write(out / "optimizer.json")

    with tempfile.TemporaryDirectory() as twins:
        for model in (model for model in models.MODELS if model.name.startswith(args.only)):
            shutil.rmtree(out / "models" / model.name, ignore_errors=True)
            readable = checkpoints.write(model, out / "models" / model.name, Path(twins) / model.name)
            for case in (case for case in cases.CASES if case.model == model.name):
                shutil.rmtree(out / "cases" / case.name, ignore_errors=True)
                cases.write(case, out / "cases" / case.name, readable)
                print(f"wrote {case.name}", flush=True)


if __name__ == "__main__":
    main()
