"""Measures how many images a core decodes and transforms, beside torchvision.

Every figure is CPU time on one thread, so other work on the machine matters little. The contestants
take turns, and each keeps the median of its rounds.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import torchvision
from PIL import Image
from torchvision.io import ImageReadMode, decode_jpeg, read_file
from torchvision.transforms import v2

import runs

SIDE = 224
PADDING = 16
BATCH_SIZE = 32
TO_FLOATS = [
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225], inplace=True),
]
# Width by height. Most of ImageNet's photographs have a longer side of 500.
SIZES = [(500, 375)] * 4 + [(500, 333)] * 2 + [(375, 500), (333, 500), (400, 300), (640, 480)]

Reader = Callable[[Path], torch.Tensor]


@dataclass(frozen=True)
class Task:
    name: str
    crop_pct: float
    crop: int | str  # See loader.cc.
    transforms: list[Any]  # torchvision's


def tasks() -> list[Task]:
    flip = v2.RandomHorizontalFlip()
    padded = [v2.Resize(SIDE), v2.CenterCrop(SIDE), v2.RandomCrop(SIDE, PADDING), flip]
    return [
        Task("Random resized crop", 1, "resized", [v2.RandomResizedCrop(SIDE), flip]),
        Task("Padded crop", 1, PADDING, padded),
        Task("Evaluation", 0.875, 0, [v2.Resize(256), v2.CenterCrop(SIDE)]),
    ]


def texture(random: np.random.Generator, height: int, width: int, falloff: float) -> Any:
    """Noise whose amplitude falls with frequency, as a photograph's does."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 0.004
    spectrum = np.fft.rfft2(random.standard_normal((height, width))) / frequency**falloff
    values = np.fft.irfft2(spectrum, (height, width))
    return (values - values.mean()) / values.std()


def write_images(folder: Path, count: int) -> None:
    """Makes up files of ImageNet's sizes, in pixels and in bytes."""
    random = np.random.default_rng(1)
    for index in range(count):
        width, height = SIZES[index % len(SIZES)]
        falloff = random.uniform(1.25, 1.75)
        planes = [
            128 + depth * texture(random, height, width, falloff + smoother)
            for depth, smoother in [(50, 0), (14, 0.2), (14, 0.2)]
        ]
        pixels = np.stack(planes, axis=-1).clip(0, 255).astype(np.uint8)
        image = Image.frombytes("YCbCr", (width, height), pixels.tobytes())
        quality, colours = (96, "4:4:4") if index % 3 else (random.integers(75, 96), "4:2:0")
        path = folder / str(index % 2) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, quality=int(quality), subsampling=colours)


def readers(steps: list[Any], ending: list[Any]) -> dict[str, Reader]:
    for_pillow = v2.Compose([*steps, v2.PILToTensor(), *ending])
    for_tensors = v2.Compose([*steps, *ending])

    def with_pillow(path: Path) -> torch.Tensor:
        with Image.open(path) as image:
            return for_pillow(image if image.mode == "RGB" else image.convert("RGB"))

    def with_decode_jpeg(path: Path) -> torch.Tensor:
        return for_tensors(decode_jpeg(read_file(str(path)), ImageReadMode.RGB))

    return {"Pillow": with_pillow, "`decode_jpeg`": with_decode_jpeg}


def time_reader(read: Reader, files: list[Path]) -> float:
    """Collates into one reused batch in the reader's own layout, and pays for no DataLoader."""
    batch = [read(path).clone() for path in files[:BATCH_SIZE]]
    started = time.process_time()
    for index, path in enumerate(files):
        batch[index % BATCH_SIZE].copy_(read(path))
    return (time.process_time() - started) / len(files)


def time_loader(program: str, *arguments: object) -> list[float]:
    output = subprocess.check_output([program, *map(str, arguments)], text=True)
    return [float(word) for word in output.split()]


def time_round(program: str, folder: Path, files: list[Path], task: Task) -> dict[str, list[float]]:
    """Gives each contestant's seconds for an image, up to bytes and up to floats."""
    seconds = {"Lockstep": time_loader(program, folder, task.crop_pct, task.crop)}
    for ending in ([], TO_FLOATS):
        for decoder, read in readers(task.transforms, ending).items():
            seconds.setdefault(decoder, []).append(time_reader(read, files))
    return seconds


def print_row(task: str, name: str, cells: list[str]) -> None:
    print(f"| {task} | {name} | {' | '.join(cells)} |", flush=True)


def rates(rounds: list[list[float]]) -> list[float]:
    return [1 / statistics.median(times) for times in zip(*rounds, strict=True)]


def compare(program: str, folder: Path, files: list[Path], task: Task, count: int) -> None:
    rounds = [time_round(program, folder, files, task) for _ in range(count)]
    best = {name: rates([seconds[name] for seconds in rounds]) for name in rounds[0]}
    for name, pair in best.items():
        print_row(task.name, name, [f"{rate:,.0f}" for rate in pair])
    ours = best.pop("Lockstep")
    ratios = [own / max(others) for own, *others in zip(ours, *best.values(), strict=True)]
    print_row(task.name, "Lockstep over the best other", [f"{ratio:.2f}" for ratio in ratios])


def time_array(program: str, folder: Path, count: int) -> None:
    shape = (1024, 3, SIDE, SIDE)
    np.save(folder / "x.npy", np.random.default_rng(1).integers(256, size=shape, dtype=np.uint8))
    np.save(folder / "y.npy", np.zeros(shape[0], np.int32))
    arguments = [folder / "x.npy", folder / "y.npy", PADDING]
    pair = rates([time_loader(program, *arguments) for _ in range(count)])
    print_row("Padded crop", "Lockstep, from a uint8 array", [f"{rate:,.0f}" for rate in pair])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loader", required=True, type=os.path.abspath, help="from loader.cc")
    parser.add_argument("--images", type=Path, help="class folders of JPEG files to use instead")
    parser.add_argument("--count", type=int, default=160, help="of the images to make up")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.images or Path(scratch) / "images"
        if options.images is None:
            write_images(folder, options.count)
        files = sorted(p for p in folder.glob("*/**/*") if p.suffix.lower() in (".jpg", ".jpeg"))
        kilobytes = sum(path.stat().st_size for path in files) / len(files) / 1000
        print(runs.describe_machine())
        print(f"torchvision {torchvision.__version__}, Pillow {PIL.__version__}")
        print(f"{len(files):,} files of {kilobytes:.0f} kB on average; images/s on one core\n")
        print("| Transform | Loader | To bytes | To normalized floats |\n|---|---|---|---|")
        for task in tasks():
            compare(options.loader, folder, files, task, options.rounds)
        time_array(options.loader, Path(scratch), options.rounds)


if __name__ == "__main__":
    main()
