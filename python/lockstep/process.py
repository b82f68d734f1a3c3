"""Runs the program for a Python caller, and passes on its output, its end and interrupts."""

import codecs
import contextlib
import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import termios
import tty
from collections.abc import Callable, Sequence
from typing import TextIO

from lockstep.errors import Error
from lockstep.program import find_program

ERASE_LINE = "\r\x1b[K"  # The program draws its progress bar after this.
ERROR_PREFIX = "lockstep: "
NOTEBOOK_COLUMNS = 100

# Has the kernel send the program SIGTERM when the caller dies. A preexec_fn could do the same, but
# it is not safe in a process that has threads.
_BOOTSTRAP = """import ctypes, os, signal, sys
PR_SET_PDEATHSIG = 1
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGTERM))
if os.getppid() == int(sys.argv[1]):
    try:
        os.execv(sys.argv[2], sys.argv[2:])
    except OSError as error:
        sys.exit(f"lockstep: cannot run {sys.argv[2]}: {error.strerror}")"""


class _Console:
    """Shows the program's output through `sys`, since a notebook sees no file descriptor's."""

    def __init__(self, is_quiet: bool, rewrite: Callable[[str], str]) -> None:
        self._in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
        # A notebook shows standard error in red.
        shown: TextIO | None = sys.stdout if self._in_notebook else sys.stderr
        self._stream = None if is_quiet else shown
        self._rewrite = rewrite
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pending = ""
        self.error = ""  # The program's last error.
        self.last_line = ""

    def columns(self) -> int:
        """It is 0 if there should be no progress bar."""
        if self._stream is None:
            return 0
        if self._in_notebook:
            return NOTEBOOK_COLUMNS
        try:
            return os.get_terminal_size(self._stream.fileno()).columns or 80
        except (OSError, ValueError, AttributeError):
            return 0

    def environment(self) -> dict[str, str]:
        return {**os.environ, **({"TERM": "xterm"} if self._in_notebook else {})}

    def add(self, data: bytes) -> None:
        """Takes an empty `data` at the end."""
        *lines, rest = (self._pending + self._decoder.decode(data, not data)).split("\n")
        if not data and rest:
            lines, rest = [*lines, rest], ""
        lines = [self._rewrite(line) for line in lines]
        for line in lines:
            self.last_line = line.rpartition(ERASE_LINE)[2] or self.last_line
            if self.last_line.startswith(ERROR_PREFIX):
                self.error = self.last_line.removeprefix(ERROR_PREFIX)
        # A bar has no newline, and anything else waits for its own.
        bar = rest if rest.rpartition(ERASE_LINE)[2].endswith(" left") else ""
        self._pending = rest.removeprefix(bar)
        self._show("".join(line + "\n" for line in lines) + bar)

    def _show(self, text: str) -> None:
        if self._stream is None or not text:
            return
        if self._in_notebook:  # It heeds a carriage return, but no code that erases.
            text = text.replace(ERASE_LINE, "\r" + " " * NOTEBOOK_COLUMNS + "\r")
        with contextlib.suppress(OSError, ValueError):  # Training goes on without a reader.
            self._stream.write(text)
            self._stream.flush()


def _open_output(console: _Console) -> tuple[int, int]:
    """Gives the ends for reading and writing. The program draws its bar only on a terminal."""
    if console.columns() > 0:
        with contextlib.suppress(OSError):  # A container may have no pseudo-terminals.
            reader, writer = os.openpty()
            tty.setraw(writer)
            _fit_terminal(reader, console)
            return reader, writer
    return os.pipe()


def _fit_terminal(reader: int, console: _Console) -> None:
    if os.isatty(reader):
        fcntl.ioctl(reader, termios.TIOCSWINSZ, struct.pack("4H", 24, console.columns(), 0, 0))


def _relay(process: subprocess.Popen[bytes], reader: int, console: _Console) -> None:
    """Returns when the program has ended and all its output is shown."""
    poller = select.poll()
    poller.register(reader, select.POLLIN)
    # The timeout lets Python raise an interrupt that another thread has caught.
    while (is_ready := poller.poll(200)) or process.poll() is None:
        if not is_ready:
            continue
        try:
            data = os.read(reader, 1 << 16)
        except OSError:  # That is how a pseudo-terminal ends.
            data = b""
        if not data:
            break
        console.add(data)
        _fit_terminal(reader, console)
    console.add(b"")
    process.wait()


def run_program(
    arguments: Sequence[str],
    *,
    is_quiet: bool = False,
    inherited: Sequence[int] = (),
    rewrite: Callable[[str], str] = str,
) -> None:
    """Raises Error unless the program succeeds. `rewrite` changes each line of its output.

    An exception in the meantime, such as KeyboardInterrupt, has the program save and stop before
    it is raised. A second one ends the program at once.
    """
    command = [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, str(os.getpid()), str(find_program())]
    console = _Console(is_quiet, rewrite)
    reader, writer = _open_output(console)
    with open(reader, "rb", buffering=0):
        with open(writer, "wb", buffering=0):
            process = subprocess.Popen(
                [*command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
                pass_fds=inherited,
                env=console.environment(),
            )
        try:
            _relay(process, reader, console)
        except BaseException:
            try:
                # Ctrl-C may have reached the program too, and a second SIGINT forbids it to save.
                process.terminate()
                _relay(process, reader, console)
            finally:
                process.kill()
                process.wait()
            raise
    if process.returncode < 0:
        raise Error(f"the program was killed ({signal.strsignal(-process.returncode)})")
    if process.returncode != 0:
        raise Error(
            console.error
            or f"the program ended with status {process.returncode}: {console.last_line}"
        )
