"""Refuses a model that its exported program does not describe."""

import random
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import numpy
import torch

from lockstep.errors import Error
from lockstep.importer.capture import Batch, Called, Capture, export
from lockstep.importer.runner import Runner, differentiate, differs

_BATCH_SIZES = [*range(2, 130), *(2**power + more for power in range(8, 15) for more in (0, 1))]
# A hook that clips gradients shows only when they are large.
_GRADIENT_SCALES = (1, 2**20, 1)


def check_hooks(model: torch.nn.Module) -> None:
    """A copy of the model has lost the hooks on its parameters, so no comparison shows them."""
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise Error(f"the parameter '{name}' has a gradient hook, which cannot be imported")


def stir(model: torch.nn.Module) -> None:
    """Moves the parameters that start as constants, since a gate at 0 hides what it follows."""
    generator = torch.Generator().manual_seed(0)
    for data in (parameter.detach() for parameter in model.parameters()):
        if data.is_floating_point() and data.numel() > 0 and data.min() == data.max():
            data += (0.5 + torch.rand(data.shape, generator=generator)) / 10


def _state_of(value: Any) -> str | None:
    if isinstance(value, random.Random):
        return repr(value.getstate())
    if isinstance(value, numpy.random.RandomState):
        _, keys, *places = value.get_state()
        return f"{keys.tobytes().hex()}{places}"
    if isinstance(value, numpy.random.Generator):
        return repr(value.bit_generator.state)
    return repr(value) if isinstance(value, int | float) else None


def _python_state(model: torch.nn.Module) -> dict[str, object]:
    state: dict[str, object] = {
        "the state of Python's `random`": random.getstate(),
        "the state of `numpy.random`": _state_of(numpy.random.mtrand._rand),
    }
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            full_name = f"{path}.{name}".lstrip(".")
            state[f"the attribute '{full_name}'"] = _state_of(value)
    return state


def check_suits_any_batch(capture: Capture, fresh: Callable[[], Called], batch: Batch) -> None:
    """torch.export notes each condition on the batch's size that Python or PyTorch has asked about.
    Where one fails, a second export must give the same ops."""
    example = capture.program.graph.find_nodes(op="placeholder")[-1].meta["val"]
    conditions = {guard.expr for guard in example.shape[0].node.shape_env.guards}

    def first_failure(condition: Any) -> int | None:
        symbols = condition.free_symbols
        return next(
            (n for n in _BATCH_SIZES if not condition.subs(dict.fromkeys(symbols, n))), None
        )

    @cache
    def ops_for(size: int) -> list[Any]:
        resized = {name: x[torch.arange(size) % len(x)] for name, x in batch.items()}
        nodes = export(fresh(), resized, capture.training, is_dynamic=False).program.graph.nodes
        return [
            n.target for n in nodes if n.op != "placeholder" and torch.is_tensor(n.meta.get("val"))
        ]

    small = len(next(iter(batch.values())))
    for size in sorted(set(filter(None, map(first_failure, conditions)))):
        if ops_for(size) != ops_for(small):
            raise Error(
                f"in {capture.mode}, the model runs other ops for a batch of {size} than for a "
                "small one; remove what depends on the batch's size. For batch norm in groups, set "
                "the job's train.micro_batch_size"
            )


def check_matches_eager(capture: Capture, eager: Called, batches: list[Batch]) -> None:
    """Calls both with the same seed on each batch. `eager` must not have been called before."""

    def refuse(what: str, cause: str) -> NoReturn:
        raise Error(
            f"in {capture.mode}, {what} of the exported model differs from the model's own, so it "
            f"would train wrongly; {cause}"
        )

    runner = Runner(capture, eager.model)
    parameters = dict(eager.model.named_parameters())
    state: dict[str, object] = {}
    for call, (batch, scale) in enumerate(zip(batches, _GRADIENT_SCALES, strict=True)):
        with torch.set_grad_enabled(capture.training):
            torch.manual_seed(call)
            output = eager(*(tensor.clone() for tensor in batch.values()))
            theirs = differentiate(output, parameters, scale)
            torch.manual_seed(call)
            ours = differentiate(runner(batch), runner.parameters, scale)
        before, state = state, _python_state(eager.model)
        for name, value in before.items():
            if state.get(name) != value:
                raise Error(
                    f"in {capture.mode}, each call of the model changes {name}, which an exported "
                    "model cannot do; draw with torch.rand, and keep no count of calls"
                )
        if theirs.output.isnan().any():
            raise Error(f"in {capture.mode}, the model's output for the examples holds NaN")
        if differs(ours.output, theirs.output):
            refuse("the output", "look for Python state, or for a branch on the batch's size")
        norms = [float(gradient.norm()) for gradient in theirs.gradients.values()]
        if not numpy.isfinite(norms).all():
            raise Error("the model's gradients for the examples hold NaN or infinity")
        for name in reversed(parameters):
            none = torch.zeros(())
            own, expected = ours.gradients.get(name, none), theirs.gradients.get(name, none)
            if differs(own, expected, 1e-6 * max(norms, default=0)):
                refuse(
                    f"the gradient of '{name}'",
                    "look after it for a hook, or an autograd.Function with a backward of its own",
                )
        for name, buffer in eager.model.named_buffers():
            if name in runner.buffers and differs(runner.buffers[name], buffer):
                refuse(f"the buffer '{name}'", "only batch norm may change the model's state")
