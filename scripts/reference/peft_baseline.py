#!/usr/bin/env python3
"""Times a vlft config's steps in transformers and PEFT, set up as a careful user would set them up on a GPU.

A step is one padded batch in bf16, with SDPA, `grouped_mm` experts, fused AdamW, and logits at the supervised positions
only. Writes metrics.jsonl as vlft does, and in init/ the adapter that it started from. Exits 3 if it cannot run here.
"""

import argparse
import json
import re
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import peft
import torch
import transformers
from safetensors import safe_open
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.utils import cached_file

import peft_train
from answers import PER_TOKEN

CANNOT_RUN = 3
# Memory for the activations, as a share of the weights'. Running out freezes a machine with unified memory.
HEADROOM = 0.25


def give_up(reason: str) -> NoReturn:
    print(f"error: {reason}", file=sys.stderr)
    sys.exit(CANNOT_RUN)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda" and not torch.cuda.get_device_properties(device).is_integrated:
        return torch.cuda.mem_get_info(device)[0]
    return 1024 * int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0])


@torch.no_grad()
def fill_from_fp8(model: torch.nn.Module, model_id: str, block: int) -> None:
    """transformers drops the FP8 scales of experts in Qwen3-VL's published layout, so they are applied here."""
    files = json.loads(Path(cached_file(model_id, "model.safetensors.index.json")).read_text())["weight_map"]

    def read(name: str) -> torch.Tensor:
        with safe_open(cached_file(model_id, files[name]), "pt") as shard:
            return shard.get_tensor(name).to(model.device)

    for name, weight in model.named_parameters():
        values = read(name)
        if f"{name}_scale_inv" in files:
            scales = read(f"{name}_scale_inv").repeat_interleave(block, -2).repeat_interleave(block, -1)
            values = values.float().mul_(scales[..., : values.shape[-2], : values.shape[-1]])
        weight.copy_(values.mT if ".experts." in name else values)


def load_base(model_id: str, device: torch.device) -> torch.nn.Module:
    config = AutoConfig.from_pretrained(model_id)
    options = {"dtype": torch.bfloat16, "attn_implementation": "sdpa"}
    if "moe" in config.model_type:
        options["experts_implementation"] = "grouped_mm"
    quantization = vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        weights = 2 * AutoModelForImageTextToText.from_config(config).num_parameters()
    if (1 + HEADROOM) * weights > (free := free_bytes(device)):
        give_up(f"in bf16 the weights take {weights / 2**30:.0f} GiB, and {free / 2**30:.0f} GiB is free; try --layers")
    if not quantization:
        return AutoModelForImageTextToText.from_pretrained(model_id, **options).to(device)
    if config.model_type != "qwen3_vl_moe" or quantization["quant_method"] != "fp8":
        give_up("the baseline takes unquantized weights, or Qwen3-VL-30B-A3B's FP8")
    with device:
        model = AutoModelForImageTextToText.from_config(config, **options)
    fill_from_fp8(model, model_id, quantization["weight_block_size"][0])
    return model


def collate(examples: list[peft_train.Sequence]) -> tuple[dict, torch.Tensor]:
    """The inputs padded on the right, and the row and position of each supervised token."""
    batch = {}
    for key in {key for inputs, _ in examples for key in inputs}:
        values = [inputs[key] for inputs, _ in examples if key in inputs]
        is_padded = key in PER_TOKEN or values[0].dim() > 2  # SmolVLM's tiles are [1, tiles, ...]
        batch[key] = pad_sequence([value[0] for value in values], batch_first=True) if is_padded else torch.cat(values)
    places = [(row, position) for row, (_, positions) in enumerate(examples) for position in positions.tolist()]
    return batch, torch.tensor(places).T


def mean_loss(model: peft.PeftModel, batch: dict, places: torch.Tensor) -> torch.Tensor:
    base = model.get_base_model()
    batch = {key: value.to(base.device) for key, value in batch.items()}
    rows, positions = places.to(base.device)
    hidden = base.model(**batch, use_cache=False).last_hidden_state
    logits = base.lm_head(hidden[rows, positions - 1])
    return torch.nn.functional.cross_entropy(logits.float(), batch["input_ids"][rows, positions])


def train(model: peft.PeftModel, config: dict, device: torch.device) -> Iterator[dict]:
    data = config["data"]
    settings = config["train"]
    encode = peft_train.Encoder(config["model"]["id"], data)
    conversations = peft_train.read_conversations(Path(data["train"]), data.get("prompt", ""))
    batches = peft_train.step_batches(conversations, settings)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, scheduler = peft_train.make_optimizer(weights, settings, len(batches), fused=True)
    wait = torch.get_device_module(device).synchronize
    model.train()
    for step, step_conversations in enumerate(batches, 1):
        batch, places = collate([sequence for conversation in step_conversations for sequence in encode(*conversation)])
        wait()
        started = time.perf_counter()
        loss = mean_loss(model, batch, places)
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(weights, settings.get("max_grad_norm", 1.0))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        wait()
        yield {
            "event": "step",
            "step": step,
            "seconds": time.perf_counter() - started,
            "loss": loss.item(),
            "grad_norm": grad_norm.item(),
            "tokens": batch["attention_mask"].sum().item(),
            "supervised_tokens": places.shape[1],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    config = peft_train.read_config(args.config, args.set)
    device = torch.device(config["model"]["device"])
    output = Path(config["train"]["output_dir"])
    if device.type == "cuda" and not torch.cuda.is_available():
        give_up(f"PyTorch {torch.__version__} sees no GPU")
    torch.manual_seed(config["train"].get("seed", 42))
    lora = {"targets": ["q_proj", "k_proj", "v_proj", "o_proj"], **config.get("lora", {})}
    model = peft_train.add_adapter(load_base(config["model"]["id"], device), lora)
    model.save_pretrained(output / "init", save_embedding_layers=False)

    text = model.config.get_text_config()
    baseline = {package.__name__: package.__version__ for package in (torch, transformers, peft)}
    baseline |= {"attention": text._attn_implementation, "experts": text._experts_implementation}
    records = [peft_train.start_event(model) | {"baseline": baseline}]
    for record in train(model, config, device):
        print(json.dumps(record), flush=True)
        records.append(record)
    # On a GPU the host's memory, which is mostly mapped files, is left out in the baseline's favour.
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else on_host
    records.append({"event": "end", "peak_memory_bytes": peak})
    (output / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main()
