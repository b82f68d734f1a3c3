"""A run folder, as Python reads it."""

import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from lockstep.errors import Error, at, needing
from lockstep.process import run_program

JOB_HEADER = b"# Written by Lockstep"  # See launcher/run/verify.cc.


def is_run_folder(folder: Path) -> bool:
    try:
        with open(folder / "job.yaml", "rb") as job:
            return job.read(len(JOB_HEADER)) == JOB_HEADER and (folder / "metrics.jsonl").exists()
    except OSError:
        return False


class Run:
    """A run that has finished, has stopped or is still going."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        if not (self.folder / "metrics.jsonl").is_file():
            raise Error(f"{folder} has no metrics.jsonl; name the folder that a run has written")

    def __repr__(self) -> str:
        return f"lockstep.Run({str(self.folder)!r})"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl as they are now. A torn last line is left out."""
        path = self.folder / "metrics.jsonl"
        events = []
        with open(path, "rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    event = json.loads(line)
                except ValueError:
                    event = None
                if isinstance(event, dict):
                    events.append(event)
                elif line.endswith(b"\n") and line.strip():
                    warnings.warn(f"{path}:{number} is damaged, and is left out", stacklevel=2)
        return events

    def load_into(self, model: Any, weights: str | os.PathLike[str] | None = None) -> None:
        """Copies the run's result into a torch.nn.Module, with any LoRA adapters merged.

        The result is what `lockstep eval` would load, unless `weights` names another of the run's
        files. If the tensors do not fit the model, it raises Error and changes nothing.
        """
        with needing("torch safetensors", extra="torch"):
            from safetensors.torch import load_file

            from lockstep.state_dicts import check_is_module, load_strictly
        check_is_module(model)
        chosen = [] if weights is None else ["--weights", os.path.abspath(weights)]
        # The program chooses the weights, verifies their checksums and adds the frozen ones.
        with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
            file = os.path.join(scratch, "state_dict.safetensors")
            run_program(["export", str(self.folder), "--output", file, *chosen], is_quiet=True)
            with at(f"cannot load {self.folder} into this {type(model).__name__}"):
                load_strictly(model, load_file(file))
