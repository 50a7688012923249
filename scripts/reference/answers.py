#!/usr/bin/env python3
"""Answer each example's last turn greedily with transformers and PEFT: the reference for `vlft eval --generate`.

Prints one line of JSON for each example, and the time that generating took to standard error.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

import peft_train

PER_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids")


def stop_tokens(model: PeftModel, encode: peft_train.Encoder) -> list[int]:
    listed = model.generation_config.eos_token_id or []
    return [*(listed if isinstance(listed, list) else [listed]), encode.processor.tokenizer.eos_token_id]


def greedy_settings(model: PeftModel, encode: peft_train.Encoder) -> dict[str, Any]:
    stops = stop_tokens(model, encode)
    return {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": stops, "pad_token_id": stops[0]}


@torch.no_grad()
def generate(model: PeftModel, encode: peft_train.Encoder, conversation: tuple, limit: int, **options: bool) -> Any:
    """transformers' greedy output. Nothing but the stop tokens is taken from the model's generation_config.json."""
    model.eval()
    inputs, positions = encode(*conversation)[-1]
    supervised = positions.tolist()
    start = max(at for at in supervised if at - 1 not in supervised)
    prompt = {key: value[:, :start] if key in PER_TOKEN else value for key, value in inputs.items()}
    settings = greedy_settings(model, encode)
    output = model.generate(**prompt, **settings, **options, max_new_tokens=limit, return_dict_in_generate=True)
    output.sequences = output.sequences[:, start:]
    return output


def greedy_tokens(model: PeftModel, encode: peft_train.Encoder, conversations: list, limit: int) -> Iterator[list[int]]:
    """Each answer's tokens, without the stop token."""
    for conversation in conversations:
        tokens = generate(model, encode, conversation, limit).sequences[0].tolist()
        yield tokens[:-1] if tokens[-1] in stop_tokens(model, encode) else tokens


def greedy_logprobs(model: PeftModel, encode: peft_train.Encoder, conversation: tuple, limit: int) -> list[float]:
    logits = generate(model, encode, conversation, limit, output_logits=True).logits
    return torch.cat(logits).log_softmax(-1).amax(-1).tolist()


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("config", type=Path)
    parser.add_argument("--adapter", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


def load(args: argparse.Namespace) -> tuple[PeftModel, peft_train.Encoder, list]:
    """The model with its adapter, the encoder, and the conversations to answer."""
    config = peft_train.read_config(args.config, [*args.set, f"lora.init_from={args.adapter}"])
    model = peft_train.load_model(config)
    encode = peft_train.Encoder(config["model"]["id"], config["data"])
    return model, encode, peft_train.read_conversations(args.data, config["data"].get("prompt", ""))


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    model, encode, conversations = load(args)
    started = time.perf_counter()
    for tokens in greedy_tokens(model, encode, conversations, args.max_new_tokens):
        print(json.dumps({"tokens": tokens, "generated": encode.processor.decode(tokens)}), flush=True)
    print(f"{len(conversations)} answers in {time.perf_counter() - started:.1f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
