"""vLLM loads adapters, with the command that training prints, and merged models, and finds vlft's log-probabilities."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from PIL import Image

from harness import GOLDENS, VLLM_CPU_FLAGS, Run, Verdicts, vlft_json
from wide_models import train

QUESTION = "Read the invoice."
ANSWERS = {"0.png": '{"shop":"Alder","total":"12.40"}', "1.png": '{"total":"7.05"}', "3.png": "Birch & Sons"}
# Each adapter needs different vLLM flags. The last is merged, as vLLM runs no expert adapter on a CPU.
CASES = {
    "qwen2.5-vl": ["lora.rank=20", "lora.alpha=40", "lora.vision_targets=[]", "data.max_pixels=2000"],
    "qwen3-vl": ["lora.targets=[]", 'lora.vision_targets=["qkv", "linear_fc1", "linear_fc2"]'],
    "smolvlm": ['lora.vision_targets=["q_proj", "fc1", "modality_projection.proj"]', "data.longest_edge=64"],
    "qwen3-vl-moe": ["data.max_pixels=2000", 'lora.vision_targets=["patch_embed.proj"]'],
}


def serve(words: list[str], out: Path) -> None:
    """Starts the engine from the words after `vllm serve`, and writes each example's tokens and log-probabilities."""
    from transformers import AutoProcessor
    from vllm import EngineArgs, LLMEngine, SamplingParams
    from vllm.entrypoints.launchers.cli_args import make_arg_parser
    from vllm.lora.request import LoRARequest
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    args = make_arg_parser(FlexibleArgumentParser()).parse_args(["--model", *words, *VLLM_CPU_FLAGS])
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(args))
    adapter = LoRARequest(args.lora_modules[0].name, 1, args.lora_modules[0].path) if args.lora_modules else None
    processor = AutoProcessor.from_pretrained(words[0])
    results = []
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    for image, text in ANSWERS.items():
        prompt = processor.apply_chat_template(question, add_generation_prompt=True)
        whole = processor.apply_chat_template(
            [*question, {"role": "assistant", "content": [{"type": "text", "text": text}]}]
        )
        before, answer = (
            processor.tokenizer.encode(part, add_special_tokens=False) for part in (prompt, whole[len(prompt) :])
        )
        answer = answer[: answer.index(processor.tokenizer.eos_token_id) + 1]
        picture = Image.open(GOLDENS / "data" / image).convert("RGB")
        request = {"prompt_token_ids": before + answer, "multi_modal_data": {"image": picture}}
        engine.add_request(image, request, SamplingParams(max_tokens=1, prompt_logprobs=0), lora_request=adapter)
        outputs = []
        while engine.has_unfinished_requests():
            outputs += engine.step()
        found = zip(outputs[-1].prompt_logprobs[-len(answer) :], answer, strict=True)
        mean = sum(choices[token].logprob for choices, token in found) / len(answer)
        results.append({"tokens": len(outputs[-1].prompt_token_ids), "log_probability": mean})
    out.write_text(json.dumps(results))


def check(name: str, run: Run, words: list[str], verdicts: Verdicts) -> None:
    """Compares vLLM's log-probabilities with vlft's. Each engine runs in a separate process."""
    out = run.folder / "vllm.json"
    log = run.folder / "vllm.log"
    with log.open("w") as file:
        done = subprocess.run([sys.executable, __file__, "--serve", out, *words], stdout=file, stderr=file)
    if done.returncode:
        verdicts.require(name, False, log.read_text()[-3000:])
        return
    for (image, text), theirs in zip(ANSWERS.items(), json.loads(out.read_text()), strict=True):
        data = run.folder / "one.jsonl"
        data.write_text(json.dumps({"image_path": os.fspath(GOLDENS / "data" / image), "text": text}))
        tokens = vlft_json("check", *run.config, f"--set=data.train={data}")["examples"][0]["tokens"]
        if theirs["tokens"] != tokens:
            verdicts.require(f"{name}, {image}", False, f"{theirs['tokens']} tokens, and not {tokens}")
        verdicts.compare_losses(f"{name}, {image}", -theirs["log_probability"], run.losses(data))


def printed_command(run: Run) -> list[str]:
    return next(shlex.split(line)[2:] for line in run.printed.splitlines() if line.strip().startswith("vllm serve"))


def check_case(case: str, work: Path, verdicts: Verdicts) -> None:
    run = train(case, work / f"run-{case}", *CASES[case])
    if case.endswith("moe"):
        check(f"vLLM, {case} merged", run, [str(run.merge("merged"))], verdicts)
    else:
        check(f"vLLM, {case} with an adapter", run, printed_command(run), verdicts)


def main() -> None:
    work = Path(sys.argv[1])
    verdicts = Verdicts()
    for case in CASES:
        check_case(case, work, verdicts)
    verdicts.finish()


if __name__ == "__main__":
    serve(sys.argv[3:], Path(sys.argv[2])) if sys.argv[1] == "--serve" else main()
