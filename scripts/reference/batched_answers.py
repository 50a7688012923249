#!/usr/bin/env python3
"""Answer a file of images with transformers' batched `generate`: the baseline for `vlft predict`'s speed.

The adapter is merged first, which is the fastest way. Prints one line of JSON for each image, and the time from the
first image to the last answer to standard error.
"""

import json
import sys
import time

import torch
from PIL import Image, ImageOps

import answers


@torch.no_grad()
def main() -> None:
    parser = answers.argument_parser(__doc__)
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args()
    adapted, encode, conversations = answers.load(args)
    settings = answers.greedy_settings(adapted, encode)
    model = adapted.merge_and_unload().eval()
    processor = encode.processor
    processor.tokenizer.padding_side = "left"

    started = time.perf_counter()
    for start in range(0, len(conversations), args.batch_size):
        batch = conversations[start : start + args.batch_size]
        prompts = [processor.apply_chat_template(messages[:-1], add_generation_prompt=True) for messages, _ in batch]
        images = [[ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths] for _, paths in batch]
        inputs = processor(text=prompts, images=images, padding=True, add_special_tokens=False, return_tensors="pt")
        output = model.generate(**inputs, **settings, max_new_tokens=args.max_new_tokens)
        for text in processor.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True):
            print(json.dumps({"text": text.strip()}), flush=True)
    print(f"{len(conversations)} answers in {time.perf_counter() - started:.1f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
