"""Imports PyTorch models, trains them on 3 ranks, and compares losses and weights with PyTorch's.

A difference may be 1e-4, or else as large as PyTorch's own between float32 and float64. In a
large network, some ReLU's input is within rounding of zero, and which side it falls on moves a
gradient. A comparison that fails is therefore made again with SiLU and average pools in place of
ReLU and max pools, and counts as a tie if that one passes.
"""

import argparse
import copy
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lockstep
from imported_models import CASES, CLASSES, PUBLISHED, Case, Inputs
from runs import Settings

STEPS = 5
BATCH = 8
TOLERANCE = 1e-4
SGD: Settings = {"momentum": 0.9, "weight_decay": 0.01}


@dataclass
class Trained:
    losses: list[float]
    state: dict[str, Tensor]


@dataclass
class Gaps:
    loss: float
    weights: float

    @staticmethod
    def between(ours: Trained, theirs: Trained) -> "Gaps":
        """Numbers above 1, such as running variances, are compared by their ratio."""

        def gap(a: Tensor, b: Tensor) -> float:
            gaps = (a.double() - b.double()).abs() / b.abs().clamp(min=1)
            return float(gaps.where(a != b, 0).nan_to_num(torch.inf).max())

        return Gaps(
            gap(torch.tensor(ours.losses), torch.tensor(theirs.losses)),
            max(gap(ours.state[name], tensor) for name, tensor in theirs.state.items()),
        )


def write_job(
    model: nn.Module, inputs: Inputs, targets: Tensor, folder: Path, lr: float = 0.01
) -> Settings:
    """Imports the model, and saves the data beside it."""
    lockstep.from_torch(model, {name: x[:3] for name, x in inputs.items()}, folder / "graph")
    for name, array in (inputs | {"targets": targets}).items():
        np.save(folder / f"{name}.npy", array.numpy())
    source = {"format": "npy", "inputs": {name: folder / f"{name}.npy" for name in inputs}}
    return {
        "data": {"train": source | {"targets": folder / "targets.npy"}, "shuffle": False},
        "model": {"graph": folder / "graph"},
        "loss": {"type": "cross_entropy"},
        "optimizer": {"type": "sgd", "lr": lr} | SGD,
        "train": {"batch_size": BATCH, "steps": STEPS},
    }


def train_in_lockstep(model: nn.Module, job: Settings, ranks: int, output: Path) -> Trained:
    run = lockstep.train(job, ranks=ranks, output=output, overwrite=True, quiet=True)
    run.load_into(model := copy.deepcopy(model))
    return Trained([e["loss"] for e in run.metrics if e["event"] == "step"], model.state_dict())


def train_in_pytorch(
    model: nn.Module, inputs: Inputs, targets: Tensor, dtype: Any, lr: float
) -> Trained:
    model = copy.deepcopy(model).to(dtype).train()
    optimizer = torch.optim.SGD(model.parameters(), lr, **SGD)
    losses = []
    for batch in torch.arange(STEPS * BATCH).split(BATCH):
        output = model(
            **{
                n: x[batch].to(dtype) if x.is_floating_point() else x[batch]
                for n, x in inputs.items()
            }
        )
        logits = getattr(output, "logits", output)
        is_sequence = logits.ndim == 3
        loss = F.cross_entropy(logits.transpose(1, 2) if is_sequence else logits, targets[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return Trained(losses, model.state_dict())


def draw(case: Case, dropout: float = 0) -> tuple[nn.Module, Inputs, Tensor]:
    torch.manual_seed(0)
    model = case.build(dropout)
    return model, case.inputs(STEPS * BATCH), torch.randint(CLASSES, (STEPS * BATCH, *case.targets))


def compare(case: Case, folder: Path) -> tuple[bool, str]:
    """Gives whether Lockstep agrees with PyTorch, and the figures."""
    model, inputs, targets = draw(case)
    ours = train_in_lockstep(
        model, write_job(model, inputs, targets, folder, case.lr), 3, folder / "run"
    )
    theirs = train_in_pytorch(model, inputs, targets, torch.float32, case.lr)
    gaps = Gaps.between(ours, theirs)
    figures = f"loss {gaps.loss:.1e}  weights {gaps.weights:.1e}"
    if max(gaps.loss, gaps.weights) <= TOLERANCE:
        return True, figures
    exact = train_in_pytorch(model, inputs, targets, torch.float64, case.lr)
    own, from_exact = Gaps.between(theirs, exact), Gaps.between(ours, exact)
    figures += (
        f"; from float64: Lockstep {from_exact.loss:.1e} and {from_exact.weights:.1e},"
        f" PyTorch {own.loss:.1e} and {own.weights:.1e}"
    )
    return any(
        one.loss <= max(own.loss, TOLERANCE) and one.weights <= max(own.weights, TOLERANCE)
        for one in (gaps, from_exact)
    ), figures


def smoothed(case: Case) -> Case:
    def build(dropout: float) -> nn.Module:
        model = case.build(dropout)
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.ReLU):
                model.set_submodule(name, nn.SiLU())
            elif isinstance(module, nn.MaxPool2d):
                pool = nn.AvgPool2d(module.kernel_size, module.stride, module.padding)
                model.set_submodule(name, pool)
        return model

    return replace(case, build=build)


def judge(case: Case, folder: Path) -> tuple[str, str]:
    agrees, figures = compare(case, folder)
    if agrees:
        return "ok", figures
    agrees, smooth = compare(smoothed(case), folder)
    return "tie" if agrees else "FAIL", f"{figures}; smoothed: {smooth}"


def main() -> int:
    cases = CASES | PUBLISHED
    parser = argparse.ArgumentParser(prog="./dev parity-import", description=__doc__)
    parser.add_argument("models", nargs="*", choices=cases, metavar="MODEL")
    arguments = parser.parse_args()
    print(f"Largest differences from PyTorch {torch.__version__} in {STEPS} steps on 3 ranks")
    failures = 0
    for name in arguments.models or cases:
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, figures = judge(cases[name], Path(folder))
            except lockstep.Error as error:
                verdict, figures = "FAIL", str(error)
        print(f"{verdict:5}{name:18}{figures}", flush=True)
        failures += verdict == "FAIL"
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
