"""Imports a PyTorch model, so that the program can train it with no Python."""

import os
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lockstep.errors import Error, needing
from lockstep.program import find_program

with needing("torch safetensors numpy", extra="torch"):
    import torch
    from safetensors.torch import save_file

    from lockstep.importer import checks
    from lockstep.importer.capture import Called, copy_of, describe, export, make_batches
    from lockstep.importer.graph_file import graph_text
    from lockstep.importer.leaves import Leaves
    from lockstep.importer.reference import make_reference

_GRAPH, _WEIGHTS, _REFERENCE = _FILES = "graph.json", "model.safetensors", "reference.safetensors"


def from_torch(model: torch.nn.Module, example_inputs: Any, folder: str | os.PathLike[str]) -> Path:
    """Writes `model` to `folder`, which a job names as `model: {graph: folder}`.

    `example_inputs` is a tensor, a tuple, or a dict by argument name. Each tensor's first axis is
    the batch, and its other sizes are those that training will use. The model is left unchanged.
    If Lockstep would not compute what PyTorch does, this raises lockstep.Error and writes nothing.
    """
    target = Path(folder).expanduser()
    _check_is_free(target)
    program = find_program()
    target.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".lockstep-", dir=target.absolute().parent) as draft:
        with _plain_pytorch():
            write_folder(model, example_inputs, Path(draft))
        checked = subprocess.run([program, "check", draft], capture_output=True, text=True)
        if checked.returncode != 0:
            raise Error(
                checked.stderr.strip().replace(f"{draft}: ", "").replace(draft, str(target))
            )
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
    torch.backends.mha.set_fastpath_enabled(False)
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


def write_folder(model: torch.nn.Module, example_inputs: Any, folder: Path) -> None:
    if not isinstance(model, torch.nn.Module):
        raise Error(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        model = model.module
    checks.check_hooks(model)
    original = copy_of(model)
    # A model in train mode may have parts that the user has put in eval mode, and those stay so.
    if not original.training:
        original.train()

    def fresh(training: bool) -> Called:
        called = Called(copy_of(original), example_inputs)
        return called if training else called.eval()

    batches = make_batches(called := fresh(True))
    try:
        called(*(tensor.clone() for tensor in batches[0].values()))
    except Error:
        raise
    except Exception as error:
        raise Error(f"the model fails on the examples: {describe(error)}") from error
    del called
    leaves = Leaves(original, batches[0])
    captures = [export(fresh(training), batches[0], training) for training in (True, False)]
    for capture in captures:
        checks.check_samples_are_apart(capture, original, batches[-1])
    (folder / _GRAPH).write_text(graph_text(captures, leaves, batches[0]))
    for capture in captures:
        checks.check_matches_eager(capture, fresh(capture.training), batches)
    save_file(make_reference(captures, original, batches[-1]), folder / _REFERENCE)
    weights = {
        t.names[0]: t.data.clone(memory_format=torch.contiguous_format) for t in leaves.tensors
    }
    save_file(weights, folder / _WEIGHTS, {"format": "pt"})
