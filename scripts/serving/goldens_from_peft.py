#!/usr/bin/env python3
"""Regenerate tests/goldens/export/peft: tiny text models, adapters, and the weights that PEFT's own merge gives.

Needs the packages of scripts/reference/requirements.txt.
"""

import shutil
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PretrainedConfig, Qwen3MoeConfig

from harness import GOLDENS

SMALL = {"vocab_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
CASES = {
    "llama": (
        LlamaConfig(**SMALL, hidden_size=16, intermediate_size=32, tie_word_embeddings=False),
        LoraConfig(
            r=2,
            lora_alpha=3,
            use_rslora=True,
            target_modules=["q_proj", "v_proj", "down_proj", "embed_tokens"],
            rank_pattern={"layers.1.self_attn.q_proj": 5, "down_proj": 1},
            alpha_pattern={r"^model.layers.\d+.self_attn.v_proj": 7, "proj": 99},
            modules_to_save=["lm_head"],
        ),
    ),
    "gpt2": (
        GPT2Config(**SMALL, n_embd=8, n_positions=4),
        LoraConfig(r=2, lora_alpha=4, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True),
    ),
    # transformers saves these experts one by one, and PEFT adapts them as two stacks.
    "qwen3-moe": (
        Qwen3MoeConfig(**SMALL, hidden_size=8, num_key_value_heads=1, num_experts=3, moe_intermediate_size=4),
        LoraConfig(
            r=2,
            lora_alpha=4,
            target_modules=["q_proj"],
            target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
            rank_pattern={"experts.down_proj": 3},
        ),
    ),
}


def write(folder: Path, config: PretrainedConfig, lora: LoraConfig) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder / "model")
    model = get_peft_model(model, lora)
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder / "adapter")
    (folder / "adapter/README.md").unlink()
    model.merge_and_unload().save_pretrained(folder / "merged")
    (folder / "merged/model.safetensors").rename(folder / "merged.safetensors")
    shutil.rmtree(folder / "merged")


def write_fp8(folder: Path, name: str, side: int) -> None:
    """Writes a matrix that has no adapter as PyTorch rounds it to FP8, in blocks of `side` x `side`."""
    weight = load_file(folder / "model/model.safetensors")[name]
    blocks = weight.view(weight.shape[0] // side, side, -1, side)
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape)
    save_file({name: codes, f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}, folder / "fp8.safetensors")


def main() -> None:
    out = GOLDENS / "export/peft"
    shutil.rmtree(out, ignore_errors=True)
    for name, (config, lora) in CASES.items():
        write(out / name, config, lora)
    write_fp8(out / "llama", "model.layers.0.mlp.up_proj.weight", 16)


if __name__ == "__main__":
    main()
