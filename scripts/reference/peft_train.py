#!/usr/bin/env python3
"""Run a vlft config through transformers and PEFT.

Writes metrics.jsonl and adapter/ as vlft does, so that compare.py
can compare the two runs. It is also the CPU's speed baseline: it computes
logits at supervised positions only and does not recompute activations.
It takes examples in file order, makes no validation split, and validates once, at the end.
"""

import argparse
import json
import math
import resource
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor, get_scheduler

Sequence = tuple[dict, torch.Tensor]  # model inputs, and the positions of the supervised tokens

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "auto": torch.bfloat16}
LANGUAGE = r".*\.(language_model|text_model)\."
VISION = r".*\.(visual|vision_model|connector|vision_tower|embed_vision)\."
# Gemma 4 ends a turn with a token other than its eos_token, and may end a prompt with what no finished turn has.
END_OF_TURN = "<turn|>"
EMPTY_THOUGHT = "<|channel>thought\n<channel|>"
# GLM ends a turn with nothing, and stops at the token that opens the next.
NEXT_TURN = "<|user|>"
TOKEN_BUDGETS = (70, 140, 280, 560, 1120)


def read_config(path: Path, overrides: list[str]) -> dict:
    config = tomllib.loads(path.read_text())
    for name in config["data"].keys() & {"train", "validation"}:
        config["data"][name] = path.parent / config["data"][name]
    for section, name in (("model", "id"), ("lora", "init_from")):
        if name in config.get(section, {}) and (folder := path.parent / config[section][name]).is_dir():
            config[section][name] = str(folder)
    for override in overrides:
        key, text = override.split("=", 1)
        section, name = key.split(".")
        if not text:
            config.get(section, {}).pop(name, None)
            continue
        try:
            value = tomllib.loads(f"v = {text}")["v"]
        except tomllib.TOMLDecodeError:
            value = text
        config.setdefault(section, {})[name] = value
    return config


