"""The values that both passes of a graph file start from: the inputs, and the state_dict."""

from dataclasses import dataclass
from typing import Any

import torch

from lockstep.errors import Error
from lockstep.importer.graph import Value
from lockstep.state_dicts import fits_in_weights_file

_COUNTER = "num_batches_tracked"


@dataclass
class StateTensor:
    names: list[str]  # A tied tensor has several.
    data: torch.Tensor  # In the type that the file has.
    is_parameter: bool
    value: Value


class Leaves:
    def __init__(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> None:
        self.inputs = [
            Value("input", (1, *example.shape[1:]), batched=True) for example in inputs.values()
        ]
        by_identity: dict[int, StateTensor] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if id(tensor) in by_identity:
                by_identity[id(tensor)].names.append(name)
            elif _is_stored(name, tensor):
                data = tensor.detach() if name.endswith(_COUNTER) else tensor.detach().float()
                value = Value("tensor", tuple(tensor.shape), learns=tensor.requires_grad)
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                by_identity[id(tensor)] = StateTensor([name], data, is_parameter, value)
        self.tensors = list(by_identity.values())
        _check_all_are_named(model, by_identity)
        self.by_name = {name: tensor.value for tensor in self.tensors for name in tensor.names}
        # Each batch norm's counter, by its running mean.
        self.counters = {
            self.by_name[mean]: value
            for name, value in self.by_name.items()
            if (mean := name.replace(_COUNTER, "running_mean")) != name and mean in self.by_name
        }


def _is_stored(name: str, tensor: Any) -> bool:
    if not torch.is_tensor(tensor):
        return False
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise Error(f"'{name}' is complex or sparse; store it as a dense tensor of real numbers")
    if isinstance(tensor, torch.nn.Parameter) and not tensor.isfinite().all():
        raise Error(f"the parameter '{name}' holds NaN or infinity; initialize it")
    return name.endswith(_COUNTER) or fits_in_weights_file(tensor)


def _check_all_are_named(model: torch.nn.Module, stored: dict[int, StateTensor]) -> None:
    """Tensors that share memory without being one tensor would drift apart in training."""
    places: dict[int, str] = {}
    for name, parameter in model.named_parameters():
        if parameter.numel() == 0:
            continue
        if id(parameter) not in stored or name not in stored[id(parameter)].names:
            raise Error(f"the model's state_dict does not have the parameter '{name}' by that name")
        if (other := places.setdefault(parameter.data_ptr(), name)) != name:
            raise Error(
                f"'{name}' shares the memory of '{other}'; to tie them, assign the parameter"
            )
