"""Predicts to a sheet, edits one cell in LibreOffice Calc, saves, and trains: only that edit may be in the labels.

It needs the Python that has LibreOffice's `uno` module.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uno
from com.sun.star.beans import PropertyValue
from com.sun.star.connection import NoConnectException

from harness import GOLDENS, Verdicts, vlft, vlft_json

TEXTS = {
    "id": "007",
    "sum": "=1+1",
    "total": "12.40",
    "date": "03/04/2024",
    "iban": "12345678901234567890",
    "phone": "+49 30 1",
    "to": 'Müller; "Söhne", Köln\nHaus 2',
    "quoted": "'1e5",
    "flag": "true",
    "none": "",
}
TYPED = {"id": "007", "n": 12.5, "paid": False, "note": None, "items": [{"a": "1", "b": 2}], "list": "[1]"}
# Commas, double quotes and UTF-8.
CSV = {"FilterName": "Text - txt - csv (StarCalc)", "FilterOptions": "44,34,76"}


@contextmanager
def calc(work: Path) -> Iterator[Any]:
    pipe = f"pipe,name={work.parent.name};urp;"
    command = ["soffice", "--headless", f"-env:UserInstallation={(work / 'profile').as_uri()}", f"--accept={pipe}"]
    with subprocess.Popen(command) as office:
        local = uno.getComponentContext()
        resolver = local.ServiceManager.createInstanceWithContext("com.sun.star.bridge.UnoUrlResolver", local)
        while office.poll() is None:
            try:
                context = resolver.resolve(f"uno:{pipe}StarOffice.ComponentContext")
                break
            except NoConnectException:
                time.sleep(0.2)
        desktop = context.ServiceManager.createInstanceWithContext("com.sun.star.frame.Desktop", context)
        try:
            yield desktop
        finally:
            desktop.terminate()


def edit(desktop: Any, path: Path) -> tuple[list[str], Path]:
    """Replaces B3. Returns what row 2 shows, and the file that A2 links to."""
    options = {"Hidden": True, **(CSV if path.suffix == ".csv" else {})}
    properties = [PropertyValue(Name=name, Value=value) for name, value in options.items()]
    document = desktop.loadComponentFromURL(path.as_uri(), "_blank", 0, properties)
    sheet = document.Sheets.getByIndex(0)
    shown = [sheet.getCellByPosition(column, 1).String for column in range(1, 1 + len(TEXTS))]
    first = sheet.getCellByPosition(0, 1)
    link = first.TextFields.getByIndex(0).URL if first.TextFields.Count else ""
    sheet.getCellRangeByName("B3").String = "0042"
    document.store()
    document.close(True)
    return shown, Path(uno.fileUrlToSystemPath(link) if link else "")


def main(work: Path) -> None:
    verdicts = Verdicts()
    scans = work / "scans #1"
    scans.mkdir()
    for image in (GOLDENS / "data").glob("*.png"):
        (scans / f"é {image.name}").write_bytes(image.read_bytes())
    config = [GOLDENS / "cases/qwen3-vl/run.toml", f"--set=train.output_dir={work / 'run'}"]
    with calc(work) as desktop:
        for name, answer in (("texts", TEXTS), ("typed", TYPED)):
            (work / "schema.json").write_text(json.dumps({"const": answer}))
            for path in (work / f"{name}.xlsx", work / f"{name}.csv"):
                schema = f"--set=generate.schema={work / 'schema.json'}"
                vlft("predict", *config, scans, "--base", "--out", path, schema, "--max-new-tokens", 3000)
                shown, link = edit(desktop, path)
                if answer is TEXTS:
                    verdicts.require(f"{path.name} shows each value", shown == list(TEXTS.values()), str(shown))
                if path.suffix == ".xlsx":
                    verdicts.require(f"{path.name} links its scan", link.resolve() == (scans / "é 0.png").resolve())
                data = f"--set=data.train={path}"
                examples = vlft_json("check", *config, data, "--show", 9)["shown"]
                labels = [example["text"].partition("⟦")[2].partition("<|im_end|>")[0] for example in examples]
                expected = [answer, answer | {"id": "0042"}, answer, answer]
                is_same = labels == [json.dumps(label, ensure_ascii=False) for label in expected]
                verdicts.require(f"{path.name} has the edit and nothing else", is_same, "" if is_same else str(labels))
                vlft("train", *config, data, "--overwrite")
    verdicts.finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
