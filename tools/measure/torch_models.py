"""Runs and fine-tunes the models of transformers, timm and torchvision as a Lockstep job would."""

from fnmatch import fnmatch

import torch
from torch import Tensor, nn

from runs import Settings


def logits_of(model: nn.Module, inputs: Tensor) -> Tensor:
    output = model(inputs if inputs.is_floating_point() else inputs.long())
    return getattr(output, "logits", output)


def evaluate(model: nn.Module, inputs: Tensor) -> Tensor:
    with torch.no_grad():
        return logits_of(model.eval(), inputs)


def fine_tune(model: nn.Module, inputs: Tensor, targets: Tensor, job: Settings) -> list[float]:
    """Takes the samples in order, and gives each step's loss."""
    settings = dict(job["optimizer"])
    kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[settings.pop("type")]
    model.train()
    for name, module in model.named_modules():
        if any(fnmatch(f"{name}.weight", glob) for glob in job.get("model", {}).get("freeze", [])):
            module.requires_grad_(False).eval()
    optimizer = kind(model.parameters(), **settings)
    batch, micro_batch = job["train"]["batch_size"], job["train"]["micro_batch_size"]
    losses = []
    for step in range(job["train"]["steps"]):
        xs, ys = (t[step * batch : (step + 1) * batch] for t in (inputs, targets.long()))
        optimizer.zero_grad()
        total = 0.0
        for x, y in zip(xs.split(micro_batch), ys.split(micro_batch), strict=True):
            logits = logits_of(model, x).flatten(0, -2)
            loss = (
                nn.functional.cross_entropy(logits, y.flatten(), reduction="sum") / (ys >= 0).sum()
            )
            loss.backward()
            total += loss.item()
        if "clip_grad_norm" in job["train"]:
            nn.utils.clip_grad_norm_(model.parameters(), job["train"]["clip_grad_norm"])
        optimizer.step()
        losses.append(total)
    return losses
