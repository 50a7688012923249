#!/usr/bin/env python3
"""Write a random-weight checkpoint laid out on disk as the published one is.

Tensor names, the experts' orientation and FP8 scales are those of the published files, which differ from what
transformers' save_pretrained writes. Memory stays near one shard.

By default the config, tokenizer, template and processor files come from tests/goldens/models, and the sizes of
qwen3-vl-moe from scripts/gpu_check/qwen3-vl-30b.json. `--hub Qwen` downloads the published ones, without weights.
"""

import argparse
import functools
import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import snapshot_download  # type: ignore[import-not-found, unused-ignore]
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2Tokenizer

ROOT = Path(__file__).resolve().parents[2]
GOLDEN_MODELS = ROOT / "tests" / "goldens" / "models"
SIZES_OF_30B = ROOT / "scripts" / "gpu_check" / "qwen3-vl-30b.json"
PATCH = 16
SHARD_BYTES = 2 << 30
FP8_MAX = 448.0


class Published(NamedTuple):
    """The models on the hub that a family's files come from."""

    config: str
    processor: str  # with the tokenizer and the template


FAMILIES = {
    "qwen2.5-vl": Published("Qwen2.5-VL-7B-Instruct", "Qwen2.5-VL-3B-Instruct"),
    "qwen3-vl": Published("Qwen3-VL-2B-Instruct", "Qwen3-VL-4B-Instruct"),
    "qwen3-vl-moe": Published("Qwen3-VL-30B-A3B-Instruct", "Qwen3-VL-4B-Instruct"),
    "qwen3.5": Published("Qwen3.5-0.8B", "Qwen3-VL-4B-Instruct"),
    "qwen3.5-moe": Published("Qwen3.5-35B-A3B", "Qwen3-VL-4B-Instruct"),
}
# Qwen3.5's checkpoints get Qwen3's tokenizer, and so its token ids.
QWEN3_TOKEN_IDS = {
    "image_token_id": 151655,
    "video_token_id": 151656,
    "vision_start_token_id": 151652,
    "vision_end_token_id": 151653,
}


def settings_folder(hub: str | None, model: str) -> Path:
    """A folder with the model's settings files: a golden's, one in the folder `hub`, or a download of `hub`/`model`."""
    folder = Path(hub or GOLDEN_MODELS) / model
    if not hub or Path(hub).is_dir():
        return folder
    return Path(snapshot_download(f"{hub}/{model}", allow_patterns=["*.json", "*.jinja", "merges.txt"]))


def read_config(hub: str | None, model: str) -> dict:
    return json.loads((settings_folder(hub, model) / "config.json").read_text())


def base_config(hub: str | None, family: str) -> dict:
    """The family's config, before its widths and depths are cut."""
    config = read_config(hub, FAMILIES[family].config if hub else family)
    if hub and family.startswith("qwen3.5"):
        config.update(QWEN3_TOKEN_IDS)
        config["text_config"].update(vocab_size=151936, eos_token_id=151645)
    if not hub:
        config["vision_config"]["patch_size"] = PATCH
        if family == "qwen2.5-vl":
            config["vision_config"]["window_size"] = 8 * PATCH
        if family == "qwen3-vl-moe":
            sizes = json.loads(SIZES_OF_30B.read_text())
            for part in ("text_config", "vision_config"):
                config[part] |= sizes[part]
    return config


