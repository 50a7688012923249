#!/usr/bin/env python3
"""Judge the confidences in the JSONL of `vlft predict` against a file of flat JSON labels, line by line.

A field that an answer lacks counts as wrong, with a confidence of 0.
"""

import argparse
import json
from pathlib import Path
from statistics import mean

BINS = 10

Judged = tuple[float, bool]


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def fields_of(text: str) -> dict:
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError):
        return {}


def auroc(values: list[Judged]) -> float:
    """The chance that a right value has a higher confidence than a wrong one."""
    right, wrong = ([confidence for confidence, is_right in values if is_right == side] for side in (True, False))
    return mean((a > b) + (a == b) / 2 for a in right for b in wrong) if right and wrong else float("nan")


def calibration_error(values: list[Judged]) -> float:
    """The gap between confidence and accuracy in bins of equal width, weighted by their sizes."""
    gaps = [0.0] * BINS
    for confidence, is_right in values:
        gaps[min(int(confidence * BINS), BINS - 1)] += confidence - is_right
    return sum(map(abs, gaps)) / len(values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("predictions", type=Path)
    args = parser.parse_args()
    fields: list[Judged] = []
    answers: list[Judged] = []
    for label, line in zip(read_lines(args.labels), read_lines(args.predictions), strict=True):
        assert Path(label["image_path"]).name == Path(line["image_path"]).name
        expected, generated = fields_of(label["text"]), fields_of(line["text"])
        fields += [(line["field_confidence"].get(key, 0.0), generated.get(key) == expected[key]) for key in expected]
        answers.append((line["confidence"], generated == expected))
    for name, values in (("fields", fields), ("answers", answers)):
        best = sorted(values, key=lambda value: -value[0])[: len(values) // 3]
        print(
            f"{sum(is_right for _, is_right in values)} of {len(values)} {name} right; AUROC {auroc(values):.3f}, "
            f"calibration error {calibration_error(values):.3f}; "
            f"of the most confident third, {sum(is_right for _, is_right in best)} of {len(best)}"
        )


if __name__ == "__main__":
    main()
