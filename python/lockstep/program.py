"""Finds the `lockstep` program that goes with this package."""

import importlib.metadata
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from lockstep.errors import Error

_PACKAGE = Path(__file__).resolve().parent


def find_program() -> Path:
    """Gives LOCKSTEP_PROGRAM, or else the program that came with this package, or else PATH's."""
    if chosen := os.environ.get("LOCKSTEP_PROGRAM"):
        if found := shutil.which(os.path.expanduser(chosen)):
            return Path(found).absolute()
        raise Error(f"LOCKSTEP_PROGRAM is {chosen}, which is not a program; correct or unset it")
    for candidate in (*_of_wheel(), *_of_installation(), "lockstep"):
        if found := shutil.which(candidate):
            return Path(found).absolute()
    raise Error(
        "the program `lockstep` is not on PATH; install Lockstep's wheel, "
        "or set LOCKSTEP_PROGRAM to the program's path"
    )


def _of_wheel() -> Iterator[str]:
    """The installer has recorded where it put the program, whatever its scheme of folders."""
    for wheel in importlib.metadata.distributions(name="lockstep", path=[str(_PACKAGE.parent)]):
        for file in wheel.files or ():
            if file.parts[-2:] == ("bin", "lockstep"):
                yield os.path.normpath(str(file.locate()))


def _of_installation() -> Iterator[str]:
    if _PACKAGE.parts[-4:] == ("share", "lockstep", "python", "lockstep"):
        yield str(_PACKAGE.parents[3] / "bin/lockstep")
