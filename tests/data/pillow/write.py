"""Writes test images, and what Pillow, timm and transformers make of them.

expected/ holds images/ after EXIF orientation and torchvision's Resize and CenterCrop. Each file in
deep/ holds the 16-bit values of deep.npy, or their first channel. transforms/ holds timm's configs,
and the PNG files of images/ after each one's evaluation transform.
"""

import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import timm
import transformers
from PIL import Image, ImageOps

HERE = Path(__file__).parent
SIZE = 12


def noise(height: int, width: int, mode: str = "RGB") -> Image.Image:
    random = np.random.default_rng([height, width])
    pixels = random.integers(0, 256, (height, width, 4), dtype=np.uint8)
    return Image.fromarray(pixels).convert(mode)


def write_images(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    noise(37, 50).save(folder / "subsampled.jpg")
    noise(45, 19).save(folder / "progressive.jpg", progressive=True)
    noise(20, 31, "L").save(folder / "grey.jpg")
    Image.frombytes("CMYK", (18, 15), noise(15, 18, "RGBA").tobytes()).save(folder / "cmyk.jpg")
    noise(5, 8).save(folder / "enlarged.png")
    noise(12, 17).save(folder / "only_cropped.png")
    noise(21, 14, "RGBA").save(folder / "alpha.png")
    noise(14, 23, "LA").save(folder / "grey_alpha.png")
    noise(40, 61, "1").save(folder / "one_bit.png")
    noise(25, 25).quantize(16).save(folder / "palette.png", transparency=3)
    for orientation in range(2, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        noise(13, 18).save(folder / f"orientation_{orientation}.jpg", exif=exif)
    noise(13, 18).save(folder / "orientation_8.png", exif=exif)


def encode(image: Image.Image, kind: str, **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def patched(data: bytes, marker: bytes, offset: int, value: int) -> bytes:
    at = data.index(marker) + offset
    return data[:at] + bytes([value]) + data[at + 1 :]


def flawed_files() -> dict[str, bytes]:
    jpeg, cmyk = encode(noise(14, 15), "JPEG"), encode(noise(14, 15, "CMYK"), "JPEG")
    return {
        "samsung.jpg": patched(jpeg, b"\xff\xda", 12, 0),
        "jfif_revision.jpg": patched(jpeg, b"JFIF", 5, 2),
        "adobe_colour.jpg": patched(cmyk, b"Adobe", 11, 7),
        "motion_photo.jpg": patched(jpeg, b"\xff\xda", 12, 0) + b"ftypmp42\xff\xd9..\xff\xda..",
        "no_end_chunk.png": encode(noise(14, 15), "PNG")[:-12],
    }


def tiff(pixels: np.ndarray, tile: int, is_planar: bool, alpha: int = 0) -> bytes:
    """Pillow writes neither tiles, planes nor 16-bit colour. The file is big-endian."""
    height, width, bands = pixels.shape
    padded = np.pad(pixels, [(0, -height % tile), (0, -width % tile), (0, 0)])
    tiles = [
        plane[y : y + tile, x : x + tile].astype(pixels.dtype.newbyteorder(">")).tobytes()
        for plane in (np.moveaxis(padded, 2, 0) if is_planar else [padded])
        for y in range(0, height, tile)
        for x in range(0, width, tile)
    ]
    fields = {256: [width], 257: [height], 258: [8 * pixels.itemsize] * bands, 259: [1], 262: [2]}
    fields |= {277: [bands], 284: [1 + is_planar], 322: [tile], 323: [tile]}
    fields |= {324: [8 + i * len(tiles[0]) for i in range(len(tiles))], 325: [*map(len, tiles)]}
    fields |= {338: [alpha]} if alpha else {}
    body, entries = b"".join(tiles), b""
    for tag, values in fields.items():
        packed = struct.pack(f">{len(values)}H", *values)
        place = struct.pack(">I", 8 + len(body)) if len(packed) > 4 else packed.ljust(4, b"\0")
        entries += struct.pack(">HHI", tag, 3, len(values)) + place
        body += packed
    directory = struct.pack(">H", len(fields)) + entries + bytes(4)
    return b"MM\0*" + struct.pack(">I", 8 + len(body)) + body + directory


def bmp(bits: int, compression: int, data: bytes, more: bytes, size: int, height: int) -> bytes:
    """The image is 14 pixels wide. `more` is the masks or the palette."""
    header = struct.pack("<IiiHHI20x", size, 14, height, 1, bits, compression) + more
    header = header.ljust(size, b"\0")
    return b"BM" + struct.pack("<I4xI", 14 + len(header + data), 14 + len(header)) + header + data


def other_formats() -> dict[str, bytes]:
    exif = Image.Exif()
    exif[0x0112] = 6
    colour, alpha, raw = noise(13, 18), noise(13, 18, "RGBA"), noise(40, 40).tobytes()
    runs = bytes([4, 0x12, 0, 6, 1, 2, 3, 4, 5, 6, 4, 0x34, 0, 0]) * 12 + bytes([0, 1])
    nibbles = bytes([4, 0x12, 0, 6, 0x13, 0x57, 0x9B, 0, 4, 0x34, 0, 0]) * 12 + bytes([0, 1])
    rgba_masks = struct.pack("<4I", 0xFF000000, 0xFF0000, 0xFF00, 0xFF)
    files = {
        "lossy.webp": encode(colour, "WEBP"),
        "alpha.webp": encode(alpha, "WEBP", lossless=True),
        "orientation_6.webp": encode(colour, "WEBP", exif=exif),
        "animated.webp": encode(colour, "WEBP", save_all=True, append_images=[colour.rotate(180)]),
        "lzw.tif": encode(colour, "TIFF", compression="tiff_lzw", strip_size=200),
        "jpeg.tif": encode(colour.convert("YCbCr"), "TIFF", compression="jpeg"),
        "fax.tif": encode(colour.convert("1"), "TIFF", compression="group4"),
        "orientation_6.tiff": encode(colour, "TIFF", exif=exif),
        "orientation_6_palette.tiff": encode(
            colour.quantize(16), "TIFF", exif=exif, compression="packbits"
        ),
        "tiled_planes.tif": tiff(np.asarray(colour), 16, is_planar=True),
        "premultiplied.tif": tiff(np.array(alpha.convert("RGBa")), 16, is_planar=False, alpha=1),
        "top_row_first.bmp": bmp(24, 0, raw[: 44 * 12], b"", size=40, height=-12),
        "masks.bmp": bmp(32, 3, raw[: 56 * 12], rgba_masks, size=124, height=12),
        "16_bits.bmp": bmp(16, 0, raw[: 28 * 12], b"", size=40, height=12),
        "4_bits.bmp": bmp(4, 0, raw[: 8 * 12], raw[-64:], size=40, height=12),
        "runs_8.bmp": bmp(8, 1, runs, raw[-1024:], size=40, height=12),
        "runs_4.bmp": bmp(4, 2, nibbles, raw[-64:], size=40, height=12),
    }
    files |= {f"mode_{m}.tif": encode(alpha.convert(m), "TIFF") for m in ("LA", "RGBA", "CMYK")}
    return files | {f"mode_{m}.bmp": encode(colour.convert(m), "BMP") for m in ("1", "P", "RGB")}


def write_deep(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    pixels = np.random.default_rng(0).integers(0, 65536, (4, 18, 3), dtype=np.uint16)
    np.save(HERE / "expected" / "deep.npy", np.ascontiguousarray(pixels.transpose(2, 0, 1)))
    grey = Image.fromarray(pixels[..., 0])
    grey.save(folder / "grey.png")
    grey.save(folder / "grey.tif", compression="tiff_adobe_deflate")
    (folder / "colour.tif").write_bytes(tiff(pixels, 16, is_planar=False))
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    png = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + struct.pack(">IIBB3x", 18, 4, 16, 2), b"IDAT" + rows, b"IEND"):
        png += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (folder / "colour.png").write_bytes(png)


def write_timm(folder: Path) -> None:
    cases: dict[str, dict[str, object]] = {
        "a1": {"input_size": [3, 8, 8], "crop_pct": 0.85, "test_input_size": [3, 12, 12]},
        "bilinear": {"input_size": [3, 7, 7], "interpolation": "bilinear", "crop_pct": 0.7},
        "squash": {"input_size": [3, 6, 9], "crop_mode": "squash", "mean": [0.5, 0.4, 0.3]},
        "wide": {"input_size": [3, 5, 9]},
    }
    paths = sorted((HERE / "images").glob("*.png"))
    images = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths]
    for name, inputs in cases.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        config = {"architecture": "resnet18", "pretrained_cfg": inputs}
        (folder / name / "config.json").write_text(json.dumps(config) + "\n")
        transform = timm.data.create_transform(**timm.data.resolve_data_config({}, inputs))
        np.save(folder / name / "inputs.npy", np.stack([transform(image) for image in images]))

    target = folder / "processor"
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 9}, crop_pct=0.75)
    processor.save_pretrained(target)
    (target / "config.json").write_text('{"architecture": "resnet18"}\n')
    np.save(target / "inputs.npy", np.ascontiguousarray(processor(images).pixel_values))


def prepare(path: Path, mode: str) -> np.ndarray:
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB").convert(mode)
    width, height = (SIZE * side // min(image.size) for side in image.size)
    left, top = round((width - SIZE) / 2), round((height - SIZE) / 2)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(image.crop((left, top, left + SIZE, top + SIZE)))
    return np.atleast_3d(pixels).transpose(2, 0, 1)


if __name__ == "__main__":
    write_images(HERE / "images")
    for name, data in (flawed_files() | other_formats()).items():
        (HERE / "images" / name).write_bytes(data)
    (HERE / "expected").mkdir(exist_ok=True)
    write_deep(HERE / "deep")
    write_timm(HERE / "transforms")
    for name, mode in [("colour", "RGB"), ("grey", "L")]:
        images = [prepare(path, mode) for path in sorted((HERE / "images").iterdir())]
        np.save(HERE / "expected" / f"{name}.npy", np.ascontiguousarray(images))
