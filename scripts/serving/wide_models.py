"""The golden models, made wider: vLLM takes no head narrower than 32, and transformers misreads square experts."""

import copy
import dataclasses
import tomllib
from pathlib import Path
from typing import Any

from goldens import checkpoints, models
from harness import GOLDENS, Run

WIDTHS = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}


def write_model(name: str, work: Path) -> Path:
    folder = work / name
    model = next(model for model in models.MODELS if model.name == name)
    if folder.exists():
        return folder
    files: dict[str, Any] = copy.deepcopy(model.files)
    config = files["config.json"]
    text = config.get("text_config", config)
    text.update(WIDTHS, intermediate_size=256)
    if "rope_scaling" in text:
        text["rope_scaling"]["mrope_section"] = [12, 10, 10]
    if "out_hidden_size" in config["vision_config"]:
        config["vision_config"]["out_hidden_size"] = WIDTHS["hidden_size"]
    if "global_head_dim" in text:
        text["global_head_dim"] = 2 * WIDTHS["head_dim"]
    if "num_experts" in text:
        text["moe_intermediate_size"] = 96
    if not files.keys() & {"chat_template.json", "chat_template.jinja"}:
        files["chat_template.jinja"] = files["tokenizer_config.json"].pop("chat_template")
    checkpoints.write(dataclasses.replace(model, files=files), folder, work / f"{name}-twin")
    return folder


def train(case: str, folder: Path, *overrides: str) -> Run:
    """A golden case's settings, on the wider model and from a fresh adapter."""
    name = Path(tomllib.loads((GOLDENS / "cases" / case / "run.toml").read_text())["model"]["id"]).name
    return Run(case, folder, f"model.id={write_model(name, folder.parent)}", "lora.init_from=", *overrides)
