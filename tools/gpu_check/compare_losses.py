"""Trains a model of real size from the same weights in Lockstep and in PyTorch, and compares them.

The reference is PyTorch in float32. Each limit is a floor plus a multiple of the error that PyTorch
itself makes under autocast, so that it follows how much the model magnifies rounding.
"""

import copy
import sys
from dataclasses import dataclass, replace

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from jobs import COMPARED
from part import SKIPPED, Part, Training, report
from runs import Settings
from torch_families import build_model, load_weights, weights_of
from torch_job import Data, descend, make_optimizer, mean_loss

STEPS, BATCHES = 6, 2
LEAST_FALL = 0.1  # A loss that hardly moves would hide a wrong gradient.
# By Lockstep's precision, the multiple of autocast's error and the share of FLOORS.
ALLOWANCES = {"bf16": (2.0, 1.0), "fp32": (0.5, 0.1)}
FLOORS = {"loss": 1e-2, "first gradient's norm": 1e-2, "update": 5e-2}


@dataclass(frozen=True)
class Outcome:
    losses: list[float]
    first_norm: float
    updates: dict[str, Tensor]  # What training added to each parameter.

    def errors(self, exact: "Outcome") -> dict[tuple[str, str], float]:
        """By a key of FLOORS, and the tensor if there is one. Only the loss's is absolute."""
        losses = torch.tensor([self.losses, exact.losses], dtype=torch.float64)
        return {
            ("loss", ""): (losses[0] - losses[1]).abs().max().item(),
            ("first gradient's norm", ""): abs(self.first_norm / exact.first_norm - 1),
        } | {
            ("update", name): (torch.dist(self.updates[name], update) / update.norm()).item()
            for name, update in exact.updates.items()
        }


def updates_of(trained: nn.Module, start: nn.Module) -> dict[str, Tensor]:
    pairs = zip(trained.named_parameters(), start.parameters(), strict=True)
    return {name: (after - before).detach() for (name, after), before in pairs}


def train_in_pytorch(part: Part, job: Settings, start: nn.Module, autocasts: bool) -> Outcome:
    model, sizes = copy.deepcopy(start), part.job
    optimizer, data = make_optimizer(job["optimizer"], model), Data(job, "train")
    losses, norms = [], []
    for step in range(STEPS):
        first, total = step % BATCHES * sizes.batch, 0.0
        for offset in range(first, first + sizes.batch, sizes.micro_batch):
            x, y = (t.to(part.device) for t in data.take(slice(offset, offset + sizes.micro_batch)))
            with torch.autocast(part.device, torch.bfloat16, enabled=autocasts):
                logits = model(x)
            loss = mean_loss(job["loss"], logits.float(), y) * sizes.micro_batch / sizes.batch
            loss.backward()
            total += loss.item()
        losses.append(total)
        norms.append(torch.stack([p.grad.norm() for p in model.parameters()]).norm().item())
        descend(job, step + 1, model, optimizer)
    return Outcome(losses, norms[0], updates_of(model, start))


def start_lockstep(part: Part, data: Settings, precision: str) -> Training:
    settings = replace(part.job, precision=precision).settings(data)
    settings["model"]["weights"] = str(part.scratch / "start.safetensors")
    settings["data"]["shuffle"] = False
    settings["train"]["steps"] = STEPS
    return Training(part, precision, settings)


def outcome_of(training: Training, start: nn.Module) -> Outcome:
    trained = copy.deepcopy(start)
    load_weights(trained, load_file(training.finish()))
    steps = training.events("step")
    return Outcome([s["loss"] for s in steps], steps[0]["grad_norm"], updates_of(trained, start))


def judge(precision: str, ours: Outcome, autocast: Outcome, exact: Outcome) -> bool:
    """Reports the error of each kind that is nearest to its limit."""
    multiple, share = ALLOWANCES[precision]
    errors = ours.errors(exact)
    limits = {k: share * FLOORS[k[0]] + multiple * e for k, e in autocast.errors(exact).items()}
    print(precision, ours.losses)
    for key, error in errors.items():
        print(precision, *key, f"{error:.2e}, limit {limits[key]:.2e}")
    broken = [key for key in errors if not errors[key] <= limits[key]]
    texts = []
    for kind in FLOORS:
        keys = [key for key in broken if key[0] == kind] or [k for k in errors if k[0] == kind]
        key = max(keys, key=lambda k: errors[k] / limits[k])
        relation = "OVER" if key in broken else "<"
        texts.append(f"{' '.join(key).strip()} {errors[key]:.1e} {relation} {limits[key]:.1e}")
    report(f"{precision}: " + "; ".join(texts))
    return not broken


def main() -> int:
    part = Part(__doc__, COMPARED, "-losses")
    if part.device == "cuda" and not torch.cuda.is_available():
        report(f"PyTorch {torch.__version__} finds no GPU")
        return SKIPPED
    data = part.job.write_data(part.scratch, BATCHES)
    job = part.resolve(data)
    torch.manual_seed(job["seed"])
    torch.set_num_threads(2)  # Other rows run meanwhile.
    torch.backends.cudnn.allow_tf32 = False
    example = Data(job, "train").take(slice(2))[0]
    with torch.device(part.device):
        start = build_model(job["model"], example)
    for name, parameter in start.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(parameter, 0.2)  # At 1, rounding would swamp a ResNet's gradient.
    save_file(weights_of(start), part.scratch / "start.safetensors")

    exact, autocast = (train_in_pytorch(part, job, start, on) for on in (False, True))
    torch.cuda.empty_cache()
    print("PyTorch", exact.losses, "and under autocast", autocast.losses)
    fall = exact.losses[0] - exact.losses[-1]
    report(f"errors in {STEPS} steps, in which PyTorch's float32 loss falls by {fall:.2f}")
    passed = part.is_tiny or fall >= LEAST_FALL
    trainings = {precision: start_lockstep(part, data, precision) for precision in ALLOWANCES}
    for precision, training in trainings.items():
        passed &= judge(precision, outcome_of(training, start), autocast, exact)
        passed &= training.report_incidents()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
