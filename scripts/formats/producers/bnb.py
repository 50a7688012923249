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
    tensors = read_tensors(folder)
    values = {}
    for name in modules_ending(tensors, ".absmax"):
        state = QuantState.from_dict({key: part for key, part in tensors.items() if key.startswith(f"{name}.")}, "cpu")
        # Decode as one row, as the CUDA kernel does: the AVX-512 kernel misplaces blocks that cross a row's end.
        shape = state.shape
        state.shape = torch.Size([state.shape.numel()])
        state.dtype = torch.float32
        values[name] = dequantize_4bit(tensors[name], state).view(shape)
    return values
