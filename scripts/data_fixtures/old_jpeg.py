"""TIFFs with compression 6, in each of the ways that scanners lay it out. No library writes it any more."""

import io
import re
import struct
from pathlib import Path

from PIL import Image

SHORT, LONG = 3, 4
DHT, SOS, DQT, DRI = 0xC4, 0xDA, 0xDB, 0xDD
# The offset of the first byte after a TIFF's header.
START = 8


def jpeg(image: Image.Image, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=30, **options)
    return file.getvalue()


def header_segments(file: bytes) -> list[tuple[int, int, int]]:
    """The marker of each segment up to the scan's header, and where its body starts and ends."""
    segments = [(0, 0, 2)]
    while segments[-1][0] != SOS:
        at = segments[-1][2]
        segments.append((file[at + 1], at + 4, at + 2 + int.from_bytes(file[at + 2 : at + 4])))
    return segments[1:]


def tiff(image: Image.Image, data: bytes, tags: dict[int, list[int]]) -> bytes:
    """`data` follows the header. Then come the tags' longer values, and the directory. An empty tag is left out."""
    shorts = {258: [8, 8, 8], 259: [6], 262: [6], 277: [3], 512: [1], 530: [2, 2]}
    body = data + bytes(len(data) % 2)
    entries = []
    for tag, values in sorted((shorts | {256: [image.width], 257: [image.height]} | tags).items()):
        if not values:
            continue
        kind, code = (SHORT, "H") if tag in shorts else (LONG, "I")
        value = struct.pack(f"<{len(values)}{code}", *values)
        if len(value) > 4:
            body, value = body + value, struct.pack("<I", START + len(body))
        entries.append(struct.pack("<HHI4s", tag, kind, len(values), value))
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    return b"II*\0" + struct.pack("<I", START + len(body)) + body + directory


def strip_tags(first: int, strips: list[bytes], rows: int) -> dict[int, list[int]]:
    lengths = [len(strip) for strip in strips]
    return {273: [first + sum(lengths[:index]) for index in range(len(strips))], 278: [rows], 279: lengths}


def write(folder: Path, image: Image.Image) -> None:
    whole = jpeg(image)
    with_restarts = jpeg(image, restart_marker_rows=1)
    segments = header_segments(with_restarts)
    strips = re.split(rb"\xff[\xd0-\xd7]", with_restarts[segments[-1][2] : -2])
    header = b"\xff\xd8" + b"".join(with_restarts[start - 4 : end] for marker, start, end in segments if marker != DRI)
    after_header = strip_tags(START + len(header), strips, 16)

    # A table's body starts with its class and number. Both chroma components use the second table.
    def tables(wanted: int, table_class: int) -> list[int]:
        bodies = [start for marker, start, _ in header_segments(header) if marker == wanted]
        luma, chroma = (START + start + 1 for start in bodies if header[start] >> 4 == table_class)
        return [luma, chroma, chroma]

    in_tags = {519: tables(DQT, 0), 520: tables(DHT, 0), 521: tables(DHT, 1)}
    for name, file in {
        "in-strip": tiff(image, whole, strip_tags(START, [whole], image.height)),
        "without-strips": tiff(image, whole, {513: [START], 514: [len(whole)]}),
        "without-samples": tiff(image, whole, strip_tags(START, [whole], image.height) | {513: [START], 277: []}),
        "header-apart": tiff(image, header + b"".join(strips), after_header | {513: [START], 514: [len(header)]}),
        "tables-in-tags": tiff(image, header + b"".join(strips), after_header | in_tags),
    }.items():
        (folder / f"old-jpeg-{name}.tif").write_bytes(file)
