"""`vlft convert --to gguf` against llama.cpp's own converter: a GGUF adapter's updates must be what that converter
makes of the merged model, less what it makes of the base.

LLAMA_CPP names llama.cpp's source folder. With a second argument, `goldens`, it rewrites tests/goldens/export/gguf.
"""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from harness import GOLDENS, Run, Verdicts, vlft

sys.path[:0] = [os.environ["LLAMA_CPP"], os.environ["LLAMA_CPP"] + "/gguf-py"]
converter: Any = importlib.import_module("convert_hf_to_gguf")
gguf: Any = importlib.import_module("gguf")

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LINEAR_ATTENTION = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
TARGETS = {
    "smolvlm": PROJECTIONS,
    "qwen2.5-vl": PROJECTIONS,
    "qwen3-vl": PROJECTIONS,
    "qwen3-vl-moe": [*PROJECTIONS[:4], "experts"],
    "qwen3.5": [*PROJECTIONS, *LINEAR_ATTENTION],
    "qwen3.5-moe": [*PROJECTIONS, *LINEAR_ATTENTION, "experts"],
}
WITH_GOLDENS = ["smolvlm", "qwen3.5-moe"]


def read(path: Path) -> tuple[dict, dict]:
    reader = gguf.GGUFReader(path)
    metadata = {name: field.contents() for name, field in reader.fields.items()}
    return metadata, {tensor.name: np.array(tensor.data) for tensor in reader.tensors}


def converted(model: Path, out: Path) -> tuple[dict, dict]:
    # The tiny models' tokenizers are none that llama.cpp knows.
    converter.TextModel.prepare_metadata = converter.ModelBase.prepare_metadata
    # Nor does the tiny SmolVLM name its decoder's class, as the published one does.
    converter.ModelBase.register("Idefics3ForConditionalGeneration")(converter.LlamaModel)
    sys.argv = ["convert_hf_to_gguf.py", str(model), "--outfile", str(out), "--outtype", "f32"]
    converter.main()
    return read(out)


def main(work: Path, writes_goldens: bool) -> None:
    verdicts = Verdicts()
    for case, targets in TARGETS.items():
        overrides = ["lora.init_from=", "lora.vision_targets=", f"lora.targets={targets}", "lora.rslora=true"]
        run = Run(case, work / case, *overrides)
        vlft("convert", run.adapter, "--to", "gguf", "--out", run.folder / "gguf")
        metadata, factors = read(run.folder / "gguf/adapter.gguf")
        of_base, base = converted(run.model, run.folder / "base.gguf")
        _, merged = converted(run.merge("merged", "--format", "f32"), run.folder / "merged.gguf")
        updates = {name: merged[name] - base[name] for name in base if not np.array_equal(merged[name], base[name])}
        architecture = "general.architecture"
        verdicts.require(f"{case}, the architecture", metadata[architecture] == of_base[architecture])
        verdicts.require(f"{case}, the names", set(factors) == {f"{name}.lora_{x}" for name in updates for x in "ab"})
        errors = []
        for name, update in updates.items():
            a, b = factors[f"{name}.lora_a"], factors[f"{name}.lora_b"]
            ours = metadata["adapter.lora.alpha"] / b.shape[-1] * (b @ a)
            errors.append(np.linalg.norm(ours - update) / np.linalg.norm(update))
        verdicts.require(f"{case}, {len(errors)} updates", max(errors) < 1e-3, f"off by {max(errors):.1g} at most")
        if writes_goldens and case in WITH_GOLDENS:
            write_golden(GOLDENS / "export/gguf" / case, run.adapter, updates)
    verdicts.finish()


def write_golden(folder: Path, adapter: Path, updates: dict) -> None:
    """The adapter, and each update's product with the vector 1, 2, 3..."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(adapter / "adapter_model.safetensors", folder)
    config = json.loads((adapter / "adapter_config.json").read_text()) | {"base_model_name_or_path": None}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    ramps = {name: np.arange(1, update.shape[-1] + 1, dtype=np.float32) for name, update in updates.items()}
    save_file({name: update @ ramps[name] for name, update in updates.items()}, folder / "products.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] == ["goldens"])