def round_to_nf4(model: torch.nn.Module) -> None:
    """Give the decoder's projections, experts included, the values that NF4 would store."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, weight in model.named_parameters():
        in_decoder = "language_model.layers" in name or "text_model.layers" in name
        if in_decoder and name.removesuffix(".weight").endswith(("_proj", "in_proj_qkv", "in_proj_z")):
            # As one row: on a CPU, bitsandbytes misreads blocks that cross the end of a row.
            packed = quantize_4bit(weight.data.view(1, -1), blocksize=64, quant_type="nf4")
            weight.data = dequantize_4bit(*packed).view(weight.shape)


def load_model(config: dict) -> PeftModel:
    model = config["model"]
    base = AutoModelForImageTextToText.from_pretrained(model["id"], dtype=DTYPES[model.get("dtype", "bf16")])
    if model.get("quantize") == "nf4":
        round_to_nf4(base)
    base.to(model.get("device", "auto").replace("auto", "cpu"))
    return add_adapter(base, config["lora"])


def add_adapter(base: torch.nn.Module, lora: dict) -> PeftModel:
    if "init_from" in lora:
        return PeftModel.from_pretrained(base, lora["init_from"], is_trainable=True)
    modules = [target for target in lora["targets"] if target != "experts"]
    patterns = [f"{LANGUAGE}(.*\\.)?{target}" for target in modules]
    patterns += [f"{VISION}(.*\\.)?{target}" for target in lora.get("vision_targets", [])]
    module = "mlp.experts" if any(".mlp.experts." in name for name, _ in base.named_parameters()) else "experts"
    experts = [f"{module}.gate_up_proj", f"{module}.down_proj"] if "experts" in lora["targets"] else None
    settings = LoraConfig(
        r=lora.get("rank", 16),
        lora_alpha=lora.get("alpha", 32),
        lora_dropout=lora.get("dropout", 0.0),
        use_rslora=lora.get("rslora", False),
        target_modules="|".join(patterns),
        target_parameters=experts,
    )
    return get_peft_model(base, settings)


def randomise_lora_b(model: PeftModel) -> None:
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)


def start_event(model: PeftModel) -> dict:
    trainable, total = model.get_nb_trainable_parameters()
    return {"event": "start", "parameters": total, "trainable_parameters": trainable}


def read_conversations(path: Path, prompt: str) -> list[tuple[list[dict], list[Path]]]:
    conversations = []
    for line in path.read_text().splitlines():
        record = json.loads(line)
        if "messages" in record:
            messages = record["messages"]
            images = record.get("images", [])
        else:
            question = [{"type": "image"}, {"type": "text", "text": prompt}]
            answer = [{"type": "text", "text": record["text"]}]
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            images = [record["image_path"]]
        conversations.append((messages, [path.parent / image for image in images]))
    return conversations


class Encoder:
    """Turns a conversation into sequences in which each answer follows the tokens that it follows at inference."""

    def __init__(self, model_id: str, data: dict) -> None:
        self.processor = AutoProcessor.from_pretrained(model_id)
        # A processor does not look for its template in tokenizer_config.json.
        self.processor.chat_template = self.processor.chat_template or self.processor.tokenizer.chat_template
        images = self.processor.image_processor
        limit = data.get("max_pixels", data.get("longest_edge"))
        if limit and hasattr(images, "max_soft_tokens"):
            tokens = limit // (images.patch_size * images.pooling_kernel_size) ** 2
            images.max_soft_tokens = max(budget for budget in TOKEN_BUDGETS if budget <= max(tokens, TOKEN_BUDGETS[0]))
        elif limit and hasattr(images, "max_image_tokens"):
            images.max_image_tokens = limit // (images.patch_size * images.merge_size) ** 2
        elif limit:
            images.size["longest_edge"] = limit
        tokenizer = self.processor.tokenizer
        added = tokenizer.get_added_vocab()
        self.end_of_turn = added.get(END_OF_TURN, added.get(NEXT_TURN, tokenizer.eos_token_id))

    def __call__(self, messages: list[dict], paths: list[Path]) -> list[Sequence]:
        images = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths]
        sequences: list[Sequence] = []
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt = self.processor.apply_chat_template(messages[:turn], add_generation_prompt=True)
            whole = self.processor.apply_chat_template(messages[: turn + 1])
            before = prompt.removesuffix(EMPTY_THOUGHT)
            assert whole.startswith(before), "the template renders this turn without its generation prompt"
            answer = self.processor.tokenizer.encode(whole.removeprefix(before), add_special_tokens=False)
            answer += [self.end_of_turn] * (NEXT_TURN in prompt)
            answer = answer[: answer.index(self.end_of_turn) + 1]

            parts = [part for m in messages[:turn] if isinstance(m["content"], list) for part in m["content"]]
            seen = images[: sum(part["type"] == "image" for part in parts)]
            inputs = dict(
                self.processor(text=[prompt], images=seen or None, return_tensors="pt", add_special_tokens=False)
            )
            start = inputs["input_ids"].shape[1]
            tails = {"input_ids": answer, "attention_mask": [1] * len(answer), "mm_token_type_ids": [0] * len(answer)}
            for key in tails.keys() & inputs.keys():
                inputs[key] = torch.cat([inputs[key], torch.tensor([tails[key]], dtype=inputs[key].dtype)], dim=1)

            positions = torch.arange(start, start + len(answer))
            earlier = sequences[-1][0]["input_ids"] if sequences else None
            if earlier is not None and torch.equal(earlier, inputs["input_ids"][:, : earlier.shape[1]]):
                positions = torch.cat([sequences.pop()[1], positions])
            sequences.append((inputs, positions))
        return sequences


def summed_loss(model: PeftModel, inputs: dict, positions: torch.Tensor) -> torch.Tensor:
    inputs = {key: value.to(model.device) for key, value in inputs.items()}
    positions = positions.to(model.device)
    logits = model(**inputs, logits_to_keep=positions - 1, use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits.float(), inputs["input_ids"][0, positions], reduction="sum")


@torch.no_grad()
def evaluate(model: PeftModel, encode: Encoder, conversations: list) -> float:
    model.eval()
    sequences = (sequence for conversation in conversations for sequence in encode(*conversation))
    losses = [(summed_loss(model, *sequence).item(), len(sequence[1])) for sequence in sequences]
    return sum(loss for loss, _ in losses) / sum(count for _, count in losses)


def step_batches(conversations: list, settings: dict) -> list[list]:
    """Each step's conversations."""
    size = settings.get("batch_size", 1) * settings.get("gradient_accumulation", 4)
    per_epoch = math.ceil(len(conversations) / size)
    steps = settings.get("max_steps", per_epoch * settings.get("epochs", 3))
    return [conversations[step % per_epoch * size :][:size] for step in range(steps)]


