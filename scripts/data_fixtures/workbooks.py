"""Workbooks as openpyxl and LibreOffice write them. LibreOffice's export to CSV says what each cell shows."""

import io
import subprocess
import tempfile
import zipfile
from datetime import date, datetime, time
from pathlib import Path

import openpyxl
from openpyxl.utils.datetime import CALENDAR_MAC_1904

# Each value with its number format.
CELLS = [
    (12.4, "0.00"),
    (12.4, "General"),
    (0.1 + 0.2, "General"),
    (2.675, "0.00"),
    (1.005, "0.00"),
    (1234567.5, "#,##0.00"),
    (-1234.5, "#,##0.00"),
    (-1234.5, "#,##0.00;(#,##0.00)"),
    (-3, "0.00;[Red]-0.00"),
    (0, "0.00"),
    (-0.004, "0.00"),
    (12.4, '"RM"0.00'),
    (1234.5, "#,##0.00\\ [$€-407]"),
    (1234.5, "[$$-409]#,##0.00"),
    (12.4, "_(* #,##0.00_);_(* \\(#,##0.00\\);_(@_)"),
    (0.075, "0.0%"),
    (42, "000000"),
    (4006381333931, "General"),
    (4006381333931, "0"),
    (5551234567, "000\\-000\\-0000"),
    ("007.50", "@"),
    (date(2024, 2, 1), "dd/mm/yyyy"),
    (date(2024, 2, 1), "dd\\.mm\\.yy"),
    (date(2024, 2, 1), "m/d/yyyy;@"),
    (date(2024, 2, 1), "yyyy\\-mm\\-dd"),
    (date(2024, 2, 1), "[$-409]d mmm yyyy"),
    (date(2024, 2, 1), "mmmm d, yyyy"),
    (datetime(2024, 2, 1, 14, 5), "yyyy-mm-dd hh:mm"),
    (time(14, 5), "h:mm AM/PM"),
    (True, "General"),
    ("Café & <Söhne>\nBerlin", "General"),
]


def convert(path: Path, kind: str) -> None:
    with tempfile.TemporaryDirectory() as profile:
        options = [f"-env:UserInstallation=file://{profile}", "--headless", "--convert-to", kind]
        subprocess.run(["soffice", *options, "--outdir", path.parent, path], check=True)


def book(rows: list[list]) -> openpyxl.Workbook:
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


def write_formats(folder: Path) -> None:
    rows = [[None, "0.png", value] for value, _ in CELLS]
    workbook = book([["Images"], [], [None, "image", "text"], *rows])
    for row, (_, code) in enumerate(CELLS, 4):
        workbook.active.cell(row, 3).number_format = code
    workbook.save(folder / "formats.xlsx")
    convert(folder / "formats.xlsx", "csv:Text - txt - csv (StarCalc):44,34,76")
    convert(folder / "formats.xlsx", "ods")
    workbook.epoch = CALENDAR_MAC_1904
    workbook.save(folder / "formats-1904.xlsx")
    workbook.iso_dates = True
    workbook.save(folder / "formats-iso.xlsx")


def write_fields(folder: Path) -> None:
    rows = [["file_name", "shop", "total"], ["0.png", "Alder", "12.40"], ["1.png", "Alder", "7.00"]]
    book(rows).save(folder / "fields.xlsx")
    for kind in ["xls", "ods"]:
        convert(folder / "fields.xlsx", kind)

    workbook = book([["Notes"]])
    workbook.active.sheet_state = "hidden"
    for name, below in [("Test", [["2.png", "Birch", "1.00"]]), ("Train", rows[1:])]:
        sheet = workbook.create_sheet(name)
        for row in [rows[0], *below]:
            sheet.append(row)
    sheet.merge_cells("B2:B3")
    workbook.active = sheet
    workbook.save(folder / "sheets.xlsx")

    book([rows[0], ["0.png", "Alder", "=6.2*2"]]).save(folder / "formula.xlsx")
    workbook = book([["image", "text"], ["0.png", date(2024, 2, 1)]])
    workbook.active["B2"].number_format = "mm-dd-yy"  # openpyxl's name for the built-in short date
    workbook.save(folder / "short-date.xlsx")
    endings: list[list] = [["#N/A"], [1234567890123456789], ["1", "note"]]
    bad = [["0.png", "Alder", *cells] for cells in endings]
    workbook = book([rows[0], *bad, ["0.png", "Alder", date(2024, 2, 1)], rows[1]])
    workbook.active["C5"].number_format = "[$-407]d mmmm yyyy"
    workbook.save(folder / "bad-cells.xlsx")


def write_expanding(folder: Path) -> None:
    """Small files that unpack to far more: one in its XML, and one by merging a long cell over many rows."""
    workbook = book([["image", "text"], ["0.png", "a" * 30_000]] + [["0.png"]] * 3000)
    workbook.active.merge_cells("B2:B3002")
    workbook.save(folder / "long-text.xlsx")

    plain = io.BytesIO()
    book([["image", "text"], ["0.png", "a"]]).save(plain)
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(folder / "long-xml.xlsx", "w", zipfile.ZIP_DEFLATED) as new:
        for member in old.namelist():
            new.writestr(member, old.read(member).replace(b"</sheetData>", b" " * (80 << 20) + b"</sheetData>"))


def write(folder: Path) -> None:
    write_formats(folder)
    write_fields(folder)
    write_expanding(folder)
