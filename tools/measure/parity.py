"""Trains the same jobs from the same weights and order in Lockstep and in single-process PyTorch.

Under AdamW the losses must agree. Under SGD the weights must too, since Adam would hide a gradient
of the wrong scale. PyTorch must load Lockstep's file, and evaluate it as Lockstep did.

A ReLU whose input is within rounding error of zero passes its gradient in one float32 program and
not in another, and Adam magnifies that: PyTorch differs from itself in this way between thread
counts. When a comparison fails, the script looks for such ties, breaks them the other way in
PyTorch, and reports the difference both before and after.
"""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from runs import IMAGE_WORKLOADS, Settings, read_events, read_job, train
from torch_job import Data, Model, make_optimizer, mean_loss, take_step

STEPS = 20
TOLERANCE = 1e-4
ROUNDING = 2e-6  # What float32 loses in a sum of a thousand products near 1.
# Adam magnifies the rounding of a gradient near zero, so ReLUs' inputs can differ by this much.
TIE = 2e-5
MOST_SUSPECTS = 40
OPTIMIZERS: dict[str, Settings] = {
    "adamw": {"type": "adamw", "lr": 1e-3, "weight_decay": 0.1, "no_decay": ["*.bias"]},
    "sgd": {"type": "sgd", "lr": 0.01, "momentum": 0.9, "weight_decay": 0.01},
}


def synthetic_data(case: Settings, folder: Path) -> Settings:
    """Writes random arrays as `case` describes them; `below` makes whole numbers."""
    random = np.random.default_rng(0)
    data: Settings = {}
    for split, count in (("train", 150), ("eval", 37)):
        data[split] = {"format": "npy"}
        for role in filter(case.__contains__, ("inputs", "targets")):
            shape, below = (count, *case[role]["shape"]), case[role].get("below")
            values = random.integers(below, size=shape) if below else random.normal(size=shape)
            if "ignored" in case[role]:
                values[random.random(shape) < case[role]["ignored"]] = -100
            data[split][role] = str(folder / f"{split}-{role}.npy")
            np.save(data[split][role], values)
    return data


def cases(folder: Path) -> Iterator[tuple[str, Settings, list[int]]]:
    """Yields each case's name, job and rank counts."""
    for path in IMAGE_WORKLOADS:
        yield path.stem, read_job(path), [1, 2, 3]
    for name, case in read_job(Path(__file__).with_name("parity_cases.yaml")).items():
        job = case["job"]
        job["data"] = job.get("data", {}) | synthetic_data(case, folder)
        yield name, job, case.get("ranks", [1, 2, 3])


@dataclass(frozen=True, order=True)
class Tie:
    """A ReLU input so near zero that rounding decides its sign."""

    size: float
    step: int
    layer: str
    index: int


@dataclass(frozen=True)
class Reference:
    """A run of PyTorch."""

    model: Model
    losses: list[float]
    ties: list[Tie]
    flipped: list[Tie]

    def steps_agreeing(self, losses: list[float]) -> int:
        gaps = (abs(a - b) for a, b in zip(self.losses, losses, strict=True))
        return len(list(takewhile(lambda gap: gap < ROUNDING, gaps)))


def read_resolved(run: Path) -> Settings:
    """Reads the run's job, and works out balanced class weights by scikit-learn's formula."""
    job = read_job(run / "job.yaml")
    if job["loss"].get("weight") == "balanced":
        targets = Data(job, "train").targets
        counts = torch.bincount(targets[targets >= 0])
        job["loss"]["weight"] = (counts.sum() / (len(counts) * counts)).tolist()
    return job


def make_average(settings: Settings, model: nn.Module) -> AveragedModel | None:
    if "ema_decay" not in settings:
        return None

    def update(averages: Any, weights: Any, updates: Tensor | int) -> None:
        n, decay = int(updates) + 1, settings["ema_decay"]
        if settings.get("ema_warmup", True):
            decay = min(decay, n / (n + 9))
        get_ema_multi_avg_fn(decay)(averages, weights, updates)

    return AveragedModel(model, multi_avg_fn=update, use_buffers=True)


