"""Images in every supported format, their pages as Pillow or PDFium decodes them, and files that vlft must refuse."""

import hashlib
import io
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pillow_heif
import pypdfium2
import tifffile
from PIL import Image, ImageCms, ImageDraw, ImageOps, ImageSequence, PngImagePlugin
from reportlab.pdfgen.canvas import Canvas

from . import old_jpeg

pillow_heif.register_heif_opener()

# Neither side fills whole bytes or JPEG blocks.
SIZE = (37, 21)
ORIENTATION = 0x0112


def picture(shift: int = 0) -> Image.Image:
    image = Image.new("RGB", SIZE)
    image.putdata([(7 * x, 12 * y, 240 - 4 * x - shift) for y in range(SIZE[1]) for x in range(SIZE[0])])
    return image


def scan(shift: int = 0) -> Image.Image:
    image = Image.new("1", SIZE, 1)
    ImageDraw.Draw(image).ellipse((2 + shift, 2, 20 + shift, 17), outline=0, width=3)
    ImageDraw.Draw(image).line((0, 20, 36, shift), fill=0)
    return image


def transparent_picture() -> Image.Image:
    image = picture()
    image.putalpha(Image.linear_gradient("L").resize(SIZE))
    return image


def receipt(size: tuple[int, int] = (100, 70)) -> Image.Image:
    """Black and faint print on white."""
    image = Image.new("RGB", size, "white")
    for row in range(0, size[1], 12):
        ImageDraw.Draw(image).text((3, row), f"TOTAL {row}.40 EUR", fill=[(0, 0, 0), (240, 240, 240)][row % 24 // 12])
    return image


def tinted_receipt(size: tuple[int, int] = (100, 70)) -> Image.Image:
    """Its colours change slowly, so that it matters little how a decoder fills in subsampled chroma."""
    return Image.blend(receipt(size), picture().resize(size), 0.2)


def write_rasters(folder: Path) -> None:
    colour = picture()
    sideways = Image.Exif()
    sideways[ORIENTATION] = 6
    colour.save(folder / "progressive.jpg", progressive=True, quality=95)
    colour.convert("CMYK").save(folder / "cmyk.jpg", quality=95)
    colour.convert("L").save(folder / "grey.jpg")
    colour.save(folder / "png-by-content.jpg", "PNG")
    colour.quantize(16).save(folder / "palette.png", transparency=3)
    deep = Image.new("I;16", SIZE)
    deep.putdata([257 * level for level in colour.convert("L").tobytes()])
    deep.save(folder / "16-bit.png")
    deep.save(folder / "16-bit.tif")
    scan().save(folder / "1-bit.png")
    colour.save(folder / "lossy.webp", quality=95)
    colour.save(folder / "colour.bmp")
    colour.quantize(16).save(folder / "palette.bmp")
    for ending in ["png", "webp", "tif"]:
        transparent_picture().save(folder / f"transparent.{ending}", lossless=True)
    for ending in ["png", "tif"]:
        transparent_picture().convert("LA").save(folder / f"transparent-grey.{ending}")
    for ending in ["jpg", "png", "webp", "tif"]:
        colour.save(folder / f"sideways.{ending}", exif=sideways, lossless=True)
    colour.save(folder / "colour.ppm")
    scan().save(folder / "scan.pbm")


def xmp(orientation: str) -> bytes:
    return f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description {orientation}</x:xmpmeta>'.encode()


def png_with(path: Path, kind: bytes, data: bytes, after_pixels: bool) -> None:
    picture().save(path)
    plain = path.read_bytes()
    at = plain.index(b"IEND" if after_pixels else b"IDAT") - 4
    chunk = io.BytesIO()
    PngImagePlugin.putchunk(chunk, kind, data)
    path.write_bytes(plain[:at] + chunk.getvalue() + plain[at:])


def write_orientations(folder: Path) -> None:
    """An orientation in each place where Pillow looks for one."""
    attribute = xmp('tiff:Orientation="6"/>')
    element = xmp("><tiff:Orientation>8</tiff:Orientation></rdf:Description>")
    exif = Image.Exif()
    exif[0x010F] = "A maker, and no orientation"
    picture().save(folder / "xmp.jpg", xmp=attribute, exif=exif)
    picture().save(folder / "xmp.webp", xmp=element, lossless=True)
    picture().save(folder / "xmp.tif", tiffinfo={700: element}, compression="tiff_lzw")
    exif[ORIENTATION] = 1
    picture().save(folder / "exif-over-xmp.webp", xmp=attribute, exif=exif, lossless=True)
    png_with(folder / "xmp-late.png", b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + element, after_pixels=True)
    png_with(folder / "xmp-in-text.png", b"tEXt", b"XML:com.adobe.xmp\0" + attribute, after_pixels=False)
    exif[ORIENTATION] = 5
    png_with(folder / "exif-late.png", b"eXIf", exif.tobytes()[6:], after_pixels=True)
    profile = f"Raw profile type exif\0\nexif\n{len(exif.tobytes()):8}\n{exif.tobytes().hex(chr(10), -36)}\n"
    png_with(folder / "exif-in-text.png", b"tEXt", profile.encode(), after_pixels=False)


def write_heics(folder: Path) -> None:
    sideways = Image.Exif()
    sideways[ORIENTATION] = 6
    photo = tinted_receipt((67, 41))
    photo.save(folder / "sideways.heic", quality=30, exif=sideways.tobytes())
    photo.putalpha(Image.linear_gradient("L").resize(photo.size))
    photo.save(folder / "transparent.heic", quality=30)
    # As an iPhone saves it: in tiles, and with a colour profile in place of the coding of its colours.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    undated = profile[:24] + bytes(12) + profile[36:]
    receipt((128, 96)).save(folder / "phone.heic", tile_size=64, icc_profile=undated, save_nclx_profile=False)


def write_tiffs(folder: Path, scratch: Path) -> None:
    picture().save(scratch / "colour.tif")
    picture().quantize(40).save(folder / "palette.tif", compression="tiff_lzw")
    shutil.copy(folder / "palette.tif", scratch)
    picture().convert("CMYK").save(folder / "cmyk.tif", compression="tiff_adobe_deflate")
    scan().save(folder / "fax-rle.tif", compression="tiff_ccitt")
    scan().save(folder / "fax-black-is-zero.tif", compression="group3")
    scan().save(scratch / "scan.tif", tiffinfo={262: 0})
    scan().save(folder / "pages.tif", save_all=True, append_images=[picture(), scan(9)])
    scan().save(scratch / "scans.tif", save_all=True, append_images=[scan(5), scan(9)], tiffinfo={262: 0})
    receipt().convert("L").save(scratch / "receipt.tif")
    picture().convert("CMYK").save(scratch / "cmyk.tif")
    transparent_picture().save(scratch / "transparent.tif")
    picture().convert("RGBX").save(folder / "unused-channel.tif", compression="tiff_lzw", tiffinfo={317: 2})
    deep = np.asarray(picture()).transpose(2, 0, 1).astype(np.uint16) * 257
    tifffile.imwrite(
        folder / "planes-16-bit-tiles.tif", deep, photometric="rgb", tile=(16, 16), compression="zlib", byteorder=">"
    )
    for name, source, options in [
        ("fax-3", "scan.tif", "-c g3"),
        ("fax-3-2d", "scan.tif", "-c g3:2d:fill -r 8"),
        ("fax-3-reversed", "scan.tif", "-c g3:1d:fill -f lsb2msb -B"),
        ("fax-4-reversed", "scan.tif", "-c g4 -f lsb2msb -r 8"),
        ("fax-4-pages", "scans.tif", "-c g4"),
        ("packbits-reversed", "scan.tif", "-c packbits -f lsb2msb"),
        ("jpeg", "colour.tif", "-c jpeg:95 -r 16"),
        ("planes", "colour.tif", "-c zip -p separate"),
        ("tiles", "colour.tif", "-c lzw:2 -t -w 16 -l 16"),
        ("tiles-lzw", "receipt.tif", "-c lzw -t -w 32 -l 32"),
        ("tiles-bigtiff", "receipt.tif", "-c packbits -t -w 48 -l 16 -8"),
        ("tiles-fax-3", "scan.tif", "-c g3:2d -t -w 16 -l 16"),
        ("tiles-fax-4-pages", "scans.tif", "-c g4 -f lsb2msb -t -w 32 -l 16"),
        ("tiles-jpeg", "colour.tif", "-c jpeg:r:95 -t -w 16 -l 16"),
        ("tiles-palette", "palette.tif", "-c lzw -t -w 16 -l 16"),
        ("planes-tiles", "colour.tif", "-c lzw:2 -p separate -t -w 16 -l 16"),
        ("planes-cmyk", "cmyk.tif", "-c zip -p separate -r 8"),
        ("planes-transparent", "transparent.tif", "-c zip -p separate -t -w 32 -l 16"),
        ("zstd", "colour.tif", "-c zstd:2 -r 8"),
        ("zstd-tiles", "receipt.tif", "-c zstd -t -w 32 -l 32"),
        ("palette-big-endian", "palette.tif", "-B"),
        ("palette-bigtiff", "palette.tif", "-8"),
    ]:
        subprocess.run(["tiffcp", *options.split(), scratch / source, folder / f"{name}.tif"], check=True)


def write_invoice(path: Path, password: str | None = None) -> None:
    canvas = Canvas(str(path), pagesize=(72, 36), invariant=True, encrypt=password)
    for number, rotation in enumerate([0, 0, 90]):
        canvas.setPageRotation(rotation)
        canvas.setFillColorRGB(0.8, 0.2, 0.1)
        canvas.rect(4, 4, 10 + 8 * number, 8, stroke=False, fill=True)
        canvas.setFillColorRGB(0, 0, 0)
        canvas.drawString(4, 18, f"No. {number}")
        canvas.showPage()
    canvas.save()


def pages(path: Path) -> list[Image.Image]:
    if path.suffix == ".pdf":
        # PDFium rounds the size up.
        return [page.render(scale=200 / 72 - 1e-6).to_pil().convert("RGB") for page in pypdfium2.PdfDocument(path)]
    flat = []
    for frame in ImageSequence.Iterator(Image.open(path)):
        page = ImageOps.exif_transpose(frame)
        if page.mode == "I;16":
            # Pillow would clip these levels instead of scaling them.
            page = Image.frombytes("L", page.size, page.tobytes()[1::2])
        white = Image.new("RGBA", page.size, "white")
        flat.append(Image.alpha_composite(white, page.convert("RGBA")).convert("RGB"))
    return flat


def write_twins(folder: Path) -> None:
    """twins.json lists each file's pages as plain PNGs. Pages with equal pixels share one PNG."""
    twins: dict[str, list[str]] = {}
    (folder / "twins").mkdir()
    for path in sorted((folder / "read").iterdir()):
        for page in pages(path):
            name = f"twins/{hashlib.sha256(page.tobytes()).hexdigest()[:8]}.png"
            page.save(folder / name, optimize=True)
            twins.setdefault(path.name, []).append(name)
    lines = [f" {json.dumps(name)}: {json.dumps(page_files)}" for name, page_files in twins.items()]
    (folder / "twins.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_refused(folder: Path) -> None:
    picture().save(folder / "picture.jp2")
    picture().save(folder / "full-chroma.heic", quality=20, chroma=444)
    picture().save(folder / "lzma.tif", compression="lzma")
    Image.new("LAB", SIZE).save(folder / "lab.tif", compression="tiff_lzw")
    pixels = io.BytesIO()
    picture().save(pixels, "PPM")
    subprocess.run(["cjpeg", "-arithmetic", "-outfile", folder / "arithmetic.jpg"], input=pixels.getvalue(), check=True)
    picture().save(folder / "picture.avif", quality=20)
    scan().save(folder / "picture.gif")
    write_invoice(folder / "locked.pdf", "secret")
    # Each file is a few kilobytes that unpack to 400 million pixels.
    vast = Image.new("1", (20000, 20000))
    vast.save(folder / "vast.tif", compression="group4", strip_size=1 << 30)
    vast.save(folder / "vast.pdf", creationDate=None, modDate=None)


def write(folder: Path) -> None:
    read = folder / "read"
    refused = folder / "refused"
    read.mkdir(parents=True)
    refused.mkdir()
    write_rasters(read)
    write_orientations(read)
    write_heics(read)
    old_jpeg.write(read, tinted_receipt())
    (read / "restarts.jpg").write_bytes(old_jpeg.jpeg(tinted_receipt(), restart_marker_rows=1))
    receipt().save(read / "optimized.jpg", optimize=True, quality=30)
    with tempfile.TemporaryDirectory() as scratch:
        write_tiffs(read, Path(scratch))
    write_invoice(read / "invoice.pdf")
    picture().resize((100, 50)).save(read / "photo.pdf", resolution=200, creationDate=None, modDate=None)
    scan().resize((100, 50)).save(read / "scan.pdf", resolution=200, creationDate=None, modDate=None)
    write_twins(folder)
    write_refused(refused)
