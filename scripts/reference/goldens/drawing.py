"""Test images."""

import random

from PIL import Image, ImageDraw


def draw_image(width: int, height: int, noise: int = 0) -> Image.Image:
    """Gradients, a different one in each channel, under shapes whose edges make resampling filters overshoot."""
    rng = random.Random(f"{width}x{height}")

    def pixel(x: int, y: int) -> list[int]:
        levels = (255 * x // width, 255 * y // height, 255 - 255 * (x + y) // (width + height))
        return [min(255, max(0, level + rng.randint(-noise, noise))) for level in levels]

    pixels = bytes(level for y in range(height) for x in range(width) for level in pixel(x, y))
    image = Image.frombytes("RGB", (width, height), pixels)
    canvas = ImageDraw.Draw(image)
    for colour in ("white", "black", "red", "blue", "white", "black"):
        left = rng.randrange(width * 3 // 4)
        top = rng.randrange(height * 3 // 4)
        canvas.rectangle((left, top, left + rng.randint(2, width // 3), top + rng.randint(2, height // 3)), colour)
    canvas.line((0, height // 5, width, height - 1), "black")
    canvas.line((width // 2, 0, width // 3, height), "white")
    return image
