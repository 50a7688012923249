"""OpenAI's own client against `vlft serve`, whose answers must be those of `vlft predict`."""

import base64
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import openai
from pydantic import BaseModel

from harness import GOLDENS, Run, Verdicts, vlft

IMAGES = sorted((GOLDENS / "data").glob("*.png"))
CLIENTS = 16


class Receipt(BaseModel):
    paid: bool
    currency: Literal["EUR", "USD"]


def messages(image: Path) -> list[dict]:
    url = "data:image/png;base64," + base64.b64encode(image.read_bytes()).decode()
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def check(client: Any, expected: list[str], verdicts: Verdicts) -> None:
    def ask(number: int, **options: Any) -> Any:
        return client.chat.completions.create(model="adapter", messages=messages(IMAGES[number % 4]), **options)

    def streamed(number: int) -> str:
        return "".join(chunk.choices[0].delta.content or "" for chunk in ask(number, stream=True))

    verdicts.require("the models", [model.id for model in client.models.list()] == ["adapter", "base"])
    verdicts.require("alone", [ask(number).choices[0].message.content for number in range(4)] == expected)
    with ThreadPoolExecutor(CLIENTS) as pool:
        together = [reply.choices[0].message.content for reply in pool.map(ask, range(CLIENTS))]
        verdicts.require(f"{CLIENTS} at once", together == expected * 4)
        verdicts.require(f"{CLIENTS} streams at once", list(pool.map(streamed, range(CLIENTS))) == expected * 4)
    reply = ask(0, logprobs=True, top_logprobs=2)
    tokens = reply.choices[0].logprobs.content
    verdicts.require("logprobs", len(tokens) == reply.usage.completion_tokens and len(tokens[0].top_logprobs) == 2)
    typed = {"model": "adapter", "messages": messages(IMAGES[0]), "response_format": Receipt, "max_tokens": 400}
    parsed = client.chat.completions.parse(**typed).choices[0].message.parsed
    with client.chat.completions.stream(**typed) as stream:
        final = stream.get_final_completion().choices[0].message.parsed
    verdicts.require("response_format", isinstance(parsed, Receipt) and parsed == final)
    for name, error, call in [
        ("a bad request", openai.BadRequestError, lambda: ask(0, n=2)),
        ("a wrong key", openai.AuthenticationError, lambda: client.with_options(api_key="wrong").models.list()),
    ]:
        try:
            call()
            verdicts.require(name, False)
        except error:
            verdicts.require(name, True)


def main(work: Path) -> None:
    verdicts = Verdicts()
    run = Run("qwen3-vl-moe", work / "run", "generate.max_new_tokens=24")
    vlft("predict", *run.config, *IMAGES, "--out", work / "answers.jsonl")
    expected = [json.loads(line)["text"] for line in (work / "answers.jsonl").read_bytes().splitlines()]
    command = [os.environ["VLFT"], "serve", *map(str, run.config), "--port", "0", "--api-key", "secret"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().split()[-1]
            check(openai.OpenAI(base_url=url, api_key="secret", max_retries=0), expected, verdicts)
        finally:
            server.kill()
    verdicts.finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
