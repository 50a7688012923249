"""mlx-vlm loads a fused Gemma 4, which answers as the base with the adapter does, and loads converted adapters."""

import contextlib
import io
import json
import shutil
import sys
import warnings
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_vlm
from mlx.utils import tree_flatten
from mlx_vlm.convert import convert
from mlx_vlm.trainer.peft.utils import apply_lora_layers
from mlx_vlm.utils import load_model, prepare_inputs

import gemma4
from harness import GOLDENS, Run, Verdicts, vlft, vlft_json

PROMPT = "<bos> <|image|> w12 w30 w41 w17"
IMAGE = str(GOLDENS / "data/0.png")


def log_probabilities(model: nn.Module, inputs: dict) -> mx.array:
    """In f32, so that only the weights' rounding shows."""
    model.set_dtype(mx.float32)
    model.eval()
    rest = {key: value for key, value in inputs.items() if key not in ("input_ids", "pixel_values", "attention_mask")}
    return nn.log_softmax(model(inputs["input_ids"], inputs.get("pixel_values"), None, **rest).logits)


def compare(name: str, models: list[nn.Module], inputs: dict, verdicts: Verdicts) -> None:
    """`models`: the base, the base with the adapter, and the merged model, which should equal the second."""
    base, adapted, other = (log_probabilities(model, inputs) for model in models)
    error, effect = (mx.abs(found - adapted).mean().item() for found in (other, base))
    verdicts.compare(name, error, effect)


def check_gemma(work: Path, verdicts: Verdicts) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        gemma4.write_model(work / "gemma", bits=8)
        adapted = {name: gemma4.write_adapter(work / "gemma", work / name, name == "A") for name in ("A", "lora_a")}
    base, processor = mlx_vlm.load(str(work / "gemma"))
    inputs = prepare_inputs(processor, images=[IMAGE], prompts=PROMPT)
    for layout, kind in [("A", "same"), ("lora_a", "same"), ("lora_a", "bf16")]:
        name = f"mlx-vlm, 8-bit Gemma 4 fused with a `{layout}` adapter to {kind}"
        out = work / f"{layout}-{kind}"
        vlft("merge", "--model", work / "gemma", "--adapter", work / layout, "--out", out, "--format", kind)
        fused, fused_processor = mlx_vlm.load(str(out))
        compare(name, [base, adapted[layout], fused], inputs, verdicts)
        before, expected, found = (
            mlx_vlm.generate(model, model_processor, PROMPT, image=[IMAGE], max_tokens=8, temperature=0).text
            for model, model_processor in [(base, processor), (adapted[layout], processor), (fused, fused_processor)]
        )
        verdicts.require(f"{name}, answer", before != expected == found, f"{found!r}, {expected!r} and {before!r}")


def check_trained_gemma(case: str, work: Path, verdicts: Verdicts) -> None:
    """Trains on mlx-vlm's own 8-bit checkpoint, and fuses the adapter into it."""
    model = work / f"{case}-8bit"
    with contextlib.redirect_stdout(io.StringIO()):
        convert(str(GOLDENS / "models" / case), str(model), quantize=True, q_bits=8, q_group_size=32)
    images = [str(GOLDENS / f"data/{number}.png") for number in range(4)]
    shops = ["Alder", "Birch", "Cedar", "Elm"]
    data = work / "shops.jsonl"
    records = [{"image_path": image, "text": f'{{"shop":"{shop}"}}'} for image, shop in zip(images, shops, strict=True)]
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    # Only the images tell the answers apart. Their size is not the model's own.
    settings = [f"model.id={model}", f"data.train={data}", "data.max_pixels=5040", "lora.init_from=", "lora.rank=8"]
    run = Run(case, work / case, *settings, "lora.vision_targets=[]", "train.max_steps=200")
    fused, processor = mlx_vlm.load(str(run.merge("fused")))
    for image in images:
        before, ours = (vlft_json("generate", *run.config, *flag, image)["text"] for flag in (["--base"], []))
        question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Read the invoice."}]}]
        prompt = processor.tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
        theirs = mlx_vlm.generate(fused, processor, prompt, image=[image], max_tokens=64, temperature=0).text
        name = f"mlx-vlm, {case} trained in 8 bits and fused, on {Path(image).name}"
        verdicts.require(name, before != ours == theirs, f"{theirs!r} and {ours!r}")


def check_converted(case: str, work: Path, vision: str, verdicts: Verdicts) -> None:
    name = f"mlx-vlm, {case} with a converted adapter"
    model = Path(shutil.copytree(GOLDENS / "models" / case, work / f"{case}-model"))
    config = json.loads((model / "config.json").read_text())
    config.get("text_config", {})["tie_word_embeddings"] = config["tie_word_embeddings"]  # mlx-vlm looks only here
    (model / "config.json").write_text(json.dumps(config))
    run = Run(case, work / case, f"model.id={model}", "lora.init_from=", f"lora.vision_targets={vision}")
    vlft("convert", run.adapter, "--out", run.folder / "mlx")
    adapted = apply_lora_layers(load_model(run.model), run.folder / "mlx")
    unused = mx.load(str(run.folder / "mlx/adapters.safetensors")).keys() - dict(tree_flatten(adapted.parameters()))
    if unused:
        verdicts.require(name, False, f"it ignores {sorted(unused)}")
    inputs = {"input_ids": mx.arange(40, 100)[None]}
    compare(name, [load_model(run.model), adapted, load_model(run.merge("merged"))], inputs, verdicts)


def main() -> None:
    work = Path(sys.argv[1])
    verdicts = Verdicts()
    warnings.simplefilter("ignore")
    check_gemma(work, verdicts)
    check_trained_gemma("gemma4-e", work, verdicts)
    check_trained_gemma("gemma4-moe", work, verdicts)
    check_converted("qwen2.5-vl", work, '["qkv", "merger.mlp.0"]', verdicts)
    check_converted("qwen3-vl", work, '["qkv", "linear_fc1"]', verdicts)
    check_converted("qwen3-vl-moe", work, "[]", verdicts)
    check_converted("qwen3.5", work, "[]", verdicts)
    check_converted("smolvlm", work, '["fc1", "modality_projection.proj"]', verdicts)
    verdicts.finish()


if __name__ == "__main__":
    main()
