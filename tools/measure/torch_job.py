"""The job in a run folder's job.yaml, written with PyTorch's own layers, losses and optimizers."""

import gzip
import math
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runs import Settings, has_part


class Apply(nn.Module):
    """A layer with no state."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


# Settings go to PyTorch's constructors under their own names. `x` is an example of the input.
LAYERS: dict[str, Callable[..., nn.Module]] = {
    "linear": lambda x, **s: nn.Linear(**{"in_features": x.shape[-1]} | s),
    "conv2d": lambda x, **s: nn.Conv2d(**{"in_channels": x.shape[1]} | s),
    "batch_norm1d": lambda x, **s: nn.BatchNorm1d(**{"num_features": x.shape[1]} | s),
    "batch_norm2d": lambda x, **s: nn.BatchNorm2d(**{"num_features": x.shape[1]} | s),
    "layer_norm": lambda x, **s: nn.LayerNorm(**{"normalized_shape": x.shape[-1]} | s),
    "embedding": lambda x, **s: nn.Embedding(**s),
    "dropout": lambda x, **s: nn.Dropout(**s),
    "relu": lambda x: nn.ReLU(),
    "gelu": lambda x, **s: nn.GELU(**s),
    "silu": lambda x: nn.SiLU(),
    "tanh": lambda x: nn.Tanh(),
    "sigmoid": lambda x: nn.Sigmoid(),
    "max_pool2d": lambda x, **s: nn.MaxPool2d(**s),
    "avg_pool2d": lambda x, **s: nn.AvgPool2d(**s),
    "global_avg_pool2d": lambda x: Apply(lambda a: a.mean((2, 3))),
    "flatten": lambda x, **s: nn.Flatten(**s),
    "permute": lambda x, dims: Apply(lambda a: a.permute(dims)),
    "reshape": lambda x, shape: Apply(lambda a: a.reshape(len(a), *shape)),
    "add": lambda x: Apply(lambda *a: reduce(torch.add, a)),
    "mul": lambda x: Apply(lambda *a: reduce(torch.mul, a)),
    "concat": lambda x, dim: Apply(lambda *a: torch.cat(a, dim)),
}
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def without(settings: Settings, *keys: str) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


class Model(nn.Module):
    def __init__(self, spec: Settings, example: Tensor) -> None:
        super().__init__()
        self.wiring: list[tuple[str, list[str]]] = []
        self.freeze = spec.get("freeze", [])
        outputs = {"input": example}
        for layer in spec["layers"]:
            name, inputs = layer["name"], layer.get("inputs", [list(outputs)[-1]])
            settings = without(layer, "type", "name", "inputs")
            module = LAYERS[layer["type"]](outputs[inputs[0]], **settings).eval()
            self.add_module(name, module)
            self.wiring.append((name, inputs))
            outputs[name] = module(*(outputs[source] for source in inputs))
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(not matches(name, self.freeze))
        self.start_training()

    def start_training(self) -> None:
        self.train()
        for name, module in self.named_children():
            if hasattr(module, "running_mean") and matches(f"{name}.running_mean", self.freeze):
                module.eval()

    def make_relus_in_place(self) -> None:
        """Where nothing else needs the input, neither another layer nor a gradient."""
        sources = [source for _, inputs in self.wiring for source in inputs]
        for name, (source, *_) in self.wiring:
            layer, before = getattr(self, name), getattr(self, source, None)
            if isinstance(layer, nn.ReLU) and sources.count(source) == 1:
                layer.inplace = isinstance(before, nn.Linear | nn.Conv2d | nn.BatchNorm2d)

    def forward(self, x: Tensor) -> Tensor:
        outputs = {"input": x}
        for name, inputs in self.wiring:
            x = outputs[name] = getattr(self, name)(*(outputs[source] for source in inputs))
        return x


def read_array(path: str, file_format: str) -> Tensor:
    if file_format == "npy":
        return torch.from_numpy(np.load(path))
    raw = gzip.decompress(Path(path).read_bytes())
    if raw[2] != 0x08:
        raise ValueError(f"{path}: only IDX files of bytes are read here")
    shape = list(np.frombuffer(raw, ">u4", raw[3], 4))
    if len(shape) == 3:
        shape.insert(1, 1)
    return torch.from_numpy(
        np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape).copy()
    )


def read_samples(source: Settings) -> tuple[Tensor, Tensor]:
    """Gives the inputs and the targets."""
    kind = source["format"]
    if kind in ("idx", "npy"):
        inputs = read_array(source["inputs"], kind)
        if "targets" not in source:
            return inputs, torch.zeros(len(inputs))
        return inputs, read_array(source["targets"], kind)
    if kind not in ("text", "tokens"):
        raise ValueError(f"data: PyTorch's side reads only idx, npy, text and tokens, not {kind}")
    stored = np.fromfile(
        source["path"], source.get("dtype", "uint16") if kind == "tokens" else "u1"
    )
    ids, length = torch.from_numpy(stored.astype(np.int64)), source["sequence_length"]
    samples = ids.unfold(0, length + 1, length)
    return samples[:, :-1], samples[:, 1:]


class Data:
    """A data set in memory, as stored."""

    def __init__(self, job: Settings, split: str) -> None:
        self.inputs, self.targets = read_samples(job["data"][split])
        self.are_ids = has_part(job, "embedding", "gpt2", "llama")
        normalize = job["data"].get("normalize", {"mean": [0.0], "std": [1.0]})
        per_channel = [-1] + [1] * (self.inputs.dim() - 2)
        self.mean = torch.tensor(normalize["mean"]).reshape(per_channel)
        self.std = torch.tensor(normalize["std"]).reshape(per_channel)

    def take(self, samples: Tensor | slice) -> tuple[Tensor, Tensor]:
        x = self.inputs[samples]
        x = x.long() if self.are_ids else (x.float() - self.mean) / self.std
        return x, self.targets[samples]

    def batches(self, job: Settings) -> Iterator[Tensor]:
        """Yields the samples of each global batch, without end."""
        order = torch.Generator().manual_seed(job["seed"])
        count = len(self.inputs)
        while True:
            shuffles = job["data"]["shuffle"]
            epoch = torch.randperm(count, generator=order) if shuffles else torch.arange(count)
            size = job["train"]["batch_size"]
            yield from epoch[: count - count % size if job["data"]["drop_last"] else count].split(
                size
            )


def mean_loss(spec: Settings, output: Tensor, targets: Tensor) -> Tensor:
    """Takes the classes from axis 1 only if `spec` says so, or if the last axis does not fit."""
    if spec["type"] == "model":
        return output.mean()
    settings = without(spec, "type", "class_axis")
    for key in settings.keys() & {"weight", "pos_weight"}:
        settings[key] = torch.tensor(settings[key], dtype=output.dtype)
    if spec["type"] == "cross_entropy":
        if spec.get("class_axis") != 1 and output.shape[:-1].numel() == targets.numel():
            output, targets = output.flatten(0, -2), targets.flatten()
        return nn.functional.cross_entropy(output, targets.long(), **settings)
    pointwise: dict[str, Callable[..., Tensor]] = {
        "mse": nn.functional.mse_loss,
        "l1": nn.functional.l1_loss,
        "huber": nn.functional.huber_loss,
        "bce_with_logits": nn.functional.binary_cross_entropy_with_logits,
    }
    return pointwise[spec["type"]](output, targets.float().reshape(output.shape), **settings)


def make_optimizer(
    spec: Settings, model: nn.Module, kind: Callable[..., Any] | None = None, **options: Any
) -> torch.optim.Optimizer:
    """`kind` stands in for the class that `spec` names."""
    groups: dict[tuple[float, float], Settings] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        found = [group for group in spec.get("groups", []) if matches(name, group["match"])]
        own = without(found[0] if found else {}, "match")
        if matches(name, spec.get("no_decay", [])):
            own["weight_decay"] = 0.0
        own["initial_lr"] = own.get("lr", spec["lr"])
        key = (own["initial_lr"], own.get("weight_decay", -1))
        groups.setdefault(key, own | {"params": []})["params"].append(parameter)
    settings = without(spec, "type", "no_decay", "groups")
    return (kind or OPTIMIZERS[spec["type"]])(list(groups.values()), **settings, **options)


def learning_rate(job: Settings, step: int, lr: float) -> float:
    """The formula of docs/job-file.md, for a job that gives train.steps."""
    schedule = job["schedule"]
    warmup: int = schedule["warmup_steps"]
    if "warmup_ratio" in schedule:
        total = schedule.get("total_steps", job["train"]["steps"])
        warmup = math.ceil(total * schedule["warmup_ratio"])
    floor: float = schedule.get("min_lr", 0.0)
    if step <= warmup:
        return lr * step / warmup
    progress = (step - warmup - 1) / (schedule.get("total_steps", job["train"]["steps"]) - warmup)
    match schedule["type"]:
        case "linear":
            return float(lr + (floor - lr) * progress)
        case "cosine":
            return floor + (lr - floor) * (1 + math.cos(math.pi * progress)) / 2
        case "step":
            decays = (step - warmup - 1) // schedule["step_size"]
            return float(max(floor, lr * schedule["gamma"] ** decays))
    return lr


def descend(job: Settings, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Updates the weights from their gradients, and clears those."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(job, step, group["initial_lr"])
    if limit := job["train"].get("clip_grad_norm"):
        nn.utils.clip_grad_norm_(model.parameters(), limit)
    optimizer.step()
    optimizer.zero_grad()


def take_step(
    job: Settings,
    step: int,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: tuple[Tensor, Tensor],
) -> float:
    loss = mean_loss(job["loss"], model(batch[0]), batch[1])
    loss.backward()
    descend(job, step, model, optimizer)
    return float(loss.item())
