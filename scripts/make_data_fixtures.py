#!/usr/bin/env python3
"""Writes tests/fixtures/images and tests/fixtures/tables: files as their usual producers save them.

Needs scripts/data_fixtures/requirements.txt, LibreOffice Calc, libtiff's `tiffcp`, and libjpeg's `cjpeg`.
"""

import shutil
from pathlib import Path

from data_fixtures import images, tables

ROOT = Path(__file__).resolve().parent.parent / "tests/fixtures"


def main() -> None:
    for name in ["images", "tables"]:
        shutil.rmtree(ROOT / name, ignore_errors=True)
    images.write(ROOT / "images")
    tables.write(ROOT / "tables")


if __name__ == "__main__":
    main()