def train_in_pytorch(job: Settings, start: Path, flipped: list[Tie]) -> Reference:
    """Saves the initial weights to `start`, then trains."""
    torch.manual_seed(job["seed"])
    data = Data(job, "train")
    result = Reference(Model(job["model"], data.take(slice(2))[0]), [], [], flipped)
    save_file(result.model.state_dict(), start)
    average = make_average(job["train"], result.model)

    def before_relu(layer: str, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        step, x = len(result.losses) + 1, inputs[0].detach().flatten()
        for index in (x.abs() < TIE).nonzero().flatten().tolist():
            result.ties.append(Tie(abs(float(x[index])), step, layer, index))
        nudge = torch.zeros_like(x)
        for tie in flipped:
            if (tie.step, tie.layer) == (step, layer):
                nudge[tie.index] = -TIE if x[tie.index] > 0 else TIE
        return inputs[0] + nudge.view_as(inputs[0])

    for name, module in result.model.named_children():
        if isinstance(module, nn.ReLU):
            module.register_forward_pre_hook(partial(before_relu, name))
    optimizer = make_optimizer(job["optimizer"], result.model)
    for step, batch in zip(range(1, STEPS + 1), data.batches(job), strict=False):
        result.losses.append(take_step(job, step, result.model, optimizer, data.take(batch)))
        if average is not None:
            average.update_parameters(result.model)
    if average is not None:
        floats = {k: v for k, v in average.module.state_dict().items() if v.is_floating_point()}
        result.model.load_state_dict(result.model.state_dict() | floats)
    return result


def break_ties(job: Settings, start: Path, reference: Reference, losses: list[float]) -> Reference:
    """Flips one tie after another, for as long as that makes PyTorch agree for more steps."""
    while (agreeing := reference.steps_agreeing(losses)) < STEPS:
        suspects = sorted(tie for tie in reference.ties if tie.step <= agreeing)[:MOST_SUSPECTS]
        tries = (train_in_pytorch(job, start, [*reference.flipped, tie]) for tie in suspects)
        better = next((t for t in tries if t.steps_agreeing(losses) > agreeing), None)
        if better is None:
            break
        reference = better
    return reference


def losses_of(run: Path) -> list[float]:
    return [event["loss"] for event in read_events(run / "metrics.jsonl", "step")]


def compare(run: Path, reference: Reference) -> tuple[bool, str]:
    """Gives whether the run agrees with PyTorch, and the largest differences."""
    job = read_resolved(run)
    data = Data(job, "eval")
    loaded = Model(job["model"], data.take(slice(2))[0])
    loaded.load_state_dict(load_file(run / "model.safetensors"), strict=True)
    x, targets = data.take(slice(None))
    with torch.no_grad():
        output = torch.cat([loaded.eval()(chunk) for chunk in x.split(500)])
    eval_loss = read_events(run / "metrics.jsonl", "eval")[-1]["loss"]
    found = {
        "loss": max(abs(a - b) for a, b in zip(losses_of(run), reference.losses, strict=True)),
        "eval": abs(eval_loss - float(mean_loss(job["loss"], output, targets))),
    }
    if job["optimizer"]["type"] == "sgd":
        theirs = reference.model.state_dict()
        gaps = (ours - theirs[name] for name, ours in loaded.state_dict().items())
        found["weights"] = max(float(gap.abs().max()) for gap in gaps)
    figures = "  ".join(f"{what} {difference:.1e}" for what, difference in found.items())
    return all(difference <= TOLERANCE for difference in found.values()), figures


def check(program: str, name: str, job: Settings, counts: list[int], folder: Path) -> Iterator[str]:
    """Prints a line for each optimizer and rank count, and yields its verdict."""
    job_file, run, start = folder / "job.yaml", folder / "run", folder / "start.safetensors"
    own = {key: value for key, value in job.get("optimizer", {}).items() if key == "groups"}
    for optimizer, settings in OPTIMIZERS.items():
        job_file.write_text(yaml.safe_dump(job | {"optimizer": settings | own}))
        same_order = {"train.steps": STEPS, "data.shuffle": False}
        train(program, job_file, run, 1, same_order)  # For its job.yaml, which has the defaults.
        resolved = read_resolved(run)
        reference = train_in_pytorch(resolved, start, [])
        for ranks in counts:
            train(program, job_file, run, ranks, same_order | {"model.weights": str(start)})
            passed, figures = compare(run, reference)
            verdict = "ok"
            if not passed:
                other = break_ties(resolved, start, reference, losses_of(run))
                passed, after = compare(run, other)
                verdict = "tie" if passed else "FAIL"
                figures += (
                    f"; with ties flipped at steps {[t.step for t in other.flipped]}: {after}"
                )
            print(f"{verdict:5}{name:13}{optimizer:6}-n {ranks}  {figures}", flush=True)
            yield verdict


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev parity", description=__doc__)
    parser.add_argument("--lockstep", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, default=0, help="of the initial weights")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="run only these cases")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Using padding='same'")
    print(f"Largest differences from PyTorch {torch.__version__} in {STEPS} steps")
    verdicts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, job, counts in cases(folder):
            if arguments.only and name not in arguments.only:
                continue
            job["seed"] = arguments.seed
            verdicts.update(check(arguments.lockstep, name, job, counts, folder))
    print(
        f"{verdicts['ok']} within {TOLERANCE}, {verdicts['tie']} more once ReLU ties are broken"
        f" alike, {verdicts['FAIL']} failed"
    )
    return 1 if verdicts["FAIL"] else 0


if __name__ == "__main__":
    sys.exit(main())
