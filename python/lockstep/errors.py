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
def needing(libraries: str, extra: str = "text") -> Iterator[None]:
    """Turns a failed import into the command that installs `libraries`, which `extra` brings.

    The command does not install the extra itself: in a Python without our wheel, pip would take
    whatever package its index has under our name.
    """
    try:
        yield
    except ImportError as error:
        python = shlex.quote(sys.executable)
        cause = str(error).strip().partition("\n")[0]
        raise Error(
            f"{python} lacks a library of the extra lockstep[{extra}] ({cause}); "
            f"run {python} -m pip install {libraries}"
        ) from None
