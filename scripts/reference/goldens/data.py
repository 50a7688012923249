"""The training data of every case."""

from pathlib import Path

from goldens.drawing import draw_image
from goldens.files import write_json_lines
from parity import turn

PROMPT = "Read the invoice."

# The tiny Qwen models have a token for 8 x 8 pixels. These sizes are above max_pixels, within the limits, below
# min_pixels, and 6.5 by 4.5 tokens, which Python rounds to even.
IMAGE_SIZES = [(59, 91), (61, 27), (19, 22), (52, 36)]

RECORDS: list[dict] = [
    {"image_path": "0.png", "text": '{"shop":"Alder","total":"12.40"}'},
    {
        "messages": [
            turn("user", "First:", None, "Second:", None, "Read the second."),
            turn("assistant", '<think>\nIt is the small one.\n</think>\n\n{"total":"7.05"}'),
        ],
        "images": ["1.png", "2.png"],
    },
    {"messages": [turn("user", "Was heißt 发票?"), turn("assistant", "Rechnung, etwa über 12,50 €.")]},
    {
        "messages": [
            turn("system", "You read receipts."),
            turn("user", None, "Which shop?"),
            turn("assistant", "<think>\nSee the top.\n</think>\n\nBirch & Sons"),
            turn("user", "And the total?"),
            turn("assistant", "31.20"),
        ],
        "images": ["3.png"],
    },
]


def write(folder: Path) -> None:
    for number, size in enumerate(IMAGE_SIZES):
        draw_image(*size).save(folder / f"{number}.png")
    write_json_lines(folder / "train.jsonl", RECORDS)
