"""Reads the texts that the program has copied, end to end, into one file."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

# Progress is shown after the first of these, and then ever less often, up to the second.
FIRST_SECONDS, MOST_SECONDS = 2.0, 30.0


class _Progress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._start = time.monotonic()
        self._due = FIRST_SECONDS

    def show(self, done: int) -> None:
        seconds = time.monotonic() - self._start
        if seconds < self._due or not 0 < done < self._total:
            return
        self._due = seconds + min(max(seconds / 4, FIRST_SECONDS), MOST_SECONDS)
        minutes, rest = divmod(round(seconds * (self._total - done) / done), 60)
        line = f"Tokenized {100 * done // self._total}%, {minutes}:{rest:02} left"
        print(line, file=sys.stderr, flush=True)


class _Part(io.RawIOBase):
    """Some bytes of a file. It tells `on_read` the offset of each read."""

    def __init__(self, file: int, begin: int, end: int, on_read: Callable[[int], None]) -> None:
        self._file, self._offset, self._end, self._on_read = file, begin, end, on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._on_read(self._offset)
        room = memoryview(buffer)[: self._end - self._offset]
        count = os.preadv(self._file, [room], self._offset)
        self._offset += count
        return count


def open_joined(
    texts: list[tuple[str, int]], descriptor: int, shows_progress: bool
) -> Iterator[tuple[str, IO[bytes]]]:
    """Yields each text's name and bytes, given their names and sizes."""
    progress = _Progress(sum(size for _, size in texts) if shows_progress else 0)
    begin = 0
    for name, size in texts:
        yield name, io.BufferedReader(_Part(descriptor, begin, begin + size, progress.show))
        begin += size
