"""bitsandbytes, through transformers."""

from pathlib import Path

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from producers.common import Weights, modules_ending, read_tensors


def produce(source: Path, folder: Path, nested: bool) -> Weights:
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested)
    model = AutoModelForImageTextToText.from_pretrained(source, quantization_config=settings, device_map="cpu")
    model.save_pretrained(folder)
    tensors, values = read_tensors(folder), {}
    for name in modules_ending(tensors, ".absmax"):
        state = QuantState.from_dict({key: own for key, own in tensors.items() if key.startswith(f"{name}.")}, "cpu")
        # As one row, which is how its CUDA kernel sees it: the AVX-512 one misplaces blocks that cross a row's end.
        shape, state.shape, state.dtype = state.shape, torch.Size([state.shape.numel()]), torch.float32
        values[name] = dequantize_4bit(tensors[name], state).view(shape)
    return values
