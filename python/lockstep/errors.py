"""The errors that are shown to the user without a traceback."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """Its message names the cause and the fix."""


@contextmanager
def at(place: object) -> Iterator[None]:
    """Puts `place` before the message of an Error."""
    try:
        yield
    except Error as error:
        raise Error(f"{place}: {error}") from None


@contextmanager
def needing(libraries: str) -> Iterator[None]:
    """Turns a failed import into the command that installs `libraries`."""
    try:
        yield
    except ImportError as error:
        python = shlex.quote(sys.executable)
        cause = str(error).strip().partition("\n")[0]
        raise Error(
            f"{python} lacks a library ({cause}); run {python} -m pip install {libraries}"
        ) from None
