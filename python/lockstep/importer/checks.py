"""Refuses a model that its exported program does not describe, or that mixes samples."""

import random
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy
import torch
from torch.fx import Node

from lockstep.errors import Error
from lockstep.importer.calls import arguments_of, batch_axes, name_of, shape_of
from lockstep.importer.capture import Batch, Called, Capture, place_of
from lockstep.importer.draws import call_without_draws
from lockstep.importer.runner import Runner, differentiate

# The same kernels run on both sides, but a custom backward function may round in its own way.
_TOLERANCE = 1e-4
# A hook that clips gradients shows only when they are large.
_GRADIENT_SCALES = (1, 2**20, 1)


def _differs(ours: torch.Tensor, theirs: torch.Tensor, floor: float = 0) -> bool:
    if ours.shape != theirs.shape:
        return True
    gap = (ours.double() - theirs.double()).where(ours != theirs, 0).norm()
    return not gap <= _TOLERANCE * theirs.double().nan_to_num(0, 0, 0).norm() + floor


def check_hooks(model: torch.nn.Module) -> None:
    """A copy of the model has lost the hooks on its parameters, so no comparison shows them."""
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise Error(f"the parameter '{name}' has a gradient hook, which cannot be imported")


def _python_state(model: torch.nn.Module) -> dict[str, object]:
    state: dict[str, object] = {
        "the state of Python's `random`": random.getstate(),
        "the state of `numpy.random`": repr(numpy.random.get_state()[2:])
        + numpy.random.get_state()[1].tobytes().hex(),
    }
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, int | float):
                state[f"the attribute '{f'{path}.{name}'.lstrip('.')}'"] = repr(value)
    return state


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
        if _differs(ours.output, theirs.output):
            refuse("the output", "look for Python state, or for a branch on the batch's size")
        norms = [float(gradient.norm()) for gradient in theirs.gradients.values()]
        if not numpy.isfinite(norms).all():
            raise Error("the model's gradients for the examples hold NaN or infinity")
        for name in reversed(parameters):
            none = torch.zeros(())
            own, expected = ours.gradients.get(name, none), theirs.gradients.get(name, none)
            if _differs(own, expected, 1e-6 * max(norms, default=0)):
                refuse(
                    f"the gradient of '{name}'",
                    "look after it for a hook, or an autograd.Function with a backward of its own",
                )
        for name, buffer in eager.model.named_buffers():
            if name in runner.buffers and _differs(runner.buffers[name], buffer):
                refuse(f"the buffer '{name}'", "only batch norm may change the model's state")


def _mixers(capture: Capture) -> Iterator[Node]:
    """Finds the nodes that look as if they mix samples, by the shapes alone."""
    for node in capture.program.graph.nodes:
        if not isinstance(node.target, torch._ops.OpOverload) or not node.all_input_nodes:
            continue
        result = node.meta.get("val")
        result = result[0] if isinstance(result, list | tuple) and result else result
        axes = batch_axes(first := node.all_input_nodes[0].meta.get("val"))
        if not axes or not torch.is_tensor(result):
            continue
        given = arguments_of(node.target, node.args, node.kwargs)
        dims = given.get("dim", given.get("dims"))
        dims = dims if isinstance(dims, list | tuple) else [dims]
        is_along_batch = any(isinstance(dim, int) and dim % first.ndim in axes for dim in dims)
        only_arranges = name_of(node.target) in ("permute", "unsqueeze", "unflatten", "stack")
        if len(batch_axes(result)) != 1 or (is_along_batch and not only_arranges):
            yield node


def check_samples_are_apart(capture: Capture, model: torch.nn.Module, batch: Batch) -> None:
    """Two samples must give the same outputs without the others, given batch norm's statistics."""
    statistics: list[tuple[torch.Tensor, torch.Tensor]] = []

    def call(target: Any, args: Any, kwargs: Any) -> Any:
        if name_of(target) != "batch_norm" or not args[5]:
            return call_without_draws(target, args, kwargs)
        x, weight, bias, *_, eps, _ = args
        if records:
            statistics.append(torch.var_mean(x, [0, *range(2, x.ndim)], correction=0))
        variance, mean = statistics[-1] if records else statistics.pop(0)
        return torch.nn.functional.batch_norm(x, mean, variance, weight, bias, eps=eps)

    output = capture.program.graph.find_nodes(op="output")[0].args[0][-1].meta["val"]
    problem = None
    if batch_axes(output) != [0] or shape_of(output)[0] != 1:
        problem = "its output does not have one row for each sample"
    else:
        pair = torch.tensor([1, 0])
        with torch.no_grad():
            records = True
            whole = Runner(capture, model)(batch, call)
            records = False
            try:
                alone = Runner(capture, model)({name: x[pair] for name, x in batch.items()}, call)
            except (RuntimeError, IndexError):
                alone = torch.zeros(())
        # Kernels round differently at another batch size.
        if not whole.isnan().any() and _differs(
            alone, whole[pair], 1e-3 * float(whole.nan_to_num(0, 0, 0).std())
        ):
            problem = "a sample's output depends on the other samples, or on their number"
    if problem:
        node = next(_mixers(capture), None)
        where = f", first by {name_of(node.target)} {place_of(node)}" if node else ""
        raise Error(
            f"in {capture.mode}, the model mixes samples{where}: {problem}. Only batch norm may do "
            "that, as any other result would change with the number of ranks. If the model "
            "computes its own loss, return one for each sample"
        )
