"""Prepares the user's model and examples, and exports them with torch.export."""

import contextlib
import copy
import inspect
import linecache
import sys
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.fx.traceback
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from lockstep.errors import Error
from lockstep.importer.calls import batch_axes

Batch = dict[str, torch.Tensor]

_MOST_SAMPLES = 4
_LIBRARIES = (
    *(f"{Path(file).parent}/" for file in (torch.__file__, __file__)),
    contextlib.__file__,
)


class Called(torch.nn.Module):
    """Calls a model with a batch's tensors among its other arguments, and gives its one output."""

    def __init__(self, model: torch.nn.Module, example_inputs: Any) -> None:
        super().__init__()
        self.model = model
        by_name = isinstance(example_inputs, Mapping)
        values = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
        names = example_inputs if by_name else _names_of_arguments(model, len(values))
        self.arguments = dict(example_inputs if by_name else zip(names, values, strict=True))
        self.by_name = by_name
        self.names = [name for name, one in self.arguments.items() if torch.is_tensor(one)]
        for name, argument in self.arguments.items():
            if name not in self.names and not isinstance(argument, int | float | str | None):
                raise Error(
                    f"the example for '{name}' is a {type(argument).__name__}; give a tensor, "
                    "or wrap the model in one that takes tensors"
                )

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        arguments = self.arguments | dict(zip(self.names, tensors, strict=True))
        output = self.model(**arguments) if self.by_name else self.model(*arguments.values())
        output = getattr(output, "logits", output)
        if isinstance(output, Mapping):
            output = output.get("logits", list(output.values()))
        found = [leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf)]
        if len(found) != 1 or not found[0].is_floating_point():
            raise Error(
                f"the model gives {len(found)} tensors, and Lockstep needs one of floating-point "
                "numbers, or `logits`; wrap it in a module that returns the one for the loss"
            )
        return found[0]


def _names_of_arguments(model: torch.nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [named[i] if i < len(named) else f"input{i}" for i in range(count)]


def copy_of(model: torch.nn.Module) -> torch.nn.Module:
    """Gives a copy in float32 on the CPU. The user's model is never run or changed."""
    if isinstance(model, torch.jit.ScriptModule):
        raise Error("the model is TorchScript; give the torch.nn.Module that it was made from")
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise Error("the model has lazy parameters; call it once first")
    # deepcopy refuses the results of computations, which weight_norm keeps as attributes.
    computed = {
        id(tensor): tensor.detach().clone()
        for module in model.modules()
        for tensor in vars(module).values()
        if torch.is_tensor(tensor) and not tensor.is_leaf
    }
    return copy.deepcopy(model, computed).to("cpu").float()


def make_batches(called: Called) -> list[Batch]:
    """Gives two batches of one size and a larger one, all made from the examples."""
    examples = {name: called.arguments[name].detach().cpu() for name in called.names}
    sizes = {len(example) if example.ndim else 0 for example in examples.values()}
    if len(sizes) != 1 or 0 in sizes or any(e.numel() == 0 for e in examples.values()):
        shapes = ", ".join(f"{name} is {list(e.shape)}" for name, e in examples.items())
        raise Error(
            "the examples must be tensors whose first axis is the batch, with the same number of "
            f"samples in each, but {shapes or 'there is no tensor'}"
        )
    given = sizes.pop()
    count = min(max(given, 2), _MOST_SAMPLES)
    if not any(e.is_floating_point() or (e[:count] != e[0]).any() for e in examples.values()):
        raise Error("the examples must have at least two different samples")
    generator = torch.Generator().manual_seed(0)

    def pick(example: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
        picked = example[samples % given]
        if not picked.is_floating_point():
            return picked
        are_distinct_wholes = torch.equal(picked, picked.round()) and (picked != picked[0]).any()
        if are_distinct_wholes or not picked.isfinite().all():
            return picked.float()  # These may be masks or ids.
        # Scaling makes all samples differ, and keeps each number's sign and bounds.
        scale = 1 - torch.rand(picked.shape, generator=generator) / 2
        return (picked.float() if picked.any() else 1) * scale

    choices = [torch.arange(count), torch.arange(count) + 1, torch.arange(count + 1)]
    return [{name: pick(e, samples) for name, e in examples.items()} for samples in choices]


@dataclass
class Capture:
    program: torch.export.ExportedProgram
    training: bool

    @property
    def mode(self) -> str:
        return "train mode" if self.training else "eval mode"

    @property
    def state(self) -> dict[str, torch.Tensor]:
        return {**self.program.state_dict, **self.program.constants}

    @staticmethod
    def name_in_model(name: str) -> str:
        return name.removeprefix("model.")


class _NotingLines(torch.overrides.TorchFunctionMode):
    """Gives each node the user's line. torch.export itself notes only lines of a `forward`."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        frames = traceback.walk_stack(sys._getframe())
        torch.fx.traceback.set_stack_trace(
            [_users_line((frame.f_code.co_filename, line) for frame, line in frames)]
        )
        return function(*args, **kwargs or {})


def _advice(error: Exception) -> str:
    if "data-dependent" in str(error):
        return (
            "; Python must not branch on a tensor's values. PyTorch itself does for a causal mask "
            "without is_causal=True, and for batch norm with momentum=None"
        )
    return "; use detach() in place of .data" if "fake tensor" in str(error) else ""


def export(called: Called, batch: Batch, training: bool, is_dynamic: bool = True) -> Capture:
    tensors = tuple(tensor.clone() for tensor in batch.values())
    dynamic = (tuple({0: torch.export.Dim.AUTO} for _ in tensors),) if is_dynamic else None
    try:
        with torch.fx.traceback.preserve_node_meta(), _NotingLines():
            program = torch.export.export(called, tensors, dynamic_shapes=dynamic, strict=False)
    except Error:
        raise
    except Exception as error:  # PyTorch raises many kinds.
        raise Error(
            f"torch.export cannot follow the model: {describe(error)}{_advice(error)}"
        ) from error
    names = program.graph_signature.user_inputs
    for node in program.graph.find_nodes(op="placeholder"):
        if is_dynamic and node.name in names and not batch_axes(node.meta["val"]):
            raise Error(
                "the model works for only one batch size; look for a Python loop over the batch, "
                "or for a size that is written as a number"
            )
    return Capture(program, training)


def _users_line(frames: Iterable[tuple[str, int]]) -> str:
    """Describes the first of the frames that is neither PyTorch's, nor Python's, nor ours."""
    for file, line in frames:
        if not file.startswith(_LIBRARIES):
            code = linecache.getline(file, line).strip()
            return f"at {file}:{line}" + (f" ({code})" if code else "")
    return ""


def describe(error: BaseException) -> str:
    """Gives the first line of an exception, and the last of the user's lines that led to it."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    place = _users_line((frame.f_code.co_filename, line) for frame, line in frames)
    return str(error).strip().partition("\n")[0] + (f", {place}" if place else "")


def module_of(node: Node) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return str(stack[-1][0].partition(".")[2]) if stack else ""


def place_of(node: Node) -> str:
    module, line = module_of(node), node.meta.get("stack_trace") or ""
    return ", ".join([f"in '{module}'"] * bool(module) + [line] * line.startswith("at "))
