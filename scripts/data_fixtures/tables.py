"""One small data set, as `datasets`, pyarrow and pandas save it. twin.jsonl has the same examples."""

import io
import json
import shutil
from datetime import UTC, datetime, time
from decimal import Decimal
from pathlib import Path

import datasets
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet
from PIL import Image

from . import workbooks

QUESTIONS = ["Who sent this?", "Total; in €?", 'Is it "paid"?']
FIELDS = [
    {"vendor": "Café Müller", "total": 12.5, "items": [1, 2]},
    {"vendor": 'A, "B"\nC', "total": 7.0, "items": []},
    {"vendor": None, "total": -0.25, "items": [3]},
]
ANSWERS = [json.dumps(fields, ensure_ascii=False) for fields in FIELDS]
NAMES = ["0.png", "1.png", "2.png"]


def chat(question: object, answer: object) -> list[dict[str, object]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_jsonl(path: Path, records: list[dict]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_parquet(folder: Path, images: list[dict]) -> None:
    flat = datasets.Dataset.from_dict({"image": images, "question": QUESTIONS, "answer": ANSWERS}).cast_column(
        "image", datasets.Image()
    )
    flat.to_parquet(folder / "flat.parquet")
    for name, rows in [("train-00000-of-00002", [0, 1]), ("train-00001-of-00002", [2]), ("test-00000-of-00001", [1])]:
        flat.select(rows).to_parquet(folder / f"hub/data/{name}.parquet")

    parts = [[{"type": "image"}, {"type": "text", "text": question}] for question in QUESTIONS]
    answers = [[{"type": "text", "text": answer}] for answer in ANSWERS]
    # Where `content` mixes lists and strings, `datasets` stores JSON text.
    kinds: list[tuple[str, list, str | None]] = [("messages", answers, None), ("mixed-content", ANSWERS, "use_json")]
    for name, replies, mixed in kinds:
        columns = {"messages": list(map(chat, parts, replies)), "images": [[image] for image in images]}
        chats = datasets.Dataset.from_dict(columns, on_mixed_types=mixed)
        chats.cast_column("images", datasets.List(datasets.Image())).to_parquet(folder / f"{name}.parquet")

    table = pyarrow.table({"image": [image["bytes"] for image in images], "prompt": QUESTIONS, "completion": FIELDS})
    for codec in ["zstd", "gzip", "brotli"]:
        pyarrow.parquet.write_table(
            table,
            folder / f"{codec}.parquet",
            compression=codec,
            row_group_size=2,
            store_schema=False,
            write_statistics=False,
        )


def write_arrow(folder: Path) -> None:
    """The Parquet files' examples, as `save_to_disk` and Feather write them."""
    flat = datasets.Dataset.from_parquet(str(folder / "flat.parquet"))
    splits = datasets.DatasetDict(train=flat, test=flat.select([1]))
    splits.save_to_disk(folder / "saved", num_shards={"train": 2, "test": 1})
    for name in ["mixed-content", "typed"]:
        datasets.Dataset.from_parquet(str(folder / f"{name}.parquet")).save_to_disk(folder / f"saved-{name}")
    pyarrow.feather.write_feather(pyarrow.parquet.read_table(folder / "messages.parquet"), folder / "lz4.feather")
    long_cell = pyarrow.table({"image": ["0.png"], "text": ["a" * (600 << 20)]})
    pyarrow.feather.write_feather(long_cell, folder / "long-cell.feather", compression="zstd")


def write_typed(folder: Path) -> None:
    """One row of answers that are not text."""
    dates = b'{"inferred": {"date": "2024-01-05", "at": "2024-01-05 10:30:00"}}'
    columns = {
        "image": ["0.png"],
        "inferred": pyarrow.json.read_json(io.BytesIO(dates))["inferred"],
        "nanoseconds": pyarrow.array([-1_750_000_000], pyarrow.timestamp("ns")),
        "zoned": [datetime(2024, 1, 5, tzinfo=UTC)],
        "time": [time(1, 2)],
        "decimals": [{"whole": Decimal(12), "cents": Decimal("-0.50")}],
        "label": [1],
        "labels": [{"kinds": [1, -1]}],
    }
    kind = datasets.ClassLabel(names=["invoice", "receipt"])
    typed = datasets.Dataset(pyarrow.table(columns)).cast_column("label", kind)
    typed.cast_column("labels", {"kinds": datasets.List(kind)}).to_parquet(folder / "typed.parquet")


def write_oversized(folder: Path) -> None:
    """Small files with one row that is far past the limits."""
    zeros = pyarrow.ListArray.from_arrays([0, 30_000_000], pyarrow.repeat(0, 30_000_000))
    for name, answer in [("long-list", zeros), ("long-cell", ["a" * (600 << 20)])]:
        table = pyarrow.table({"image": ["0.png"], "text": answer})
        pyarrow.parquet.write_table(table, folder / f"{name}.parquet", compression="zstd", write_statistics=False)


def write(folder: Path) -> None:
    (folder / "hub/data").mkdir(parents=True)
    (folder / "imagefolder/train").mkdir(parents=True)
    for number, name in enumerate(NAMES):
        Image.new("RGB", (40 + 30 * number, 40), (90 * number, 30, 200)).save(folder / name, optimize=True)
        shutil.copy(folder / name, folder / "imagefolder/train")
    rows = list(zip(NAMES, QUESTIONS, ANSWERS, strict=True))
    write_jsonl(
        folder / "twin.jsonl",
        [{"messages": chat(question, answer), "images": [name]} for name, question, answer in rows],
    )
    write_parquet(folder, [{"bytes": (folder / name).read_bytes(), "path": None} for name in NAMES])
    write_typed(folder)
    write_oversized(folder)
    write_arrow(folder)
    workbooks.write(folder)

    frame = pandas.DataFrame(rows, columns=["file_name", "question", "answer"])
    frame.to_json(folder / "imagefolder/train/metadata.jsonl", orient="records", lines=True)
    frame.to_json(folder / "pandas.json", orient="records", indent=2)
    frame.to_csv(folder / "pandas.csv")
    frame.to_csv(folder / "windows-1252.csv", index=False, sep=";", encoding="cp1252", lineterminator="\r\n")
    frame.to_csv(folder / "utf-16.txt", index=False, sep="\t", encoding="utf-16", lineterminator="\r\n")
