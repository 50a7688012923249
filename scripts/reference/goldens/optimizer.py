"""Fifty steps of torch's AdamW, with gradient clipping, under each of transformers' schedules."""

import json
from pathlib import Path

import torch
from transformers import get_scheduler

SIZES = (7, 12)
STEPS = 50
WARMUP_STEPS = 5
LEARNING_RATE = 1e-2
WEIGHT_DECAY = 0.1
MAX_GRAD_NORM = 1.0
SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}

Values = list[list[float]]  # a list for each parameter tensor


def random_values(scale: float) -> Values:
    """Four decimals keep the file short."""
    return [[round(value, 4) for value in (torch.randn(size) * scale).tolist()] for size in SIZES]


def run(schedule: str, start: Values, gradients: list[Values]) -> dict:
    parameters = [torch.tensor(values, requires_grad=True) for values in start]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    scheduler = get_scheduler(schedule, optimizer, WARMUP_STEPS, STEPS)
    learning_rates = []
    grad_norms = []
    for step_gradients in gradients:
        for parameter, gradient in zip(parameters, step_gradients, strict=True):
            parameter.grad = torch.tensor(gradient)
        grad_norms.append(torch.nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM).item())
        learning_rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    end = [parameter.tolist() for parameter in parameters]
    return {"learning_rates": learning_rates, "grad_norms": grad_norms, "end": end}


def write(path: Path) -> None:
    torch.manual_seed(0)
    start = random_values(1.0)
    gradients = [random_values(0.8 if step % 3 == 1 else 0.1) for step in range(STEPS)]  # every third is clipped
    runs = {name: run(schedule, start, gradients) for name, schedule in SCHEDULES.items()}
    path.write_text(json.dumps({"start": start, "gradients": gradients, "runs": runs}, separators=(",", ":")) + "\n")
