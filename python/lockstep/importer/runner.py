"""Runs an exported program in PyTorch, on a copy of its state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from lockstep.importer.capture import Batch, Capture

# Stands in for each call of an op: (target, args, kwargs) -> result.
Caller = Callable[[Any, Any, Any], Any]

# The same kernels run on both sides, but a custom backward function may round in its own way.
_TOLERANCE = 1e-4


def differs(ours: torch.Tensor, theirs: torch.Tensor, floor: float = 0) -> bool:
    if ours.shape != theirs.shape:
        return True
    gap = (ours.double() - theirs.double()).where(ours != theirs, 0).norm()
    return not gap <= _TOLERANCE * theirs.double().nan_to_num(0, 0, 0).norm() + floor


@dataclass
class Results:
    output: torch.Tensor
    upstream: torch.Tensor  # The gradient that the output was given.
    gradients: dict[str, torch.Tensor]  # Of the parameters that got one.


def differentiate(
    output: torch.Tensor, parameters: dict[str, torch.Tensor], scale: float = 1
) -> Results:
    upstream = scale * torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    trained = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
    for tensor in trained.values():
        tensor.grad = None
    if output.requires_grad:
        output.backward(upstream.to(output.dtype))
    gradients = {name: t.grad.to_dense() for name, t in trained.items() if t.grad is not None}
    return Results(output.detach().float(), upstream, gradients)


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, caller: Caller) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._caller = caller

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._caller(target, args, kwargs)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        is_block = isinstance(found, torch.fx.GraphModule)
        return _Interpreter(found, self._caller).run if is_block else found


class Runner:
    """The buffers carry over from call to call."""

    def __init__(self, capture: Capture, model: torch.nn.Module, noise: float = 0) -> None:
        """The state is that of `model`, with each parameter off by about `noise` of its size."""
        self._capture = capture
        generator = torch.Generator().manual_seed(1)
        copies: dict[int, torch.Tensor] = {}
        self.parameters: dict[str, torch.Tensor] = {}
        for name, tensor in model.named_parameters():
            data = tensor.detach()
            if noise and data.is_floating_point():
                data = data * (1 + noise * torch.randn(data.shape, generator=generator))
            self.parameters[name] = copies[id(tensor)] = data.requires_grad_(tensor.requires_grad)
        self.buffers = {}
        for name, tensor in model.named_buffers():
            self.buffers[name] = copies[id(tensor)] = tensor.detach().clone()
        self._state = {
            name: copies[id(tensor)]
            for named in (model.named_parameters, model.named_buffers)
            for name, tensor in named(remove_duplicate=False)
        }

    def __call__(self, batch: Batch, caller: Caller = lambda op, a, k: op(*a, **k)) -> torch.Tensor:
        program = self._capture.program
        inputs = iter(batch.values())
        arguments = [
            next(inputs).clone()
            if spec.kind == InputKind.USER_INPUT
            else self._state.get(
                Capture.name_in_model(spec.target), self._capture.state[spec.target]
            )
            for spec in program.graph_signature.input_specs
        ]
        interpreter = _Interpreter(program.graph_module, caller)
        return interpreter.run(*arguments, enable_io_processing=False)[-1]
