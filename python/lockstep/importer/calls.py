"""One call of an ATen op, as the functions that translate it see it, and the table of those."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx import Node

from lockstep.importer.graph import UNSUPPORTED, Builder, Operand, Shape, Unsupported, Value

Translation = TypeVar("Translation", bound=Callable[..., Any])

# By the op's name, without its overload. An op that works in place has its plain form's entry.
TRANSLATIONS: dict[str, Callable[..., Any]] = {}


def translates(*names: str) -> Callable[[Translation], Translation]:
    """Registers a function of a Call and of the op's positional arguments, with their defaults.

    Its result may have any shape with the right elements in the right order.
    """

    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names, translation))
        return translation

    return register


def name_of(target: Any) -> str:
    """Gives `add` for aten.add_.Tensor, and `or` for aten.__ior__.Tensor."""
    if not isinstance(target, torch._ops.OpOverload):
        return str(getattr(target, "__name__", target))
    namespace, name = target._schema.name.split("::")
    if name.startswith("__"):
        name = name.strip("_").removeprefix("i" if is_in_place(target) else "")
    name = name.removesuffix("_")
    return str(name if namespace == "aten" else f"{namespace}.{name}")


def is_in_place(target: Any) -> bool:
    arguments = target._schema.arguments if isinstance(target, torch._ops.OpOverload) else []
    return bool(arguments and arguments[0].alias_info and arguments[0].alias_info.is_write)


def arguments_of(target: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Gives all of an op's arguments by name, in its schema's order."""
    return {
        argument.name: args[i]
        if i < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(target._schema.arguments)
    }


def for_one_sample(number: Any) -> Any:
    """Evaluates a size, or a formula of sizes, for a batch of 1."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    if not number.node.has_hint():
        raise Unsupported("whose result or its size depends on the values in a tensor")
    formula = number.node.expr
    return number.node.pytype(formula.subs(dict.fromkeys(formula.free_symbols, 1)))


def shape_of(example: torch.Tensor) -> Shape:
    return tuple(for_one_sample(size) for size in example.shape)


def batch_axes(example: Any) -> list[int]:
    """Gives the axes whose sizes depend on the batch's."""
    sizes = example.shape if isinstance(example, torch.Tensor) else ()
    return [
        axis
        for axis, size in enumerate(sizes)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    ]


@dataclass
class Call:
    graph: Builder
    node: Node
    arguments: dict[str, Any]  # All of them, also those that are given only by keyword.
    counters: dict[Value, Value]  # Each batch norm's counter, by its running mean.
    is_decomposed: bool  # Whether the node's shapes no longer show where the batch is.

    @property
    def result(self) -> torch.Tensor:
        """Has the result's type and symbolic shape, but no elements."""
        example = self.node.meta["val"]
        return example[0] if isinstance(example, list | tuple) else example

    @property
    def shape(self) -> Shape:
        return shape_of(self.result)

    def example(self, index: int) -> Any:
        """Describes a positional argument in the same way."""
        argument = self.node.args[index]
        return argument.meta["val"] if isinstance(argument, Node) else argument

    def draws_for_each_sample(self) -> bool:
        if self.is_decomposed:
            raise Unsupported("which draws random numbers")
        return bool(batch_axes(self.result))

    def exact(self, x: Operand) -> Operand:
        """Keeps the result of arithmetic within its type. A whole number that float32 cannot hold
        becomes NaN, which stops the job."""
        if self.result.dtype == torch.bool:
            return self.graph.map("ne", x, 0)
        return x if self.result.is_floating_point() else self.graph.map("whole", x)

    def lacking(self, what: str) -> Value:
        """Stands for a further result of the op, which is refused only if something reads it."""
        return Value(UNSUPPORTED, (), attrs={"node": self.node, "why": f"for its {what}"})
