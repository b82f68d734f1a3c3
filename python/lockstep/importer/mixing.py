"""Refuses a model that mixes samples, whose results would change with the number of ranks.

The shapes show most ops that do, also where the examples would hide the effect. Computing two
samples with and without the others shows the rest.
"""

from typing import Any

import torch
from torch.fx import Node

from lockstep.errors import Error
from lockstep.importer.calls import arguments_of, batch_axes, name_of, shape_of
from lockstep.importer.capture import Batch, Capture, place_of
from lockstep.importer.draws import call_without_draws, is_random
from lockstep.importer.runner import Runner, differs

_ALONG_AXES = {"roll", "flip", "cumsum", "softmax", "_softmax", "log_softmax", "_log_softmax"}


def mixes_samples(node: Node) -> bool:
    """Judges an op whose operands depend on the model's inputs."""
    name, result = name_of(node.target), node.meta["val"]
    result = result[0] if isinstance(result, list | tuple) else result
    first = node.all_input_nodes[0].meta.get("val")
    if len(batch_axes(result)) > 1:
        return True
    if not batch_axes(first) or name.startswith("new_"):
        return False
    given = arguments_of(node.target, node.args, node.kwargs)
    if name == "scaled_dot_product_attention":
        keys = given["key"].meta["val"]
        return keys.ndim - 2 in batch_axes(keys)
    if name in _ALONG_AXES:
        dims = given["dims"] or range(first.ndim) if "dims" in given else [given["dim"]]
        return any(dim % first.ndim in batch_axes(first) for dim in dims)
    return not batch_axes(result)


def refusal_for_mixing(capture: Capture, evidence: str) -> Error:
    return Error(
        f"in {capture.mode}, the model mixes samples: {evidence}. Only batch norm may do that, as "
        "any other result would change with the number of ranks. Check any batch_first, and if "
        "the model computes its own loss, return one for each sample"
    )


def describe_mixer(node: Node) -> str:
    return f"{name_of(node.target)} works across the batch, {place_of(node)}"


def check_output_has_rows(capture: Capture) -> None:
    output = capture.program.graph.find_nodes(op="output")[0].args[0][-1].meta["val"]
    if batch_axes(output) != [0] or shape_of(output)[0] != 1:
        raise refusal_for_mixing(capture, "its output does not have one row for each sample")


def check_samples_are_apart(capture: Capture, model: torch.nn.Module, batch: Batch) -> None:
    """Random draws all give nearly 0 and then nearly 1, which takes both sides of any choice."""
    draws = any(is_random(node.target) for node in capture.program.graph.nodes)
    for stand_in in (0.001, 0.999) if draws else (0.0,):
        if not _are_apart(capture, model, batch, stand_in):
            evidence = "a sample's output depends on the other samples, or on their number"
            raise refusal_for_mixing(capture, evidence)


@torch.no_grad()  # type: ignore[untyped-decorator]
def _are_apart(capture: Capture, model: torch.nn.Module, batch: Batch, stand_in: float) -> bool:
    """Batch norm takes the statistics of the whole batch both times."""
    statistics: list[tuple[torch.Tensor, torch.Tensor]] = []

    def call(target: Any, args: Any, kwargs: Any) -> Any:
        if name_of(target) != "batch_norm" or not args[5]:
            return call_without_draws(target, args, kwargs, stand_in)
        x, weight, bias, *_, eps, _ = args
        if records:
            statistics.append(torch.var_mean(x, [0, *range(2, x.ndim)], correction=0))
        variance, mean = statistics[-1] if records else statistics.pop(0)
        return torch.nn.functional.batch_norm(x, mean, variance, weight, bias, eps=eps)

    records = True
    whole = Runner(capture, model)(batch, call)
    records = False
    pair = torch.tensor([1, 0])
    try:
        alone = Runner(capture, model)({name: x[pair] for name, x in batch.items()}, call)
    except (RuntimeError, IndexError):
        return False
    # Kernels round differently at another batch size.
    rounding = 1e-3 * float(whole.nan_to_num(0, 0, 0).std())
    return bool(whole.isnan().any()) or not differs(alone, whole[pair], rounding)
