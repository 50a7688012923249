"""ModelOpt: FP8 attention and NVFP4 elsewhere in the decoder, as in NVIDIA's mixed releases."""

from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText

from producers.common import Weights, modules_ending, read_tensors

FP8 = {"num_bits": (4, 3), "axis": None}
NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
SETTINGS = [
    {"quantizer_name": "*", "enable": False},
    {"quantizer_name": "*language_model*self_attn*weight_quantizer", "cfg": FP8},
    {"quantizer_name": "*language_model*self_attn*input_quantizer", "cfg": FP8},
    {"quantizer_name": "*language_model*mlp*_proj*weight_quantizer*", "cfg": NVFP4},
]


def produce(source: Path, folder: Path) -> Weights:
    torch.jit.script = lambda function: function  # ModelOpt still uses this decorator, which torch has dropped
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.bfloat16)
    tokens = torch.arange(300).view(1, -1)
    mtq.quantize(model, {"quant_cfg": SETTINGS, "algorithm": "max"}, lambda model: model(input_ids=tokens))
    export_hf_checkpoint(model, export_dir=folder)
    tensors = read_tensors(folder)
    values = {}
    for name in modules_ending(tensors, "_scale"):
        if name.endswith(".weight"):
            codes = tensors[name]
            scale = tensors[f"{name}_scale"]
            if codes.dtype == torch.uint8:
                packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
                double_scale = tensors[f"{name}_scale_2"]
                values[name] = packed.dequantize(scale=scale, double_scale=double_scale, block_sizes={-1: 16})
            else:
                values[name] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    return values
