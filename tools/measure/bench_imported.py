"""The models of `./dev bench` that from_torch imports, with random weights and made-up data.

As a script, this writes NAME/job.yaml in a folder, with the graph and the data that it names.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import lockstep
from runs import Settings
from torch_families import ResNet

SAMPLES = 64
CLASSES = 10
ADAMW: Settings = {"type": "adamw", "lr": 1e-4}


def two_convolutions(before: int, after: int) -> nn.Module:
    layers = [
        (nn.Conv2d(channels, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(True))
        for channels in (before, after)
    ]
    return nn.Sequential(*layers[0], *layers[1])


class UNet(nn.Module):
    """Ronneberger's, at half its width, with padding and batch norm."""

    def __init__(self) -> None:
        super().__init__()
        widths = [32, 64, 128, 256, 512]
        self.down = nn.ModuleList(map(two_convolutions, [3, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.merge = nn.ModuleList(two_convolutions(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], CLASSES, 1)

    def forward(self, x: Tensor) -> Any:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def distilbert() -> Any:
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    return DistilBertForSequenceClassification(DistilBertConfig(num_labels=CLASSES))


def vit_small() -> Any:
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    return ViTForImageClassification(ViTConfig(**sizes, num_labels=CLASSES))


def texts() -> dict[str, Tensor]:
    """From 64 to 128 tokens each."""
    mask = (torch.arange(128) < torch.randint(64, 129, (SAMPLES, 1))).long()
    return {"input_ids": torch.randint(1, 30_000, mask.shape) * mask, "attention_mask": mask}


def images(name: str, size: int) -> Callable[[], dict[str, Tensor]]:
    return lambda: {name: torch.randn(SAMPLES, 3, size, size)}


@dataclass
class Workload:
    build: Callable[[], nn.Module]
    inputs: Callable[[], dict[str, Tensor]]
    batch_size: int
    optimizer: Settings
    targets: tuple[int, ...] = ()


WORKLOADS = {
    "unet": Workload(UNet, images("x", 128), 8, ADAMW, (128, 128)),
    "distilbert": Workload(distilbert, texts, 16, ADAMW),
    "vit": Workload(vit_small, images("pixel_values", 224), 8, ADAMW),
    # The job of configs/workloads/resnet18.yaml.
    "resnet18-imported": Workload(
        lambda: ResNet({"depth": 18, "width": 64, "num_classes": CLASSES}, 3),
        images("input", 64),
        32,
        {"type": "sgd", "lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4},
    ),
}


def write_job(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    workload = WORKLOADS[name]
    inputs = workload.inputs()
    lockstep.from_torch(workload.build(), {key: x[:2] for key, x in inputs.items()}, folder / name)
    arrays = inputs | {"targets": torch.randint(CLASSES, (SAMPLES, *workload.targets))}
    paths = {key: str(folder / name / f"{key}.npy") for key in arrays}
    for key, array in arrays.items():
        np.save(paths[key], array.numpy())
    job = {
        "data": {"train": {"format": "npy", "targets": paths.pop("targets"), "inputs": paths}},
        "model": {"graph": str(folder / name)},
        "loss": {"type": "cross_entropy"},
        "optimizer": workload.optimizer,
        "train": {"batch_size": workload.batch_size, "steps": 100},
    }
    (folder / name / "job.yaml").write_text(json.dumps(job))


if __name__ == "__main__":
    write_job(sys.argv[1], Path(sys.argv[2]))
