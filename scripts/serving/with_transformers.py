"""transformers loads each family's merged model, and finds the loss that vlft finds with the adapter."""

import json
import shutil
import sys
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, FineGrainedFP8Config, logging

from harness import GOLDENS, Verdicts, vlft
from peft_train import Encoder, evaluate, read_conversations
from wide_models import train

DATA = GOLDENS / "data/train.jsonl"
CONVERSATIONS = read_conversations(DATA, "Read the invoice.")


def load(name: str, folder: Path, verdicts: Verdicts) -> torch.nn.Module:
    is_fp8 = "quantization_config" in json.loads((folder / "config.json").read_text())
    options = {"quantization_config": FineGrainedFP8Config(dequantize=True)} if is_fp8 else {}
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    if faults := {kind: keys for kind, keys in report.items() if keys}:
        verdicts.require(f"{name} loads", False, str(faults))
    return model


def loss(model: torch.nn.Module, folder: Path) -> float:
    """The loss with the processor, and so the image size, that `folder` holds."""
    return evaluate(model, Encoder(str(folder), {}), CONVERSATIONS)


def without_fp8(folder: Path) -> Path:
    """transformers drops the scales of stacked FP8 experts on a CPU, so PyTorch multiplies them out first."""
    twin = Path(shutil.copytree(folder, folder.with_name(folder.name + "-f32")))
    config = json.loads((twin / "config.json").read_text())
    rows, columns = config.pop("quantization_config")["weight_block_size"]
    (twin / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_scale_inv")]:
        name = key.removesuffix("_scale_inv")
        scales = tensors.pop(key).float().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        tensors[name] = tensors[name].float() * scales
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    return twin


def check_merges(case: str, work: Path, verdicts: Verdicts) -> None:
    run = train(case, work / f"run-{case}")
    ours = run.losses(DATA)
    for kind in ("bf16", "fp8"):
        name = f"transformers, {case} merged to {kind}"
        folder = run.merge(kind, "--format", kind)
        is_stacked = json.loads((folder / "config.json").read_text())["model_type"] in ("qwen3_vl_moe", "gemma4")
        is_stacked &= any(".experts." in key for key in load_file(next(folder.glob("*.safetensors"))))
        folder = without_fp8(folder) if kind == "fp8" and is_stacked else folder
        verdicts.compare_losses(name, loss(load(name, folder, verdicts), folder), ours)


def check_adapter(case: str, work: Path, verdicts: Verdicts) -> None:
    name = f"PEFT, {case} with the adapter"
    run = train(case, work / f"adapter-{case}")
    model = PeftModel.from_pretrained(load(name, run.model, verdicts), run.adapter)
    expected = get_peft_model_state_dict(model).keys()
    if differing := expected ^ load_file(run.adapter / "adapter_model.safetensors").keys():
        verdicts.require(f"{name} has the keys that its config names", False, str(sorted(differing)))
    verdicts.compare_losses(name, loss(model, run.model), run.losses(DATA))


def check_round_trip(work: Path, verdicts: Verdicts) -> None:
    """The experts come back with twice the rank, in a `rank_pattern`."""
    name = "PEFT, an expert adapter converted to MLX and back"
    run = train("qwen3-vl-moe", work / "round-trip")
    vlft("convert", run.adapter, "--out", run.folder / "mlx")
    vlft("convert", run.folder / "mlx", "--out", run.folder / "peft")
    model = PeftModel.from_pretrained(load(name, run.model, verdicts), run.folder / "peft")
    verdicts.compare_losses(name, loss(model, run.model), run.losses(DATA))


def main() -> None:
    work = Path(sys.argv[1])
    verdicts = Verdicts()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for case in sorted((GOLDENS / "cases").iterdir()):
        check_merges(case.name, work, verdicts)
    for name in ["gemma4-e", "gemma4", "gemma4-moe"]:
        check_adapter(name, work, verdicts)
    check_round_trip(work, verdicts)
    verdicts.finish()


if __name__ == "__main__":
    main()
