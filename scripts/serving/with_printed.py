"""Following only the printed commands and the model card, transformers and vLLM give `vlft eval`'s tokens.

All three compute in f32, and each base model's generation_config.json turns sampling on. This script runs in vLLM's
environment, and starts TRANSFORMERS_PYTHON for the card's transformers code.
"""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from harness import GOLDENS, VLLM_CPU_FLAGS, Run, Verdicts, vlft
from wide_models import write_model

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
IMAGES = [GOLDENS / "data" / f"{number}.png" for number in range(4)]
ANSWERS = ['{"shop":"Alder","total":"12.40"}', '{"shop":"Birch","total":"7.05"}', '{"shop":"Cedar","total":"3.10"}']
CASES = {
    "qwen3-vl": ["data.max_pixels=2000"],
    "qwen2.5-vl": ["data.max_pixels=2000", "data.prompt=Read <image> and answer."],
    "smolvlm": ["data.longest_edge=64"],
}
MAX_NEW_TOKENS = 40
PORT = 8000  # as in the model card
START_SECONDS = 300


def write_base(name: str, work: Path) -> Path:
    folder = write_model(name, work)
    generation = folder / "generation_config.json"
    generation.write_text(json.dumps(json.loads(generation.read_text()) | SAMPLING))
    return folder


def convert_to_f32(model: Path) -> None:
    """The card's code loads a model in the type that it is stored in."""
    for path in model.glob("*.safetensors"):
        save_file({key: tensor.float() for key, tensor in load_file(path).items()}, path, {"format": "pt"})
    config = model / "config.json"
    config.write_text(re.sub(r'dtype": "b?float16"', 'dtype": "float32"', config.read_text()))


