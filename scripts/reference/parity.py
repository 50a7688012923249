#!/usr/bin/env python3
"""Train one small case in vlft and in transformers + PEFT, and compare the two runs.

The data mixes a plain example, two images in one turn, a text-only example and a
multi-turn conversation with a system prompt. PEFT's run is kept in --work, and a later call reuses it.
"""

import argparse
import hashlib
import json
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

HERE = Path(__file__).resolve().parent
INVOICES = HERE.parents[1] / "configs" / "invoices" / "invoices.jsonl"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def script(name: str, *args: object) -> None:
    done = subprocess.run([sys.executable, HERE / name, *map(str, args)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr[-2000:]}")


def turn(role: str, *parts: str | None) -> dict:
    """A message whose None parts are images."""
    return {"role": role, "content": [{"type": "text", "text": p} if p else {"type": "image"} for p in parts]}


def write_data(folder: Path, source: Path, seed: int) -> None:
    rng = random.Random(seed)
    samples = rng.sample([json.loads(line) for line in source.read_text().splitlines()], 4)
    for number, sample in enumerate(samples):  # PNG, so that both sides decode the same pixels
        size = (rng.randrange(150, 330), rng.randrange(260, 520))
        Image.open(source.parent / sample["image_path"]).convert("RGB").resize(size).save(folder / f"{number}.png")
    texts = [sample["text"] for sample in samples]
    shop, *_, total = json.loads(texts[3]).values()
    records = [
        {"image_path": "0.png", "text": texts[0]},
        {
            "messages": [
                turn("user", "First:", None, "Second:", None, "Read the second."),
                turn("assistant", texts[2]),
            ],
            "images": ["1.png", "2.png"],
        },
        {"messages": [turn("user", "Was heißt 发票?"), turn("assistant", "Rechnung, etwa über 12,50 €.")]},
        {
            "messages": [
                turn("system", "You read receipts."),
                turn("user", None, "Which shop?"),
                turn("assistant", shop),
                turn("user", "And the total?"),
                turn("assistant", total),
            ],
            "images": ["3.png"],
        },
    ]
    (folder / "train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def checkpoint_flags(args: argparse.Namespace) -> list[str]:
    flags = ["--hub", args.hub] if args.hub else []
    flags += ["--template", args.template] if args.template else []
    return flags + ["--real-heads"] * args.real_heads + ["--all-experts"] * (args.dtype == "bf16")


def prepare(folder: Path, args: argparse.Namespace) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_data(folder, args.data, args.seed)
    model = reference_model = SMOLVLM if args.family == "smolvlm" else folder / "model"
    if args.family != "smolvlm":
        reference_model = folder / "twin" if args.fp8 else model
        fp8 = ["--fp8", "--twin", reference_model] if args.fp8 else []
        script("make_checkpoint.py", args.family, model, "--seed", args.seed, *fp8, *checkpoint_flags(args))
    (folder / "run.toml").write_text(f"""[model]
id = "{model}"
quantize = "{"nf4" if args.nf4 else "none"}"
dtype = "f32"

[data]
train = "{folder}/train.jsonl"
prompt = "Please read this invoice and extract all relevant information."
validation_split = 0.0
shuffle = false
{"longest_edge = 1024" if args.family == "smolvlm" else "max_pixels = 120000"}

[lora]
rank = 4
alpha = 12
dropout = 0.0
targets = {json.dumps(args.targets.split(","))}
vision_targets = {json.dumps(args.vision_targets.split(",") if args.vision_targets else [])}
init_from = "{folder}/init"

[train]
output_dir = "{folder}/run"
max_steps = 3
batch_size = 1
gradient_accumulation = 2
learning_rate = 1e-4
schedule = "linear"
warmup_steps = 0
seed = {args.seed}
""")
    reference = [folder / "run.toml", "--set", f"model.id={reference_model}"]
    script("peft_train.py", *reference, "--write-init", folder / "init")
    script("peft_train.py", *reference, "--set", f"train.output_dir={folder}/reference")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", help="smolvlm, or a family of make_checkpoint.py")
    parser.add_argument("--vlft", default="target/release/vlft", help="the command that starts vlft")
    parser.add_argument("--data", type=Path, default=INVOICES, help="lines of image_path and text, a JSON object")
    parser.add_argument("--nf4", action="store_true", help="round the weights to NF4")
    for flag in ("--fp8", "--real-heads"):
        parser.add_argument(flag, action="store_true", help="as for make_checkpoint.py")
    for flag in ("--hub", "--template"):
        parser.add_argument(flag, help="as for make_checkpoint.py")
    parser.add_argument("--dtype", default="f32", help="vlft's; the reference always runs in f32")
    parser.add_argument("--targets", default="q_proj,k_proj,v_proj,o_proj")
    parser.add_argument("--vision-targets", default="")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], help="a further override, for vlft only")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "vlft-parity")
    args = parser.parse_args()

    options = (args.data.resolve(), args.fp8, args.nf4, args.targets, args.vision_targets, args.seed)
    case = repr((*options, checkpoint_flags(args)))
    folder = args.work.resolve() / f"{args.family}-{hashlib.sha256(case.encode()).hexdigest()[:8]}"
    if not (folder / "reference/adapter").exists():
        prepare(folder, args)
    print(f"case: {folder}", flush=True)
    shutil.rmtree(folder / "run", ignore_errors=True)
    overrides = [word for value in [f"model.dtype={args.dtype}", *args.set] for word in ("--set", value)]
    if subprocess.run([*shlex.split(args.vlft), "train", folder / "run.toml", *overrides]).returncode:
        sys.exit("vlft train failed")
    compare = [HERE / "compare.py", folder / "reference", folder / "run", "--init", folder / "init"]
    sys.exit(subprocess.run([sys.executable, *compare, "--dtype", args.dtype]).returncode)


if __name__ == "__main__":
    main()
