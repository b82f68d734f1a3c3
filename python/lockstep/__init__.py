"""Trains with Lockstep from Python; see docs/python.md.

The package also holds the parts of the program that need the Python ecosystem's own libraries.
Importing it imports none of them.
"""

from importlib import import_module
from typing import Any

from lockstep.errors import Error, needing
from lockstep.run import Run
from lockstep.training import train

__all__ = ["Error", "Run", "from_torch", "train"]


def __getattr__(name: str) -> Any:
    if name == "from_torch":
        with needing("torch safetensors numpy", extra="torch"):
            return import_module("lockstep.importer").from_torch
    raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
