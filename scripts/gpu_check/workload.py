"""What is timed: the 30B recipe on the random checkpoint, or the user's own config."""

import json
import random
import statistics
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

from gpu_check.checkpoint import random_model
from gpu_check.harness import ROOT, Check, Json, read_json_lines

RECIPE = ROOT / "configs" / "invoice-qwen3-vl-30b.toml"
INVOICES = ROOT / "configs" / "invoices"
# An invoice's and its answer's length in Qwen's tokens. The random model has a token for almost every character,
# so texts are cut to these lengths.
INVOICE_TOKENS = 313
ANSWER_TOKENS = 59
LONG_TOKENS = 1000
LONG_ANSWER_TOKENS = 80
LONG_IMAGE_SIDE = 960
REHEARSAL = ["data.max_pixels=4096", "train.gradient_accumulation=2", "train.epochs=2", "generate.max_new_tokens=3"]
REHEARSAL_EXAMPLES = 5
REHEARSAL_TOKENS = 40
REHEARSAL_ANSWER_TOKENS = 8
REHEARSAL_IMAGE_SIDE = 64
# Turns off shuffling, validation and checkpoints, so that only steps are timed.
ONLY_STEPS = ["data.shuffle=false", "data.validation=", "data.validation_split=0.0", "train.save_every=0"]
ONLY_STEPS += ["train.select=last", "train.patience="]


@dataclass(frozen=True)
class Workload:
    config: Path
    settings: list[str]

    def extended(self, *settings: str) -> "Workload":
        return Workload(self.config, [*self.settings, *settings])

    def plan(self, check: Check, name: str) -> Json:
        return json.loads(check.run_vlft(name, ["check", self.config, "--json"], self.settings).stdout)

    def counts(self, check: Check, name: str) -> Json:
        """The plan's counts of tokens and steps, without the time that opening a GPU takes."""
        return self.extended("model.device=cpu", "train.memory_limit=1TiB").plan(check, name)


def noise_png(side: int, seed: int) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    generator = random.Random(seed)
    rows = b"".join(b"\0" + generator.randbytes(side) for _ in range(side))
    grey = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", grey) + chunk(b"IDAT", zlib.compress(rows, 1)) + chunk(b"IEND", b"")


def on_random_model(check: Check, name: str, images: list[Path], tokens: int, answer_tokens: int) -> Workload:
    """Cuts the invoices' answers to `answer_tokens`, and sizes the prompt so that the mean example has `tokens`."""
    data = check.work_path(f"{name}.jsonl")
    answers = [record["text"][: answer_tokens - 1] for record in read_json_lines(INVOICES / "invoices.jsonl")]
    records = [{"image_path": str(image), "text": answer} for image, answer in zip(images, answers, strict=False)]
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = [f"model.id={random_model(check)}", f"data.train={data}", f"generate.max_new_tokens={answer_tokens}"]
    settings += [*(REHEARSAL if check.rehearsal else []), *check.overrides]

    examples = Workload(RECIPE, [*settings, "data.prompt=?"]).counts(check, f"{name}-lengths")["examples"]
    missing = tokens - round(statistics.mean(example["tokens"] for example in examples))
    prompt = ("Read every field. " * tokens)[: max(missing, 0)] + "?"
    return Workload(RECIPE, [*settings, f"data.prompt={json.dumps(prompt)}"])


def recipe(check: Check, examples: int | None = None) -> Workload:
    """Steps of 1,250 tokens, on the first `examples` invoices."""
    if check.config:
        return Workload(check.config, check.overrides)
    images = [INVOICES / record["image_path"] for record in read_json_lines(INVOICES / "invoices.jsonl")][:examples]
    if check.rehearsal:
        return on_random_model(
            check, "invoices", images[:REHEARSAL_EXAMPLES], REHEARSAL_TOKENS, REHEARSAL_ANSWER_TOKENS
        )
    return on_random_model(check, "invoices", images, INVOICE_TOKENS, ANSWER_TOKENS)


def long_examples(check: Check) -> Workload:
    """One step's examples, of 4,000 tokens together."""
    images = [check.work_path(f"noise-{index}.png") for index in range(2 if check.rehearsal else 4)]
    for index, image in enumerate(images):
        image.write_bytes(noise_png(REHEARSAL_IMAGE_SIDE if check.rehearsal else LONG_IMAGE_SIDE, index))
    if check.rehearsal:
        return on_random_model(check, "long", images, 2 * REHEARSAL_TOKENS, REHEARSAL_ANSWER_TOKENS)
    return on_random_model(check, "long", images, LONG_TOKENS, LONG_ANSWER_TOKENS)
