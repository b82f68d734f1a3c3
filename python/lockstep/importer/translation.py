"""Walks an exported program, and builds the nodes that it has for a batch of one sample.

What depends on neither inputs nor weights is computed here. An op with no translation of its own is
replaced by PyTorch's decomposition of it. An op that works in place gives the tensor that owns the
memory a new value, from which that tensor's views are derived again.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from lockstep.importer import draws, elementwise, images, indexing, norms, products  # noqa: F401
from lockstep.importer.calls import (
    TRANSLATIONS,
    Call,
    arguments_of,
    for_one_sample,
    is_in_place,
    name_of,
    shape_of,
)
from lockstep.importer.capture import Capture, module_of
from lockstep.importer.graph import UNSUPPORTED, Builder, MixesSamples, Operand, Unsupported, Value
from lockstep.importer.leaves import Leaves
from lockstep.importer.mixing import mixes_samples

_BLOCKS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def _memory_of(node: Node) -> int | None:
    example = node.meta.get("val")
    return example.untyped_storage()._cdata if isinstance(example, torch.Tensor) else None


def _shares_memory(node: Node, base: Node) -> bool:
    is_copy = name_of(node.target) == "lift_fresh_copy"  # Its example is not.
    return not is_copy and _memory_of(node) is not None and _memory_of(node) == _memory_of(base)


def _only_changes_view(node: Node) -> bool:
    target: Any = node.target
    return torch.Tag.inplace_view in target.tags


def _values_in(operands: Any) -> list[Value]:
    return [leaf for leaf in tree_leaves(operands) if isinstance(leaf, Value)]


class Translator:
    def __init__(self, capture: Capture, leaves: Leaves) -> None:
        self.graph = Builder()
        self._capture = capture
        self._leaves = leaves
        self._results: dict[Node, Any] = {}
        self._same: dict[Node, Node] = {}  # Nodes that are only another name for an earlier one.
        self._bases: dict[Node, Node] = {}  # What each view was taken of.
        self._views: dict[Node, list[Node]] = {}
        self._state: dict[Node, str] = {}  # The placeholders of parameters and buffers.
        self._decomposed: list[Node] = []  # The nodes whose decompositions are being walked.
        self.effects: list[Value] = []  # Refusals that hold even if the output needs nothing.

    def translate(self) -> Value:
        """Gives the model's output."""
        program = self._capture.program
        placeholders = program.graph.find_nodes(op="placeholder")
        inputs = iter(self._leaves.inputs)
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                self._results[node] = next(inputs)
                continue
            name = self._state[node] = self._capture.name_in_model(spec.target)
            self._results[node] = self._leaves.by_name.get(name, self._capture.state[spec.target])
        return self.graph.value(self._read(self._walk(program.graph)[-1]))

    def _walk(self, graph: Graph) -> Sequence[Any]:
        for node in graph.nodes:
            if node.op == "get_attr":
                self._results[node] = operator.attrgetter(node.target)(graph.owning_module)
            elif node.op == "call_function":
                self._visit(node)
        return list(tree_leaves(graph.find_nodes(op="output")[0].args[0]))

    def _visit(self, node: Node) -> None:
        if name_of(node.target) in _BLOCKS:
            self._results[node] = self._walk_block(node)
        elif is_in_place(node.target) and not _only_changes_view(node):
            written: Any = node.args[0]
            self._write(written, self._compute(node), node)
            self._same[node] = written
        elif node.meta.get("val") is not None:  # Assertions have no result.
            self._results[node] = self._compute(node)
            base = node.args[0] if node.args else None
            if isinstance(base, Node) and node.target is operator.getitem:
                self._views.setdefault(base, []).append(node)
                base = base.args[0]
            if isinstance(base, Node) and _shares_memory(node, base):
                self._bases[node] = self._resolved(base)
                first: Any = node.args[0]
                self._views.setdefault(self._bases[node], []).append(
                    first if node.target is operator.getitem else node
                )

    def _walk_block(self, node: Node) -> list[Any]:
        """A block under no_grad or autocast is a graph of its own, after the block's settings."""
        at = [isinstance(argument, Node) for argument in node.args].index(True)
        block = self._read(node.args[at]).graph
        given: Any = node.args[at + 1 :]
        self._same.update(zip(block.find_nodes(op="placeholder"), given, strict=True))
        is_autocast, outer = name_of(node.target) == "wrap_with_autocast", self.graph.keeps_float32
        if is_autocast:
            self.graph.keeps_float32 = not node.args[2]
        results = [self._read(output) for output in self._walk(block)]
        self.graph.keeps_float32 = outer
        if is_autocast or node.args[0]:
            return results
        return [self.graph.map("detach", x) if isinstance(x, Value) else x for x in results]

    def _resolved(self, node: Node) -> Node:
        while node in self._same:
            node = self._same[node]
        return node

    def _read(self, argument: Any) -> Any:
        def read(node: Node) -> Any:
            node = self._resolved(node)
            if node not in self._results:
                self._results[node] = self._compute(node)
            return self._results[node]

        return map_arg(argument, read)

    def _write(self, node: Node, new: Operand, writer: Node) -> None:
        node = self._resolved(node)
        if node in self._bases:
            self._write(self._bases[node], self._base_with(node, new), writer)
            self._results[node] = new
        elif node not in self._state:
            self._forget_views(node)
            self._results[node] = new
        elif self._results[node] not in set(self._leaves.counters.values()):
            why = f"on '{self._state[node]}', as only batch norm may change the model's state"
            self.effects.append(self._refuse(writer, why, ()))

    def _base_with(self, view: Node, new: Operand) -> Operand:
        """Gives what the view was taken of, with `new` in the view's place."""
        old = self._read(self._bases[view])
        if _values_in(new) and TRANSLATIONS.get(name_of(view.target)) is indexing.permute:
            axes = indexing.permuted_axes(view.target, old.ndim, self._read(view.args[1:]))
            return self.graph.permute(new, [axes.index(axis) for axis in range(old.ndim)])
        places = self._replay(view, torch.arange(old.numel()).reshape(old.shape))
        if _values_in([old, new]):
            return self.graph.put(old, places, new)
        return old.flatten().index_put([places.flatten()], new.flatten()).reshape(old.shape)

    def _forget_views(self, node: Node) -> None:
        for view in self._views.get(node, []):
            if self._results.pop(view, None) is not None:
                self._forget_views(view)

    def _replay(self, view: Node, base: torch.Tensor) -> torch.Tensor:
        """Takes the same view of another tensor."""
        source: Any = view.args[0] if view.target is operator.getitem else view
        shape = shape_of(view.meta["val"])
        if TRANSLATIONS.get(name_of(source.target)) in (indexing.same_elements, elementwise.to):
            return base.reshape(shape)
        taken = source.target(base, *self._read(source.args[1:]), **self._read(source.kwargs))
        return (taken if source is view else taken[view.args[1]]).reshape(shape)

    def _compute(self, node: Node) -> Any:
        example = node.meta["val"]
        args, kwargs = self._read(node.args), self._read(node.kwargs)
        if node.target is operator.getitem:
            return args[0][args[1]]
        self.graph.module = module_of(self._decomposed[0] if self._decomposed else node)
        try:
            if not isinstance(example, torch.Tensor | list | tuple):
                return for_one_sample(example)
            shapes = [shape_of(one) for one in tree_leaves(example) if one is not None]
            return self._shaped(self._apply(node, args, kwargs), shapes, example)
        except (Unsupported, RuntimeError, LookupError) as error:
            refusal = self._refuse(node, str(error).partition("\n")[0], _values_in([args, kwargs]))
            refusal.attrs["mixes"] = isinstance(error, MixesSamples)
            return self._stand_in(refusal, example)

    def _apply(self, node: Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        name = name_of(target)
        if not isinstance(target, torch._ops.OpOverload):
            raise Unsupported
        is_empty = "empty" in name  # PyTorch would give what the memory happens to hold.
        operands = _values_in([args, kwargs])
        if not (operands or draws.is_random(target) or is_empty):
            if is_in_place(target):
                args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
            return target(*args, **kwargs)
        if getattr(node.meta["val"], "dtype", None) in (torch.float16, torch.bfloat16):
            raise Unsupported("in 16 bits, which the job's train.precision chooses")
        if any(operand.batched for operand in operands) and mixes_samples(node):
            raise MixesSamples
        if name not in TRANSLATIONS:
            return self._decompose(node, args, kwargs)
        arguments = arguments_of(target, args, kwargs)
        if "out" in arguments:
            raise Unsupported("with out=")
        call = Call(self.graph, node, arguments, self._leaves.counters, bool(self._decomposed))
        positional = [a.name for a in target._schema.arguments if not a.kwarg_only]
        return TRANSLATIONS[name](call, *(arguments[key] for key in positional))

    def _decompose(self, node: Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if draws.is_random(target) or any(outer.target is target for outer in self._decomposed):
            raise Unsupported
        if is_in_place(target):
            packet = getattr(torch.ops.aten, name_of(target), None)
            target = getattr(packet, target._overloadname, None)
            if target is None:
                raise Unsupported
        tensors = [n for n in node.all_input_nodes if isinstance(n.meta.get("val"), torch.Tensor)]

        def decomposition(*examples: torch.Tensor) -> Any:
            given = dict(zip(tensors, examples, strict=True))
            args, kwargs = map_arg(
                (node.args, node.kwargs), lambda n: given[n] if n in given else self._read(n)
            )
            is_composite = target.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
            function = target if is_composite else decomposition_table.get(target, target)
            return tree_leaves(function(*args, **kwargs))

        examples = [
            torch.zeros(shape_of(n.meta["val"]), dtype=n.meta["val"].dtype) for n in tensors
        ]
        try:
            graph = make_fx(decomposition, tracing_mode="fake")(*examples).graph
        except Exception as error:  # PyTorch raises many kinds.
            raise Unsupported from error
        for placeholder, tensor in zip(graph.find_nodes(op="placeholder"), tensors, strict=True):
            self._results[placeholder] = self._read(tensor)
        self._decomposed.append(node)
        results = self._read(self._walk(graph))
        self._decomposed.pop()
        return results if isinstance(node.meta["val"], list | tuple) else results[0]

    def _shaped(self, result: Any, shapes: Sequence[Sequence[int]], example: Any) -> Any:
        def shaped(one: Operand, shape: Sequence[int]) -> Operand:
            if isinstance(one, Value) and one.op == UNSUPPORTED:
                return Value(UNSUPPORTED, tuple(shape), one.inputs, one.attrs)
            if one.numel() != torch.Size(shape).numel():
                raise Unsupported("in this form")
            return self.graph.reshape(one, shape) if isinstance(one, Value) else one.reshape(shape)

        if isinstance(example, torch.Tensor):
            return shaped(result, shapes[0])
        return [shaped(one, shape) for one, shape in zip(result, shapes, strict=True)]

    def _refuse(self, node: Node, why: str, operands: Sequence[Value]) -> Value:
        if self._decomposed:
            node, why = self._decomposed[0], ""
        return Value(UNSUPPORTED, (), tuple(operands), {"node": node, "why": why})

    def _stand_in(self, refusal: Value, example: Any) -> Any:
        """Lets the walk go on, so that it finds all that cannot be imported."""
        if isinstance(example, list | tuple):
            return [self._stand_in(refusal, one) for one in example]
        try:
            shape = shape_of(example) if isinstance(example, torch.Tensor) else ()
        except Unsupported:
            shape = (1,) * example.ndim
        batched = any(operand.batched for operand in refusal.inputs)
        return Value(UNSUPPORTED, shape, refusal.inputs, refusal.attrs, batched=batched)
