"""Reading and copying a checkpoint's files."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

Weights = dict[str, torch.Tensor]

GOLDENS = Path(__file__).resolve().parents[3] / "tests" / "goldens"


def read_tensors(folder: Path) -> Weights:
    return {name: values for shard in folder.glob("*.safetensors") for name, values in load_file(shard).items()}


def read_config(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_text())


def copy_settings(model: str, folder: Path) -> None:
    """Copies all of a golden model's files except its weights."""
    shutil.copytree(GOLDENS / "models" / model, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)


def modules_ending(tensors: Weights, end: str) -> list[str]:
    return [name.removesuffix(end) for name in tensors if name.endswith(end)]
