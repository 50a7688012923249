"""Three-step training runs: a vlft config, the adapter that it starts from and its answers, and PEFT's result."""

import json
import shutil
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import torch
from peft import PeftModel
from tokenizers import Tokenizer

import peft_train
from answers import greedy_logprobs, greedy_tokens
from goldens import data
from goldens.files import write_json, write_json_lines

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ALL_SEVEN = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
LINEAR_ATTENTION = ["in_proj_qkv", "in_proj_z", "out_proj"]
LATENT_ATTENTION = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]
WITH_EXPERTS = ["q_proj", "v_proj", "experts"]
VISION_THETA = 3.0


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    targets: list[str]
    vision_targets: list[str] = field(default_factory=list)
    image_size: dict[str, int] = field(default_factory=dict)  # keys of [data]; without any, the model's size
    quantize: str = "none"
    rank: int = 3
    rslora: bool = False
    logprobs: bool = False  # also record the log-probabilities of the first answer
    vision_theta: bool = False  # also record the first loss with VISION_THETA as the vision tower's RoPE base


CASES = [
    Case(
        "qwen2.5-vl",
        "qwen2.5-vl",
        ALL_SEVEN,
        ["qkv", "attn.proj", "up_proj", "merger.mlp.0", "patch_embed.proj"],
        rank=2,
        vision_theta=True,
    ),
    Case(
        "qwen3-vl",
        "qwen3-vl",
        ["q_proj", "down_proj"],
        ["qkv", "linear_fc1", "linear_fc2", "patch_embed.proj"],
        image_size={"max_pixels": 3000},
        rank=2,
        vision_theta=True,
    ),
    Case("qwen3-vl-thinking", "qwen3-vl-thinking", ATTENTION, rslora=True),
    Case("qwen3-vl-moe", "qwen3-vl-moe", WITH_EXPERTS),
    Case("qwen3-vl-moe-fp8", "qwen3-vl-moe-fp8", WITH_EXPERTS),
    Case("qwen3-vl-moe-nf4", "qwen3-vl-moe-fp8", ATTENTION, quantize="nf4"),
    Case("qwen3-vl-moe-resaved", "qwen3-vl-moe-resaved", [*ATTENTION, "gate_proj", "experts"]),
    Case("qwen3.5", "qwen3.5", [*ALL_SEVEN, *LINEAR_ATTENTION], ["qkv"], rank=2),
    Case("qwen3.5-moe", "qwen3.5-moe", [*WITH_EXPERTS, *LINEAR_ATTENTION, "up_proj", "shared_expert_gate"]),
    Case("qwen3.5-moe-fp8", "qwen3.5-moe-fp8", ["q_proj", "in_proj_qkv", "in_proj_a", "in_proj_b"]),
    Case("qwen3.5-moe-nf4", "qwen3.5-moe", ["o_proj", "out_proj"], quantize="nf4"),
    Case(
        "smolvlm",
        "smolvlm",
        ALL_SEVEN,
        ["q_proj", "out_proj", "fc1", "patch_embedding", "modality_projection.proj"],
        rank=2,
    ),
    Case("smolvlm-nf4", "smolvlm", ATTENTION, image_size={"longest_edge": 64}, quantize="nf4"),
    Case(
        "gemma4-e",
        "gemma4-e",
        [*ATTENTION, "down_proj", "per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"],
        ["q_proj.linear", "down_proj.linear", "input_proj", "embedding_projection"],
        rank=2,
        logprobs=True,
    ),
    Case("gemma4-e-nf4", "gemma4-e", ["k_proj", "v_proj"], image_size={"max_pixels": 6000}, quantize="nf4", rank=2),
    Case("gemma4", "gemma4", ALL_SEVEN, ["k_proj.linear", "v_proj.linear"], rank=2),
    Case("gemma4-moe", "gemma4-moe", [*WITH_EXPERTS, "k_proj", "up_proj"]),
    Case("gemma4-all-experts-nf4", "gemma4-all-experts", [*WITH_EXPERTS, "k_proj"], quantize="nf4"),
    Case("glm5-next", "glm5-next", [*ATTENTION, *LATENT_ATTENTION, "up_proj", "experts"], rank=2, logprobs=True),
    Case("glm5-next-nf4", "glm5-next", ["k_proj", "kv_b_proj"], quantize="nf4", rank=2),
    Case(
        "glm5-all-experts",
        "glm5-all-experts",
        ["q_proj", "f_a_proj", "f_b_proj", "b_proj", "g_b_proj", "kv_b_proj", "down_proj", "experts"],
        ["qkv", "merger.proj", "gate_proj"],
        rank=2,
    ),
    Case("all-experts-qwen3-vl", "all-experts-qwen3-vl", WITH_EXPERTS, logprobs=True),
    Case("all-experts-qwen3.5", "all-experts-qwen3.5", [*WITH_EXPERTS, "in_proj_qkv"]),
]


def run_config(case: Case) -> dict[str, dict]:
    return {
        "model": {"id": f"../../models/{case.model}", "quantize": case.quantize, "dtype": "f32"},
        "data": {
            "train": "../../data/train.jsonl",
            "prompt": data.PROMPT,
            "validation_split": 0.0,
            "shuffle": False,
            **case.image_size,
        },
        "lora": {
            "rank": case.rank,
            "alpha": 12,
            "dropout": 0.0,
            **({"rslora": True} if case.rslora else {}),
            "targets": case.targets,
            "vision_targets": case.vision_targets,
            "init_from": "init",
        },
        "train": {
            "max_steps": 3,
            "batch_size": 1,
            "gradient_accumulation": 2,
            "learning_rate": 1e-3,
            "schedule": "linear",
            "warmup_steps": 0,
        },
    }


