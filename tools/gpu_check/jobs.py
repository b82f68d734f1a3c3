"""The jobs that the bundle times and compares, with their made-up data. It needs no packages."""

import math
import random
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from runs import WORKLOADS, Settings

FULL_SIZE_MIB = 64 << 10  # A GPU with less memory gets smaller micro-batches.
LENGTH_KEYS = {"gpt2": "n_positions", "llama": "max_position_embeddings"}

GPT2 = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
SMALL_GPT2 = {"vocab_size": 4099, "n_positions": 64, "n_embd": 128, "n_layer": 2, "n_head": 2}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
LLAMA_1B = {
    "vocab_size": 128256,
    "max_position_embeddings": 2048,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
SMOLLM2_135M = LLAMA_1B | {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
RESNET50 = {"depth": 50, "num_classes": 1000, "width": 64}
# These replace settings of the configurations above, and add none.
TINY: dict[str, Settings] = {
    "gpt2": {"vocab_size": 99, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2},
    "llama": {
        "vocab_size": 99,
        "max_position_embeddings": 16,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
    },
    "resnet": {"num_classes": 10, "width": 8},
}


def write_npy(path: Path, kind: str, shape: tuple[int, ...], pieces: Iterable[bytes]) -> None:
    header = str({"descr": kind, "fortran_order": False, "shape": shape}).ljust(117) + "\n"
    with path.open("wb") as file:
        file.write(b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode())
        file.writelines(pieces)


def draw_ids(source: random.Random, limit: int, count: int) -> array:  # type: ignore[type-arg]
    """They have about Zipf's frequencies, as words do, so that the loss can fall."""
    return array("i", (int((limit + 1) ** source.random()) - 1 for _ in range(count)))


@dataclass(frozen=True)
class Job:
    model: str  # A family, or a file of configs/workloads.
    precision: str
    batch: int
    micro_batch: int
    config: Settings = field(default_factory=dict)
    image: tuple[int, ...] = ()  # The shape of a sample, unless the model reads tokens.
    is_reproducible: bool = False
    ranks: int = 1  # They share GPUs if the machine has fewer.
    is_sharded: bool = False
    # Steps are timed in windows, so that PyTorch's host need not wait for the device at each one.
    window: int = 1
    warmup_windows: int = 2
    timed_windows: int = 8

    @property
    def length(self) -> int:
        return int(self.config[LENGTH_KEYS[self.model]])

    @property
    def steps(self) -> int:
        return self.window * (self.warmup_windows + self.timed_windows)

    def tiny(self) -> "Job":
        return replace(
            self,
            config=self.config | TINY.get(self.model, {}),
            image=(3, 48, 48) if self.model == "resnet" else self.image,
            batch=8,
            micro_batch=8 if self.image else 4,
            window=1,
            timed_windows=2,
        )

    def fitted(self, gpu_mib: int) -> "Job":
        """Halves the micro-batch for each halving of the GPU's memory, unless that is unknown."""
        halvings = max(0, math.ceil(math.log2(FULL_SIZE_MIB / (gpu_mib or FULL_SIZE_MIB))))
        size = max(1, self.micro_batch >> halvings) if self.config else self.micro_batch
        return replace(self, micro_batch=size, batch=self.batch // self.micro_batch * size)

    def write_data(self, folder: Path, batches: int) -> Settings:
        source, samples = random.Random(1), batches * self.batch
        inputs, targets = folder / "inputs.npy", folder / "targets.npy"
        if self.image:
            pixels = (source.randbytes(math.prod(self.image)) for _ in range(samples))
            write_npy(inputs, "|u1", (samples, *self.image), pixels)
            classes = draw_ids(source, self.config.get("num_classes", 10), samples)
            write_npy(targets, "<i4", (samples,), [classes.tobytes()])
        else:
            ids = draw_ids(source, self.config["vocab_size"], samples * self.length + 1)
            write_npy(inputs, "<i4", (samples, self.length), [ids[:-1].tobytes()])
            write_npy(targets, "<i4", (samples, self.length), [ids[1:].tobytes()])
        return {"format": "npy", "inputs": str(inputs), "targets": str(targets)}

    def settings(self, data: Settings) -> Settings:
        """The job file. Whatever it does not name has its default, all checks included."""
        train: Settings = {"batch_size": self.batch, "precision": self.precision}
        train |= {"steps": self.steps, "reproducible": self.is_reproducible}
        if self.ranks > 1:
            train["shard"] = self.is_sharded
        if self.micro_batch < self.batch:
            train["micro_batch_size"] = self.micro_batch
        job: Settings = {"seed": 1, "data": {"train": data}, "train": train}
        if not self.config:
            job["data"]["eval"] = None
            return job | {"extends": str(WORKLOADS / f"{self.model}.yaml"), "schedule": None}
        job["model"] = {"type": self.model, "config": self.config}
        job["loss"] = {"type": "cross_entropy"}
        if self.image:
            job["data"]["normalize"] = {"mean": 127.5, "std": 64.0}
            job["optimizer"] = {"type": "sgd", "lr": 1e-3, "momentum": 0.9, "weight_decay": 1e-4}
        else:
            train["clip_grad_norm"] = 1.0
            job["optimizer"] = {"type": "adamw", "lr": 3e-4}
        return job

    def describe(self) -> str:
        sizes = [self.batch // self.micro_batch, self.micro_batch, *(self.image or [self.length])]
        ranks = f" on {self.ranks} ranks" if self.ranks > 1 else ""
        return f"{self.precision}, " + " x ".join(map(str, sizes)) + ranks

    def describe_speed(self, step_seconds: float) -> str:
        count, unit = (self.batch, "images") if self.image else (self.batch * self.length, "tokens")
        return f"{count / step_seconds:,.0f} {unit}/s, {1000 * step_seconds:.3f} ms a step"


def short(job: Job) -> Job:
    return replace(job, warmup_windows=1, timed_windows=4)


TIMED = {
    "gpt2": Job("gpt2", "bf16", 256, 32, GPT2),
    "gpt2-llmc": Job("gpt2", "bf16", 256, 32, GPT2 | NO_DROPOUT),
    "gpt2-tf32": short(Job("gpt2", "tf32", 32, 16, GPT2)),
    "gpt2-fp32": short(Job("gpt2", "fp32", 32, 16, GPT2)),
    "gpt2-reproducible": short(Job("gpt2", "bf16", 64, 32, GPT2, is_reproducible=True)),
    "gpt2-sharded": short(Job("gpt2", "bf16", 256, 8, GPT2, ranks=4, is_sharded=True)),
    "gpt2-unsharded": short(Job("gpt2", "bf16", 256, 8, GPT2, ranks=4)),
    "llama": short(Job("llama", "bf16", 16, 4, LLAMA_1B)),
    "resnet50": Job("resnet", "bf16", 256, 256, RESNET50, (3, 224, 224), window=4),
} | {
    name + suffix: Job(name, precision, 128, 128, image=(1, 28, 28), window=100)
    for name in ("cnn", "mlp")
    for suffix, precision in (("", "fp32"), ("-bf16", "bf16"))
}
COMPARED = {
    "gpt2": Job("gpt2", "bf16", 8, 4, GPT2 | NO_DROPOUT),
    "llama": Job("llama", "bf16", 2, 1, SMOLLM2_135M),
    "resnet50": Job("resnet", "bf16", 64, 64, RESNET50, (3, 224, 224)),
}
SHARDED = {
    precision: Job(
        "gpt2", precision, 12, 2, SMALL_GPT2, is_reproducible=True, ranks=3, is_sharded=True
    )
    for precision in ("fp32", "bf16")
}
