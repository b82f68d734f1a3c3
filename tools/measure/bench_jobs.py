"""The jobs of `./dev bench`, their targets, and made-up data for those that have none."""

import os
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.request import urlopen

import numpy as np

from bench_report import progress
from bench_rig import RANKS
from runs import WORKLOADS, Settings, run

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_TOKENS = 49152
IMPORTED = ["resnet18-imported", "unet", "distilbert", "vit"]

# Times the speed of the fastest DDP, by the precision and the instructions that multiply in it.
type Targets = dict[tuple[str, str], float]


def targets(fp32: float | None, avx512_bf16: float, amx: float) -> Targets:
    in_bf16 = {("bf16", "AVX512-BF16"): avx512_bf16, ("bf16", "AMX"): amx}
    return in_bf16 | ({("fp32", "FMA"): fp32} if fp32 else {})


@dataclass(frozen=True)
class Job:
    name: str
    path: Path
    settings: Settings = field(default_factory=dict)
    speed_targets: Targets = field(default_factory=dict)
    memory_target: float = 1  # A share of the least that any DDP takes.
    ranks: int = RANKS

    def changed(self, settings: Settings) -> "Job":
        return replace(self, settings=self.settings | settings)


def zipf(count: int) -> np.ndarray:
    """Frequencies like those of words, so that there is something to learn."""
    odds = 1 / np.arange(1, count + 1)
    return odds / odds.sum()


def write_corpus(folder: Path) -> Settings:
    """Words of random letters."""
    random = np.random.default_rng(1)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = ["".join(random.choice(letters, length)) for length in random.integers(2, 9, 2000)]
    path = folder / "corpus.txt"
    path.write_text(" ".join(random.choice(words, 100_000, p=zipf(len(words)))))
    return {"data.train.path": str(path)}


def write_tokens(folder: Path, vocabulary: int) -> Settings:
    path = folder / "tokens.bin"
    tokens = np.random.default_rng(1).choice(vocabulary, 100_000, p=zipf(vocabulary))
    tokens.astype("<u2").tofile(path)
    return {"data.train.path": str(path)}


def write_images(folder: Path) -> Settings:
    """RGB noise of 64 x 64 over a coarse pattern for each of 10 classes."""
    random = np.random.default_rng(1)
    patterns = random.integers(0, 64, (10, 3, 4, 4), np.uint8).repeat(16, 2).repeat(16, 3)
    classes = random.integers(0, len(patterns), 1024, np.uint8)
    images = patterns[classes]
    images += random.integers(0, 192, images.shape, np.uint8)
    np.save(folder / "inputs.npy", images)
    np.save(folder / "targets.npy", classes)
    return {f"data.train.{role}": str(folder / f"{role}.npy") for role in ("inputs", "targets")}


def model_folder(cache: Path, name: str) -> Path:
    return cache / "models" / name.split("/")[1]


def fetch_model(cache: Path, name: str) -> None:
    folder = model_folder(cache, name)
    folder.mkdir(parents=True, exist_ok=True)
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    for path in (folder / "config.json", folder / "model.safetensors"):
        if path.exists():
            continue
        url, partial = f"{hub}/{name}/resolve/main/{path.name}", path.with_suffix(".partial")
        progress(f"fetching {url}")
        try:
            with urlopen(url, timeout=300) as source, partial.open("wb") as target:
                shutil.copyfileobj(source, target)
                if source.length:
                    raise OSError(f"its last {source.length} bytes did not arrive")
        except OSError as error:
            sys.exit(f"could not fetch {url}: {error}; put it in {folder}, or name other parts")
        partial.rename(path)


def workloads(scratch: Path, cache: Path) -> dict[str, Job]:
    """SmolLM2 needs `fetch_model` before it can run."""
    pretrained = {"model.pretrained": str(model_folder(cache, SMOLLM2))}
    jobs: list[tuple[str, Settings, Targets]] = [
        ("mlp", {}, targets(1.8, 1.5, 2.5)),
        ("cnn", {}, targets(2.0, 1.5, 2.5)),
        ("gpt", write_corpus(scratch), targets(1.4, 1.5, 3.0)),
        ("resnet18", write_images(scratch), targets(1.3, 1.5, 2.5)),
        ("smollm2", write_tokens(scratch, SMOLLM2_TOKENS) | pretrained, targets(None, 1.5, 2.5)),
    ]
    known = {name: Job(name, WORKLOADS / f"{name}.yaml", data, aims) for name, data, aims in jobs}
    lora = Job(
        "lora", WORKLOADS / "lora.yaml", known["smollm2"].settings, targets(None, 1.5, 3.0), 0.5
    )
    shard = Job("shard", WORKLOADS / "shard.yaml", known["smollm2"].settings, ranks=4)
    return known | {job.name: job for job in (lora, shard)}


def import_workload(name: str, scratch: Path, program: str) -> Job:
    """A process of its own does the import, so that this one never holds PyTorch."""
    script = str(Path(__file__).with_name("bench_imported.py"))
    run(
        [sys.executable, "-B", script, name, str(scratch)],
        os.environ | {"LOCKSTEP_PROGRAM": program},
    )
    return Job(name, scratch / name / "job.yaml", speed_targets=targets(None, 1.3, 2.0))


def other_shapes(jobs: dict[str, Job]) -> list[Job]:
    """The workloads at other widths and batch sizes."""

    def vary(name: str, what: str, batch: int, changes: Settings) -> Job:
        settings = jobs[name].settings | changes | {"train.batch_size": batch}
        return Job(
            f"{name}, {what}, batch {batch}", jobs[name].path, settings, targets(None, 1.3, 1.8)
        )

    def mlp(width: int, batch: int) -> Job:
        widths = {f"model.layers.{layer}.out_features": width for layer in (1, 3)}
        return vary("mlp", f"width {width}", batch, widths)

    def cnn(first: int, second: int, batch: int) -> Job:
        channels = {"model.layers.0.out_channels": first, "model.layers.3.out_channels": second}
        return vary("cnn", f"{first} and {second} channels", batch, channels)

    def gpt(width: int, heads: int, length: int, batch: int) -> Job:
        config = {"n_embd": width, "n_head": heads, "n_positions": length, "n_layer": 2}
        changes = {"model.config": config, "data.train.sequence_length": length}
        return vary("gpt", f"2 layers of {width}, {heads} heads, length {length}", batch, changes)

    def resnet(width: int, batch: int) -> Job:
        return vary("resnet18", f"width {width}", batch, {"model.config.width": width})

    return [
        *(mlp(600, 32), mlp(1536, 512)),
        *(cnn(24, 40, 32), cnn(48, 96, 512)),
        *(gpt(200, 5, 100, 10), gpt(384, 6, 256, 4)),
        *(resnet(24, 64), resnet(48, 12)),
    ]
