"""Computes the reference batch, as core/infer/reference_batch.cc reads it."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lockstep.importer.capture import Batch, Capture
from lockstep.importer.draws import call_without_draws
from lockstep.importer.runner import Results, Runner, differentiate

# Lockstep may differ by a share of a result's norm, and by some times what a nudge of the weights
# does to it. A gradient's share is larger, as one ReLU that rounds to the other side moves it.
_OUTPUT_SHARE = 1e-4
_GRADIENT_SHARE = 1e-2
_NUDGE = 2**-21
_NUDGES = 10


def _sketch(tensor: torch.Tensor) -> torch.Tensor:
    sums, period = 31, 65521
    mixed = torch.arange(period) * 40503 % period
    signs = 1.0 - 2 * (mixed * mixed % period % 2)
    total = torch.zeros(sums, dtype=torch.float64)
    for piece in tensor.flatten().split(sums * period):
        signed = piece.double() * signs.repeat(-(-len(piece) // period))[: len(piece)]
        total += torch.nn.functional.pad(signed, (0, -len(piece) % sums)).reshape(-1, sums).sum(0)
    return total.float()


def _run(capture: Capture, model: torch.nn.Module, batch: Batch, noise: float) -> Results:
    runner = Runner(capture, model, noise)
    # The fused kernel gives wrong gradients for a query whose mask is all the lowest number.
    with torch.set_grad_enabled(capture.training), sdpa_kernel(SDPBackend.MATH):
        return differentiate(runner(batch, call_without_draws), runner.parameters)


def make_reference(
    captures: list[Capture], model: torch.nn.Module, batch: Batch
) -> dict[str, torch.Tensor]:
    tensors = {f"input.{name}": tensor for name, tensor in batch.items()}

    def add(name: str, value: torch.Tensor, tolerance: torch.Tensor) -> None:
        tensors[name], tensors[f"tolerance.{name}"] = value, tolerance

    for capture in captures:
        exact, nudged = (_run(capture, model, batch, noise) for noise in (0, _NUDGE))
        add(
            "training" if capture.training else "evaluation",
            exact.output,
            _OUTPUT_SHARE * exact.output.norm() + _NUDGES * (exact.output - nudged.output).norm(),
        )
        if not capture.training:
            continue
        tensors["output_gradient"] = exact.upstream
        # A gradient that should be 0, such as that of a bias before a norm, is all rounding.
        floor = 1e-6 * max((float(one.norm()) for one in exact.gradients.values()), default=0)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                none = torch.zeros(1)
                gradient = exact.gradients.get(name, none)
                gap = (gradient - nudged.gradients.get(name, none)).norm()
                tolerance = _GRADIENT_SHARE * gradient.norm() + _NUDGES * gap + floor
                add(f"gradient.{name}", _sketch(gradient), tolerance)
    return {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