def shrink(config: dict) -> None:
    """Make every dimension small and, where the architecture allows, distinct."""
    text = config.get("text_config", config)
    vision = config["vision_config"]
    small = {
        "hidden_size": 128,
        "intermediate_size": 320,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 192,
        "shared_expert_intermediate_size": 64,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 48,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    text.update({key: value for key, value in small.items() if key in text})
    vision.update(hidden_size=96, intermediate_size=172, num_heads=4, out_hidden_size=128)
    if "rope_parameters" in text:
        text["rope_parameters"].update(partial_rotary_factor=0.25, mrope_section=[3, 3, 2])
    else:
        text["rope_scaling"]["mrope_section"] = [12, 10, 10] if "head_dim" in text else [4, 6, 6]


def shrink_around_heads(config: dict) -> None:
    """Shrink the model, but keep the published head sizes, and make the widths multiples of an FP8 block."""
    text = config.get("text_config", config)
    vision = config["vision_config"]
    small = {
        "hidden_size": 256,
        "intermediate_size": 384,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 384,
        "shared_expert_intermediate_size": 128,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    }
    text.update({key: value for key, value in small.items() if key in text})
    head = vision["hidden_size"] // vision["num_heads"]
    vision.update(hidden_size=2 * head, intermediate_size=172, num_heads=2, out_hidden_size=256)


def cut_depth(config: dict, layers: int | None, vision_layers: int | None) -> None:
    text = config.get("text_config", config)
    vision = config["vision_config"]
    if layers:
        text["num_hidden_layers"] = layers
        if "layer_types" in text:
            text["layer_types"] = list(itertools.islice(itertools.cycle(text["layer_types"]), layers))
    if vision_layers:
        vision["depth"] = vision_layers
        if "fullatt_block_indexes" in vision:
            vision["fullatt_block_indexes"] = [vision_layers - 1]
        if vision.get("deepstack_visual_indexes"):
            vision["deepstack_visual_indexes"] = list(range(min(3, vision_layers, text["num_hidden_layers"])))


def random_tensor(name: str, shape: torch.Size, family: str) -> torch.Tensor:
    """Nothing is left at zero or one, so a skipped bias or norm changes the loss."""
    if name.endswith("A_log"):  # a slow decay, so that the state carried between chunks matters
        return torch.linspace(-6, -3, shape[0])
    values = torch.randn(shape)
    if len(shape) == 1:
        is_gain = name.endswith("weight")
        stored_minus_one = family.startswith("qwen3.5") and "visual" not in name and "linear_attn.norm" not in name
        return values * 0.2 + (1.0 if is_gain and not stored_minus_one else 0.0)
    fan_in = shape[-1] if ".experts." in name else shape[1:].numel()
    return values.mul_(fan_in**-0.5)


def published_tensors(folder: Path, family: str, repeat_experts: bool) -> Iterator[tuple[str, torch.Tensor]]:
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    experts: dict[torch.Size, torch.Tensor] = {}
    for name, meta in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if ".experts." in name and meta.shape in experts:
            yield name, experts[meta.shape]
            continue
        values = random_tensor(name, meta.shape, family).bfloat16()
        if family == "qwen3-vl-moe" and ".experts." in name:
            values = values.transpose(1, 2).contiguous()
        if repeat_experts and ".experts." in name:  # drawing 29 billion values would take 20 minutes
            experts[meta.shape] = values
        if family == "qwen2.5-vl":
            name = name.replace("model.visual.", "visual.").replace("model.language_model.", "model.")
        yield name, values


@functools.lru_cache(maxsize=8)
def to_fp8(weight: torch.Tensor, block: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the e4m3 codes, the block scales and the f32 values that they stand for."""
    *lead, rows, columns = weight.shape
    blocks = weight.float().view(*lead, rows // block, block, columns // block, block)
    scales = blocks.abs().amax(dim=(-3, -1), keepdim=True) / FP8_MAX
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    scales = scales * torch.empty_like(scales).uniform_(0.6, 1.4)  # so that a misplaced scale shows
    return codes.view(weight.shape), scales.squeeze(-1).squeeze(-2), codes.float().mul_(scales).view(weight.shape)


class ShardWriter:
    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self.folder = folder
        self.shard_bytes = shard_bytes
        self.pending: dict[str, torch.Tensor] = {}
        self.shards: list[list[str]] = []
        self.total = 0

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self.pending[name] = tensor.clone()  # safetensors refuses tensors that share memory
        self.total += tensor.nbytes
        if sum(t.nbytes for t in self.pending.values()) >= self.shard_bytes:
            self.flush()

    def flush(self) -> None:
        if self.pending:
            save_file(self.pending, self.folder / f"{len(self.shards)}.part", {"format": "pt"})
            self.shards.append(list(self.pending))
            self.pending = {}

    def close(self) -> None:
        self.flush()
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self.shards):
            file = f"model-{number + 1:05}-of-{len(self.shards):05}.safetensors"
            (self.folder / f"{number}.part").rename(self.folder / file)
            weight_map |= dict.fromkeys(names, file)
        index = {"metadata": {"total_size": self.total}, "weight_map": weight_map}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_settings(folder: Path, config: dict, args: argparse.Namespace) -> None:
    source = settings_folder(args.hub, FAMILIES[args.family].processor if args.hub else args.family)
    template_source = settings_folder(args.hub, args.template) if args.template else source
    files = [file for file in source.iterdir() if file.stem != "chat_template" and "safetensors" not in file.name]
    # A folder of published files may hold the family's vocab.json and merges.txt once, beside the models.
    files += [*template_source.glob("chat_template.*"), *source.parent.glob("qwen-tokenizer/*")]
    folder.mkdir(parents=True)
    for file in files:
        shutil.copyfile(file, folder / file.name)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if not (folder / "tokenizer.json").exists():
        Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
    if not args.hub:
        images = json.loads((folder / "preprocessor_config.json").read_text()) | {"patch_size": PATCH}
        (folder / "preprocessor_config.json").write_text(json.dumps(images, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--real-size", action="store_true", help="keep the published widths and depths")
    parser.add_argument("--real-heads", action="store_true", help="tiny, with the published head sizes and FP8 blocks")
    parser.add_argument(
        "--all-experts", action="store_true", help="route to every expert: rounding cannot flip a choice"
    )
    parser.add_argument(
        "--hub", help="Qwen, the publisher on the hub, or a folder with a folder for each of its models"
    )
    parser.add_argument("--template", help="the model of --hub, or else the golden, to take the chat template from")
    parser.add_argument("--layers", type=int, help="of the decoder")
    parser.add_argument("--vision-layers", type=int, help="of the vision tower")
    parser.add_argument("--fp8", action="store_true", help="Qwen3-VL's official block-FP8 layout")
    parser.add_argument("--twin", type=Path, help="with --fp8: also write the same values as f32, for transformers")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.fp8 and not args.family.startswith("qwen3-vl"):
        parser.error("--fp8 writes the Qwen3-VL layout only")
    if args.twin and not args.fp8:
        parser.error("--twin needs --fp8")
    if (args.real_size or args.real_heads) and not args.hub and args.family != "qwen3-vl-moe":
        parser.error(f"this repository lacks the published sizes of {args.family}: add --hub Qwen")

    torch.manual_seed(args.seed)
    config = base_config(args.hub, args.family)
    if args.real_size:
        cut_depth(config, args.layers, args.vision_layers)
    else:
        (shrink_around_heads if args.real_heads else shrink)(config)
        cut_depth(config, args.layers or 4, args.vision_layers or 4)

    if args.all_experts and "moe" in args.family:
        config["text_config"]["num_experts_per_tok"] = config["text_config"]["num_experts"]

    block = 128 if args.real_size or args.real_heads else 32
    shard_bytes = SHARD_BYTES if args.real_size else 8 << 20
    write_settings(args.out, config, args)
    writer = ShardWriter(args.out, shard_bytes)
    twin = None
    if args.twin:
        write_settings(args.twin, config, args)
        twin = ShardWriter(args.twin, shard_bytes)
    for name, values in published_tensors(args.out, args.family, repeat_experts=args.real_size):
        if args.fp8 and "language_model" in name and name.removesuffix(".weight").endswith("_proj"):
            codes, scales, values = to_fp8(values, block)
            writer.add(name, codes)
            writer.add(name + "_scale_inv", scales)
        else:
            writer.add(name, values)
        if twin:
            twin.add(name, values.float())
    writer.close()
    if twin:
        twin.close()
    if args.fp8:
        fp8_config = read_config(args.hub, "Qwen3-VL-30B-A3B-Thinking-FP8" if args.hub else "qwen3-vl-moe-fp8")
        config["quantization_config"] = fp8_config["quantization_config"] | {"weight_block_size": [block, block]}
        (args.out / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
