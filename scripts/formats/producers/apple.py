"""mlx-vlm's converter."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from mlx_vlm.convert import convert

from producers.common import GOLDENS, Weights, read_config


def produce(_: Path, folder: Path, model: str, bits: int, group_size: int, dtype: str, wider: str) -> Weights:
    """mlx-vlm needs the published layout, so it converts the golden model. Modules ending in `wider` get 8 bits."""

    def settings_of(path: str, *_: object, **__: object) -> bool | dict:
        if not path.startswith("language_model"):
            return False
        return {"bits": 8, "group_size": 32} if path.endswith(wider) else True

    source = str(GOLDENS / "models" / model)
    convert(source, str(folder), True, group_size, bits, dtype=dtype, quant_predicate=settings_of)
    tensors = mx.load(str(folder / "model.safetensors"))
    settings = read_config(folder)["quantization"]
    values = {}
    for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        scheme = settings.get(module) or settings
        scales, biases = (tensors[f"{module}.{end}"].astype(mx.float32) for end in ("scales", "biases"))
        decoded = mx.dequantize(tensors[f"{module}.weight"], scales, biases, scheme["group_size"], scheme["bits"])
        values[f"{module}.weight"] = torch.from_numpy(np.array(decoded))
    return values
