"""Loads tensors into a PyTorch model, wholly or not at all."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from lockstep.errors import Error

LARGEST_EXACT = 2**24  # An imported graph holds whole numbers in float32.
_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def check_is_module(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise Error(f"load_into needs a torch.nn.Module, not a {type(model).__name__}")


def fits_in_weights_file(tensor: torch.Tensor) -> bool:
    """A buffer that does not, such as a mask of -inf, is a constant of an imported graph."""
    if tensor.numel() == 0 or tensor.is_floating_point():
        return tensor.numel() > 0 and bool(tensor.isfinite().all())
    return bool(tensor.double().abs().max() <= LARGEST_EXACT)


def load_strictly(model: torch.nn.Module, stored: dict[str, torch.Tensor]) -> None:
    """`stored` has a tied tensor under each of its names. The model keeps its types and devices."""
    state = model.state_dict(keep_vars=True)
    own = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    names = {key: key if key in stored else _without_wrappers(model, key) for key in own}
    for key, tensor in list(own.items()):
        is_constant = tensor.numel() == 0 or not isinstance(tensor, torch.nn.Parameter)
        if names[key] not in stored and is_constant and not fits_in_weights_file(tensor):
            del own[key], names[key]
    _check_names(set(names.values()), set(stored))
    tied = defaultdict(list)
    for key, tensor in own.items():
        _check_fits(names[key], stored[names[key]], tensor)
        place = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())
        tied[place].append(names[key])
    for first, *others in tied.values():
        for other in others:
            if not torch.equal(stored[first], stored[other]):
                raise Error(f"the model ties {other} to {first}, but the run's differ; untie them")
    # Updating the dict keeps its record of the modules' versions.
    state.update({key: stored[name] for key, name in names.items()})
    model.load_state_dict(state)


def _without_wrappers(model: torch.nn.Module, key: str) -> str:
    """Drops the parts of a name that torch.compile and the data-parallel wrappers add."""
    kept = []
    module: Any = model
    for part in key.split("."):
        if part != "_orig_mod" and not (part == "module" and isinstance(module, _WRAPPERS)):
            kept.append(part)
        module = getattr(module, part, None)
    return ".".join(kept)


def _list(names: Sequence[str]) -> str:
    rest = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(names[:4]) + rest


def _check_names(own: set[str], stored: set[str]) -> None:
    faults = []
    if missing := sorted(own - stored):
        faults.append(f"the run has no {_list(missing)}")
    if unexpected := sorted(stored - own):
        faults.append(f"the model has no {_list(unexpected)}")
    if any(".lora_A." in name for name in missing):
        raise Error(
            "the run's adapters come merged into its weights; pass the model without PEFT, or "
            "load the run's adapter folder with PeftModel.from_pretrained"
        )
    if faults:
        raise Error(f"{', and '.join(faults)}; pass the model that the run was made from")


def _check_fits(name: str, stored: torch.Tensor, own: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(own):
        raise Error(f"{name} has no shape yet; call the model once first")
    if own.is_meta:
        raise Error(f"{name} is on the meta device; call the model's to_empty first")
    if own.is_inference() and not torch.is_inference_mode_enabled():
        raise Error(f"{name} was made under torch.inference_mode; load it under that too")
    if own.shape != stored.shape:
        raise Error(f"{name} is {list(stored.shape)} in the run but {list(own.shape)} in the model")
    if not own.is_floating_point() and (stored.to(own.dtype) != stored).any():
        raise Error(f"{name} is {stored.dtype} in the run but {own.dtype} in the model")
    if own.dtype != stored.dtype and (stored.to(own.dtype).isinf() & stored.isfinite()).any():
        raise Error(f"{name} has values beyond {own.dtype}; convert the model to a wider type")