def as_toml(config: dict[str, dict]) -> str:
    """These values are spelt the same in JSON and TOML."""
    return "\n".join(
        f"[{section}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for section, table in config.items()
    )


def save_adapter(model: PeftModel, weights_path: Path) -> dict:
    """Keep only the weights of what PEFT saves, and return the adapter's config."""
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved, save_embedding_layers=False)  # "auto" looks the base model up on the hub
        shutil.copyfile(Path(saved) / "adapter_model.safetensors", weights_path)
        return json.loads((Path(saved) / "adapter_config.json").read_text())


def write_init(config: dict, folder: Path, model_id: str) -> None:
    """B is not zero, so that A has a gradient in the first step."""
    fresh = {key: value for key, value in config["lora"].items() if key != "init_from"}
    model = peft_train.load_model(config | {"lora": fresh})
    peft_train.randomise_lora_b(model)
    folder.mkdir()
    settings = save_adapter(model, folder / "adapter_model.safetensors")
    write_json(folder / "adapter_config.json", settings | {"base_model_name_or_path": model_id})


def checked_encoder(checkpoint: Path, settings: dict) -> peft_train.Encoder:
    encode = peft_train.Encoder(str(checkpoint), settings)
    used = json.loads(encode.processor.tokenizer.backend_tokenizer.to_str())
    described = json.loads(Tokenizer.from_file(str(checkpoint / "tokenizer.json")).to_str())
    # For Qwen3.5, transformers rebuilds these two stages whatever the files say, and vlft must do the same.
    rebuilt = ["pre_tokenizer", "model"] if "qwen3_5" in (checkpoint / "config.json").read_text() else []
    for stage in {"added_tokens", "normalizer", "pre_tokenizer", "model"}.difference(rebuilt):
        assert used[stage] == described[stage], f"transformers replaced the {stage} of {checkpoint.name}'s tokenizer"
    return encode


def first_step(config: dict, encode: peft_train.Encoder, conversations: list) -> tuple[float, list[torch.Tensor]]:
    """The first step's loss, and each adapter tensor's gradient."""
    model = peft_train.load_model(config)
    batch = peft_train.step_batches(conversations, config["train"])[0]
    sequences = [sequence for conversation in batch for sequence in encode(*conversation)]
    summed = torch.stack([peft_train.summed_loss(model, *sequence) for sequence in sequences]).sum()
    loss = summed / sum(len(positions) for _, positions in sequences)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return loss.item(), list(torch.autograd.grad(loss, weights))


def bf16_error(config: dict, encode: peft_train.Encoder, conversations: list) -> dict[str, float]:
    """The error of PyTorch's first gradient in bf16, relative to f32: over all tensors, and in the worst one."""
    exact, rounded = (
        first_step(config | {"model": config["model"] | {"dtype": dtype}}, encode, conversations)[1]
        for dtype in ("f32", "bf16")
    )
    errors = torch.stack([(in_bf16 - in_f32).norm() for in_bf16, in_f32 in zip(rounded, exact, strict=True)])
    sizes = torch.stack([gradient.norm() for gradient in exact])
    return {"whole": (errors.norm() / sizes.norm()).item(), "worst_tensor": (errors / sizes).max().item()}


def with_vision_theta(config: dict, encode: peft_train.Encoder, conversations: list) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(config["model"]["id"], folder, dirs_exist_ok=True)
        settings = json.loads(Path(folder, "config.json").read_text())
        settings["vision_config"]["rope_parameters"] = {"rope_theta": VISION_THETA}
        write_json(Path(folder, "config.json"), settings)
        loss, _ = first_step(config | {"model": config["model"] | {"id": folder}}, encode, conversations)
    return {"rope_theta": VISION_THETA, "loss": loss}


def write(case: Case, folder: Path, checkpoint: Path) -> None:
    """`checkpoint` holds the case's model in a layout that transformers reads correctly."""
    torch.manual_seed(zlib.crc32(case.name.encode()))
    folder.mkdir()
    (folder / "run.toml").write_text(as_toml(run_config(case)))
    config = peft_train.read_config(folder / "run.toml", [])
    model_id = run_config(case)["model"]["id"]
    config["model"]["id"] = str(checkpoint)
    config["lora"]["init_from"] = str(folder / "init")
    write_init(config, folder / "init", model_id)

    model = peft_train.load_model(config)
    conversations = peft_train.read_conversations(config["data"]["train"], config["data"]["prompt"])
    encode = checked_encoder(checkpoint, config["data"])
    answers = list(greedy_tokens(model, encode, conversations, limit=24))
    (folder / "answers.json").write_text(json.dumps(answers) + "\n")
    if case.logprobs:
        logprobs = greedy_logprobs(model, encode, conversations[0], limit=24)
        (folder / "logprobs.json").write_text(json.dumps(logprobs[: len(answers[0])]) + "\n")
    write_json(folder / "bf16-error.json", bf16_error(config, encode, conversations))
    if case.vision_theta:
        write_json(folder / "vision-theta.json", with_vision_theta(config, encode, conversations))
    steps = list(peft_train.train(model, encode, conversations, config["train"]))
    for step in steps:
        del step["seconds"]
    write_json_lines(folder / "metrics.jsonl", [peft_train.start_event(model), *steps])
    save_adapter(model, folder / "adapter.safetensors")