def make_optimizer(weights: list, settings: dict, steps: int, fused: bool | None = None) -> tuple:
    """AdamW and its schedule."""
    optimizer = torch.optim.AdamW(
        weights, settings.get("learning_rate", 2e-4), weight_decay=settings.get("weight_decay", 0.0), fused=fused
    )
    schedule = settings.get("schedule", "cosine").replace("constant", "constant_with_warmup")
    return optimizer, get_scheduler(schedule, optimizer, settings.get("warmup_steps", 0), steps)


def train(model: PeftModel, encode: Encoder, conversations: list, settings: dict) -> Iterator[dict]:
    """Yield one metrics record per optimizer step."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    batches = step_batches(conversations, settings)
    optimizer, scheduler = make_optimizer(weights, settings, len(batches))
    model.train()
    for step, batch in enumerate(batches):
        examples = [sequence for conversation in batch for sequence in encode(*conversation)]
        started = time.perf_counter()  # preprocessing is left out, in the baseline's favour
        supervised = sum(len(positions) for _, positions in examples)
        loss = 0.0
        for example in examples:
            share = summed_loss(model, *example) / supervised
            share.backward()
            loss += share.item()
        grad_norm = torch.nn.utils.clip_grad_norm_(weights, settings.get("max_grad_norm", 1.0)).item()
        learning_rate = scheduler.get_last_lr()[0]
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        yield {
            "event": "step",
            "step": step + 1,
            "loss": loss,
            "grad_norm": grad_norm,
            "learning_rate": learning_rate,
            "tokens": sum(inputs["input_ids"].numel() for inputs, _ in examples),
            "supervised_tokens": supervised,
            "seconds": time.perf_counter() - started,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--write-init", type=Path, help="only write an adapter with non-zero B, for lora.init_from")
    args = parser.parse_args()
    config = read_config(args.config, args.set)
    torch.manual_seed(config["train"].get("seed", 42))
    if args.write_init:
        config["lora"].pop("init_from", None)
    model = load_model(config)
    if args.write_init:
        randomise_lora_b(model)
        model.save_pretrained(args.write_init)
        return

    data = config["data"]
    output = Path(config["train"]["output_dir"])
    encode = Encoder(config["model"]["id"], data)
    output.mkdir(parents=True, exist_ok=True)
    with (output / "metrics.jsonl").open("w") as metrics:

        def log(record: dict) -> None:
            print(json.dumps(record), file=metrics, flush=True)
            print(record, flush=True)

        log(start_event(model))
        step = 0
        for record in train(
            model, encode, read_conversations(Path(data["train"]), data.get("prompt", "")), config["train"]
        ):
            step = record["step"]
            log(record)
        if "validation" in data:
            held_out = read_conversations(Path(data["validation"]), data.get("prompt", ""))
            log({"event": "eval", "step": step, "loss": evaluate(model, encode, held_out)})
        model.save_pretrained(output / "adapter")
        log({"event": "end", "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024})


if __name__ == "__main__":
    main()