def write_data(path: Path, answers: list[str]) -> Path:
    records = [{"image_path": str(image), "text": answer} for image, answer in zip(IMAGES, answers, strict=False)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def run_card(adapter: Path, block: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """What one of the card's Python blocks prints for each image, and its variables."""
    code = re.findall(r"```python\n(.*?)```", (adapter / "README.md").read_text(), re.DOTALL)[block]
    for image in IMAGES:
        shutil.copy(image, adapter / "scan.png")
        variables: dict[str, Any] = {}
        with contextlib.chdir(adapter), contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, variables)
        yield printed.getvalue().strip(), variables


def ask_transformers(adapter: Path) -> None:
    """Prints the card's answers, and the tokens that the model's own settings give."""
    answers = []
    torch.manual_seed(0)
    for text, variables in run_card(adapter, 0):
        inputs = variables["inputs"]
        outputs = variables["output"], variables["model"].generate(**inputs, max_new_tokens=MAX_NEW_TOKENS)
        tokens, by_default = (output[0, inputs["input_ids"].shape[1] :].tolist() for output in outputs)
        answers.append({"text": text, "tokens": tokens, "by_default": by_default})
    print(json.dumps(answers))


@contextlib.contextmanager
def serving(words: list[str], log: Path) -> Iterator[None]:
    socket.create_server(("127.0.0.1", PORT)).close()  # fails if another program has the port
    command = [f"{Path(sys.executable).parent}/vllm", *words, "--host=127.0.0.1", "--dtype=float32", *VLLM_CPU_FLAGS]
    # The command looks its version up under the name vllm, and the build for CPUs is called vllm-cpu.
    (metadata := log.with_name("vllm-0.32.0.dist-info")).mkdir()
    (metadata / "METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    variables = os.environ | {"PYTHONPATH": str(log.parent)}
    with log.open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, env=variables, start_new_session=True)
    try:
        deadline = time.monotonic() + START_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(urllib.error.URLError), urllib.request.urlopen(f"http://127.0.0.1:{PORT}/health"):
                break
            time.sleep(1)
        else:
            raise SystemExit(f"vLLM did not start:\n{log.read_text()[-3000:]}")
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def ask_server(adapter: Path) -> Iterator[dict[str, Any]]:
    """The card's answers, and the tokens of a request that sets no sampling parameters."""
    for text, variables in run_card(adapter, 1):
        reply = variables["client"].chat.completions.create(
            model=variables["reply"].model, messages=variables["messages"], extra_body={"return_token_ids": True}
        )
        yield {"text": text, "tokens": reply.choices[0].token_ids}


def count_equal(answers: list[dict[str, Any]], scored: list[dict[str, Any]], key: str = "tokens") -> int:
    """How many answers equal vlft's, whose tokens leave out the stop token."""

    def is_equal(theirs: dict[str, Any], ours: dict[str, Any]) -> bool:
        if ours["cut_off"]:
            return bool(theirs[key][:MAX_NEW_TOKENS] == ours["tokens"])
        return bool(theirs[key][:-1] == ours["tokens"] and theirs["text"] == ours["generated"].strip())

    return sum(is_equal(*pair) for pair in zip(answers, scored, strict=True))


def check(case: str, base: Path, quantize: str, work: Path, verdicts: Verdicts) -> None:
    name = f"{case}, quantize = {quantize}"
    data = write_data(work / "train.jsonl", ANSWERS)
    settings = [f"model.id={base}", f"model.quantize={quantize}", f"data.train={data}", "lora.init_from="]
    settings += [
        "lora.vision_targets=[]",
        "lora.rank=8",
        "train.max_steps=90",
        f"generate.max_new_tokens={MAX_NEW_TOKENS}",
    ]
    run = Run(case, work / f"run-{case}-{quantize}", *settings, *CASES[case])
    vlft("eval", *run.config, "--generate", "--data", write_data(work / "all.jsonl", [*ANSWERS, "{}"]))
    scored = [json.loads(line) for line in (run.folder / "predictions/eval.jsonl").read_text().splitlines()]

    def require(what: str, equal: int) -> None:
        detail = f"{equal} of {len(scored)} answers, of {sum(len(answer['tokens']) for answer in scored)} tokens"
        verdicts.require(f"{name}: {what}", equal == len(scored), detail)

    *merges, serve = (shlex.split(line) for line in run.printed.splitlines() if line.startswith("  v"))
    for merge in merges:
        vlft(*merge[1:])
    asked = [os.environ["TRANSFORMERS_PYTHON"], __file__, "--transformers", str(run.adapter)]
    answers = json.loads(subprocess.run(asked, check=True, stdout=subprocess.PIPE).stdout)
    require("the card's code for transformers", count_equal(answers, scored))
    by_default = count_equal(answers, scored, "by_default")
    if merges:
        require("transformers on the merge's own settings", by_default)
    else:
        verdicts.require(f"{name}: the base's own settings give other answers", by_default < len(scored))
    with serving(serve[1:], run.folder / "vllm.log"):
        require("vLLM with the printed command", count_equal(list(ask_server(run.adapter)), scored))


def check_schema(case: str, base: Path, work: Path, verdicts: Verdicts) -> None:
    """On answers that the model knows by heart, since vLLM's grammar allows other white space than vlft's."""
    data = write_data(work / "train.jsonl", ANSWERS)
    settings = [f"model.id={base}", f"data.train={data}", "lora.init_from=", "lora.vision_targets=[]", "lora.rank=8"]
    run = Run(case, work / f"run-{case}-schema", *settings, "train.max_steps=300", "generate.schema=auto", *CASES[case])
    [serve] = (shlex.split(line) for line in run.printed.splitlines() if line.startswith("  v"))
    with serving(serve[1:], run.folder / "vllm.log"):
        texts = [text for text, _ in run_card(run.adapter, 1)]
    verdicts.require(f"{case}: vLLM with the card's schema", texts[: len(ANSWERS)] == ANSWERS, str(texts))


def main() -> None:
    work = Path(sys.argv[1])
    verdicts = Verdicts()
    for case in CASES:
        base = write_base(case, work)
        check(case, base, "nf4", work, verdicts)
        convert_to_f32(base)
        check(case, base, "none", work, verdicts)
    check_schema("smolvlm", base, work, verdicts)
    verdicts.finish()


if __name__ == "__main__":
    ask_transformers(Path(sys.argv[2])) if sys.argv[1] == "--transformers" else main()
