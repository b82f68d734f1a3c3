"""`lockstep train` as a function."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep.errors import Error
from lockstep.job_text import format_job, format_value, plain
from lockstep.process import run_program
from lockstep.run import Run, is_run_folder


def train(
    job: Mapping[str, Any] | str | os.PathLike[str],
    *,
    ranks: int | None = None,
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
    arguments: Sequence[str] = (),
    quiet: bool = False,
) -> Run:
    """Trains `job`, which is a job file, a run folder, or a dict with a job file's keys.

    `settings` are those of --set, as in {"train.epochs": 3}, and `arguments` are any further ones
    of the command. Relative paths start at the current directory.

    A failure raises Error with the program's message. On KeyboardInterrupt the run saves a
    checkpoint, from which `resume=True` goes on, and the interrupt is then raised again.
    """
    if not isinstance(job, Mapping | str | os.PathLike):
        raise Error(f"the job must be a dict or a path, not a {type(job).__name__}")
    if isinstance(arguments, str):
        raise Error(f"arguments must be a list, as in {arguments.split()}")
    folder = _default_output(job) if output is None else Path(output).expanduser()
    run_folder = folder.absolute()  # Another thread may change the current directory.
    flags = ["--output", _as_argument(folder)] + ["--resume"] * resume + ["--overwrite"] * overwrite
    if ranks is not None:
        flags += ["-n", str(ranks)]
    if device is not None:
        flags += ["--device", str(device)]
    for key, value in (settings or {}).items():
        flags += ["--set", f"{key}={format_value(plain(value, f'settings[{key!r}]'))}"]
    flags += map(str, arguments)
    if isinstance(job, Mapping):
        _train_on_dict(job, flags, quiet)
    else:
        run_program(["train", _as_argument(Path(job).expanduser()), *flags], is_quiet=quiet)
    return Run(run_folder)


def _as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _default_output(job: Mapping[str, Any] | str | os.PathLike[str]) -> Path:
    """As JobOptions::DefaultOutput. A dict counts as a file named job.yaml."""
    if isinstance(job, Mapping):
        return Path("runs/job")
    path = Path(job).expanduser()
    if path.name == "job.yaml" and is_run_folder(path.parent):
        return path.parent
    return path if path.is_dir() else Path("runs", path.stem)


def _train_on_dict(job: Mapping[str, Any], flags: list[str], quiet: bool) -> None:
    """The job's file has no name, so nothing is left behind. Messages name the dict's keys."""
    text, places = format_job(job)
    with tempfile.TemporaryFile() as file:
        file.write(text.encode(errors="surrogateescape"))
        file.flush()
        path = f"/proc/self/fd/{file.fileno()}"

        def name_places(line: str) -> str:
            pattern = rf"{path}(?::(\d+))?\b"
            return re.sub(pattern, lambda found: places[int(found[1] or 1) - 1], line)

        command = ["train", path, *flags]
        run_program(command, is_quiet=quiet, inherited=[file.fileno()], rewrite=name_places)
