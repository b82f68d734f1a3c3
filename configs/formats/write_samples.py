"""Makes up small data sets for the jobs beside this file. Needs only the standard library."""

import argparse
import csv
import math
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random

SHAPES: dict[str, Callable[[float, float], bool]] = {
    "cross": lambda x, y: min(abs(x), abs(y)) < 0.25 and max(abs(x), abs(y)) < 1,
    "disc": lambda x, y: math.hypot(x, y) < 1,
    "triangle": lambda x, y: 2 * abs(x) - 1 < y < 1,
}
PHRASES = [
    ["the fox", "a heron", "the old ferryman", "my neighbour"],
    ["watched", "followed", "painted", "never found"],
    ["the river", "a lantern", "the last train", "seven geese"],
    ["at dawn .", "in the rain .", "all winter ."],
]


def write_csv(folder: Path, random: Random, scale: int) -> None:
    price_per_area = {"Harbour": 5200, "Old Town": 6100, "Hills, North": 3400}
    with (folder / "houses.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["ref", "district", "area", "age", "price"])
        for number in range(2000 * scale):
            district = random.choice(list(price_per_area))
            area, age = round(random.uniform(30, 180), 1), random.randrange(80)
            price = round(area * price_per_area[district] - 900 * age + random.gauss(0, 10_000))
            table.writerow([f"H{number}", district, area, age if number % 50 else "", price])


def png(width: int, rows: list[bytes]) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, len(rows), 8, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(pixels) + chunk(b"IEND")


def draw(inside: Callable[[float, float], bool], random: Random) -> bytes:
    width, height = random.randint(28, 40), random.randint(28, 40)
    radius = random.uniform(8, 12)
    ink = bytes(random.randint(150, 255) for _ in range(3))
    paper = bytes(random.randint(0, 60) for _ in range(3))
    xs, ys = ([(i - size / 2) / radius for i in range(size)] for size in (width, height))
    return png(width, [b"".join(ink if inside(x, y) else paper for x in xs) for y in ys])


def write_image_folder(folder: Path, random: Random, scale: int) -> None:
    for name, inside in SHAPES.items():
        (folder / "shapes" / name).mkdir(parents=True, exist_ok=True)
        images = [draw(inside, random) for _ in range(100)]
        for number, image in enumerate(images * scale):
            (folder / "shapes" / name / f"{number}.png").write_bytes(image)


def npy(descr: str, shape: tuple[int, ...], data: bytes) -> bytes:
    header = str({"descr": descr, "fortran_order": False, "shape": shape}).ljust(117) + "\n"
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode() + data


def write_npy(folder: Path, random: Random, scale: int) -> None:
    arms = bytes(random.randrange(2) for _ in range(2000))
    points = b""
    for arm in arms:
        radius = random.uniform(1, 7)
        angle = radius + math.pi * arm + random.gauss(0, 0.3)
        points += struct.pack("<2f", radius * math.cos(angle), radius * math.sin(angle))
    (folder / "points.npy").write_bytes(npy("<f4", (len(arms) * scale, 2), points * scale))
    (folder / "arms.npy").write_bytes(npy("|u1", (len(arms) * scale,), arms * scale))


def sentences(random: Random, count: int) -> Iterator[str]:
    return (" ".join(random.choice(phrases) for phrases in PHRASES) for _ in range(count))


def write_text(folder: Path, random: Random, scale: int) -> None:
    (folder / "story.txt").write_text("".join(f"{s}\n" for s in sentences(random, 1000)) * scale)


def write_tokens(folder: Path, random: Random, scale: int) -> None:
    vocabulary = sorted({word for phrases in PHRASES for word in " ".join(phrases).split()})
    for name in ["train-0", "train-1", "val"]:
        ids = [vocabulary.index(word) for word in " ".join(sentences(random, 500)).split()]
        (folder / f"story-{name}.bin").write_bytes(struct.pack(f"<{len(ids)}H", *ids) * scale)


WRITERS = {
    "csv": write_csv,
    "image_folder": write_image_folder,
    "npy": write_npy,
    "text": write_text,
    "tokens": write_tokens,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=WRITERS, help="default: all of them")
    parser.add_argument("--scale", type=int, default=1, help="this many times the samples")
    options = parser.parse_args()
    folder = Path("data/samples")
    folder.mkdir(parents=True, exist_ok=True)
    for name in [options.format] if options.format else WRITERS:
        WRITERS[name](folder, Random(1), options.scale)


if __name__ == "__main__":
    main()
