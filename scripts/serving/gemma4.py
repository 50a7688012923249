"""A small Gemma 4 with random weights and E4B's structure, quantized and adapted by mlx-vlm itself."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map
from mlx_vlm.convert import convert
from mlx_vlm.models import gemma4
from mlx_vlm.trainer.peft.utils import freeze_model, get_peft_model, save_adapter
from mlx_vlm.utils import load_model, update_module_configs
from tokenizers import Tokenizer, models, pre_tokenizers

SPECIAL = {
    "pad_token": "<pad>",
    "eos_token": "<eos>",
    "bos_token": "<bos>",
    "unk_token": "<unk>",
    "image_token": "<|image|>",
    "audio_token": "<|audio|>",
    "video_token": "<|video|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
VOCABULARY = 64
CONFIG = {
    "model_type": "gemma4",
    "dtype": "bfloat16",
    **{f"{name}_id": index for index, name in enumerate(SPECIAL)},
    "text_config": {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_attention_heads": 2,
        "head_dim": 32,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 8,
        "use_double_wide_mlp": False,
        "vocab_size": VOCABULARY,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "patch_size": 4,
        "position_embedding_size": 80,
        "default_output_length": 70,
    },
    "audio_config": {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "subsampling_conv_channels": [4, 2],
        "output_proj_dims": 8,
    },
}


def write_processor(folder: Path) -> None:
    words = [*SPECIAL.values(), *(f"w{index}" for index in range(len(SPECIAL), VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend", **SPECIAL}))
    images = {"patch_size": 4, "max_soft_tokens": 70}
    processor = {"processor_class": "Gemma4Processor", "image_seq_length": 70, "image_processor": images}
    (folder / "processor_config.json").write_text(json.dumps(processor))


def write_model(folder: Path, bits: int) -> None:
    mx.random.seed(0)
    plain = folder.with_name(folder.name + "-bf16")
    plain.mkdir(parents=True)
    config = update_module_configs(gemma4.ModelConfig.from_dict(CONFIG), gemma4, CONFIG, ["text", "vision", "audio"])
    model = gemma4.Model(config)
    # With larger embeddings, which are also the head, the model would only repeat its last token.
    model.language_model.model.embed_tokens.weight *= 0.2
    weights = tree_map(lambda weight: weight.astype(mx.bfloat16), model.parameters())
    mx.save_safetensors(str(plain / "model.safetensors"), dict(tree_flatten(weights)), {"format": "mlx"})
    (plain / "config.json").write_text(json.dumps(CONFIG))
    write_processor(plain)
    convert(str(plain), str(folder), quantize=True, q_bits=bits)


def write_adapter(model_folder: Path, folder: Path, legacy: bool, targets: list[str] | None = None) -> nn.Module:
    """Rank 8 and alpha 16. Returns the model with the adapter in it."""
    mx.random.seed(1)
    model = load_model(model_folder)
    # The audio tower cannot be frozen whole, so some of its tensors land in the adapter, as they do for users.
    freeze_model(model)
    get_peft_model(model, targets, 8, 16, dropout=0.0, freeze=False, verbose=False, legacy=legacy)
    zeros = [(key, value) for key, value in tree_flatten(model.parameters()) if key.endswith((".B", ".lora_b"))]
    spread = 0.02 if legacy else 0.05  # The legacy layers start with a larger A.
    model.load_weights([(key, spread * mx.random.normal(value.shape)) for key, value in zeros], strict=False)
    save_adapter(model, folder / "adapters.safetensors")
    return model
