"""Render the quick start's fictional invoices, and their answers, into configs/invoices/.

Needs Pillow and Debian's fonts-dejavu-core and fonts-liberation. With the same versions of these, every run writes
the same bytes.
"""

import argparse
import json
from pathlib import Path
from random import Random

from invoices.content import company_names, make_invoice
from invoices.layouts import LAYOUTS
from invoices.page import Page

COUNT = 105
SEED = 7
DEFAULT_OUT = Path(__file__).resolve().parent.parent / "configs" / "invoices"


def render(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    lines = []
    for index, name in enumerate(company_names(Random(SEED), COUNT)):
        # A generator per page keeps a change to one layout from altering the other pages.
        rng = Random(f"{SEED}/{index}")
        invoice = make_invoice(rng, name)
        page = Page(rng)
        LAYOUTS[index % len(LAYOUTS)](page, invoice)
        if rng.random() < 0.12:
            page.stamp_paid(rng)
        if rng.random() < 0.12:
            page.tilt(rng.choice((-1, 1)) * rng.uniform(0.6, 1.4))
        file_name = f"{index + 1:03}.png"
        page.to_palette().save(out / file_name, optimize=True)
        lines.append(json.dumps({"image_path": file_name, "text": invoice.answer}) + "\n")
    (out / "invoices.jsonl").write_text("".join(lines), encoding="utf-8", newline="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DEFAULT_OUT, help="folder to write to (default: configs/invoices)")
    out: Path = parser.parse_args().out
    render(out)
    print(f"wrote {COUNT} invoices to {out}")


if __name__ == "__main__":
    main()
