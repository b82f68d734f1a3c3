"""Decorators that fit our classes to the ways in which PyTorch calls them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor

Class = TypeVar("Class", bound=type)

# Scripts may call these with single tensors, and with a root or an operation in place of options.
_OVERLOADED = {
    "allgather",
    "allreduce",
    "barrier",
    "broadcast",
    "gather",
    "reduce",
    "reduce_scatter",
    "scatter",
}


def _awaited(argument: Any) -> Any:
    if type(argument) is list:
        return [*map(_awaited, argument)]
    return argument.wait() if type(argument) is AsyncCollectiveTensor else argument


def _in_full_form(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(group: Any, *arguments: Any, **keywords: Any) -> Any:
        last = keywords.get("opts", arguments[-1] if arguments else None)
        if name in _OVERLOADED and not type(last).__name__.endswith("Options"):
            # PyTorch fills in the options, and calls again.
            return getattr(dist.ProcessGroup, name)(group, *arguments, **keywords)
        return method(group, *map(_awaited, arguments), **keywords)

    return call


def takes_short_forms(kind: Class) -> Class:
    """The methods that give a Work then get only plain tensors, in lists and with options."""
    for name, method in [*vars(kind).items()]:
        if inspect.isfunction(method) and "opts" in inspect.signature(method).parameters:
            setattr(kind, name, _in_full_form(name, method))
    return kind


def untraced(kind: Class) -> Class:
    """Keeps torch.compile out of the methods, which DDP calls in the middle of a forward pass."""
    for name, method in [*vars(kind).items()]:
        if inspect.isfunction(method) and not method.__name__.startswith("_"):
            setattr(kind, name, torch.compiler.disable(method))
    return kind
