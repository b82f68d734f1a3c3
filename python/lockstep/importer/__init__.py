"""Imports a PyTorch model, so that the program can train it with no Python."""

import os
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lockstep.errors import Error, needing
from lockstep.program import find_program

with needing("torch safetensors numpy", extra="torch"):
    import torch
    from safetensors.torch import save_file

    from lockstep.importer import checks, mixing
    from lockstep.importer.capture import Called, copy_of, describe, export, make_batches
    from lockstep.importer.graph_file import graph_text
    from lockstep.importer.leaves import Leaves
    from lockstep.importer.reference import make_reference
    from lockstep.importer.runner import differentiate

_GRAPH, _WEIGHTS, _REFERENCE = _FILES = "graph.json", "model.safetensors", "reference.safetensors"


def from_torch(
    model: torch.nn.Module,
    example_inputs: Any,
    folder: str | os.PathLike[str],
    *,
    keep_modes: bool = False,
) -> Path:
    """Writes `model` to `folder`, which a job names as `model: {graph: folder}`.

    `example_inputs` is a tensor, a tuple, or a dict by argument name. Each tensor's first axis is
    the batch, and its other sizes are those that training will use. The model is left unchanged.
    Training uses the modes that `model.train()` sets or, with `keep_modes`, the present ones.
    If Lockstep would not compute what PyTorch does, this raises lockstep.Error and writes nothing.
    """
    target = Path(folder).expanduser()
    _check_is_free(target)
    program = find_program()
    target.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".lockstep-", dir=target.absolute().parent) as draft:
        with _plain_pytorch():
            _write_folder(model, example_inputs, Path(draft), keep_modes)
        checked = subprocess.run([program, "check", draft], capture_output=True, text=True)
        if checked.returncode != 0:
            raise Error(checked.stderr.strip().replace(draft, str(target)))
        target.mkdir(exist_ok=True)
        # Until the last file is in place, the folder has no graph and is refused.
        (target / _GRAPH).unlink(missing_ok=True)
        for name in reversed(_FILES):
            os.replace(Path(draft, name), target / name)
    return target


def _check_is_free(folder: Path) -> None:
    """Only an earlier import is replaced. A run folder has a graph and weights too."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise Error(f"{folder} is a file; name a folder")
    if any((folder / name).exists() for name in _FILES) and not (folder / _REFERENCE).exists():
        raise Error(f"{folder} holds a model that from_torch did not write; name another folder")


@contextmanager
def _plain_pytorch() -> Iterator[None]:
    """Leaves the caller's random numbers alone, and sets aside its no_grad or autocast."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    validated = torch.distributions.Distribution._validate_args
    torch.backends.mha.set_fastpath_enabled(False)
    torch.distributions.Distribution.set_default_validate_args(False)  # It branches on values.
    try:
        with (
            warnings.catch_warnings(),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            # PyTorch's own recurrent layers draw this warning.
            warnings.filterwarnings("ignore", "The tensor attributes? .*_flat_weights")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        torch.distributions.Distribution.set_default_validate_args(validated)


def _in_train_mode(model: torch.nn.Module, keeps_modes: bool) -> torch.nn.Module:
    """A part in eval mode may have been frozen on purpose, or just loaded so by its library."""
    in_eval = {name for name, module in model.named_modules() if not module.training}
    if keeps_modes:
        return model
    model.train()
    woken = [name for name, module in model.named_modules() if module.training and name in in_eval]
    if woken and "" not in in_eval:
        raise Error(
            f"the model is in train mode but its part '{woken[0]}' is in eval mode; call "
            "model.train() first, or pass keep_modes=True to train with the modes as they are"
        )
    return model


def _write_folder(model: Any, example_inputs: Any, folder: Path, keeps_modes: bool) -> None:
    if not isinstance(model, torch.nn.Module):
        raise Error(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        model = model.module
    checks.check_hooks(model)
    original = _in_train_mode(copy_of(model), keeps_modes)

    def fresh(training: bool) -> Called:
        called = Called(copy_of(original), example_inputs)
        return called if training else called.eval()

    batches = make_batches(Called(original, example_inputs))
    try:
        differentiate(fresh(True)(*(tensor.clone() for tensor in batches[0].values())), {})
    except Error:
        raise
    except Exception as error:
        raise Error(f"the model fails on the examples: {describe(error)}") from error
    leaves = Leaves(original, batches[0])
    captures = [export(fresh(training), batches[0], training) for training in (True, False)]
    (folder / _GRAPH).write_text(graph_text(captures, leaves, batches[0]))
    for capture in captures:
        mixing.check_output_has_rows(capture)
        checks.check_suits_any_batch(capture, partial(fresh, capture.training), batches[0])
        checks.stir(stirred := fresh(capture.training))
        mixing.check_samples_are_apart(capture, stirred.model, batches[-1])
        checks.check_matches_eager(capture, stirred, batches)
    save_file(make_reference(captures, original, batches[-1]), folder / _REFERENCE)
    weights = {
        t.names[0]: t.data.clone(memory_format=torch.contiguous_format) for t in leaves.tensors
    }
    save_file(weights, folder / _WEIGHTS, {"format": "pt"})
