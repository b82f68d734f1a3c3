"""Writes the images in images/, and what Pillow makes of them in expected/. Needs Pillow and NumPy.

The steps are those of torchvision's ImageFolder, Resize and CenterCrop, after EXIF orientation.
"""

from pathlib import Path

import numpy as np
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


def prepare(path: Path, mode: str) -> np.ndarray:
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB").convert(mode)
    width, height = (SIZE * side // min(image.size) for side in image.size)
    left, top = round((width - SIZE) / 2), round((height - SIZE) / 2)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(image.crop((left, top, left + SIZE, top + SIZE)))
    return np.atleast_3d(pixels).transpose(2, 0, 1)


if __name__ == "__main__":
    write_images(HERE / "images")
    (HERE / "expected").mkdir(exist_ok=True)
    for name, mode in [("colour", "RGB"), ("grey", "L")]:
        images = [prepare(path, mode) for path in sorted((HERE / "images").iterdir())]
        np.save(HERE / "expected" / f"{name}.npy", np.ascontiguousarray(images))
