"""Makes a group's collectives one at a time, in the order in which they were asked for."""

import os
import queue
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.distributed.calling import untraced
from lockstep.distributed.library import Handle

_TENDING_SECONDS = 0.25
_LIBRARY_FOLDERS = tuple(
    folder + os.sep for folder in (os.path.dirname(torch.__file__), os.path.dirname(__file__))
)


def _site_of(frame: FrameType | None) -> str:
    """Gives the innermost line that is not PyTorch's or ours."""
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return "" if frame is None else f" at {frame.f_code.co_filename}:{frame.f_lineno}"


@untraced
class Work(dist.Work):
    """A collective and its outcome.

    PyTorch's own Work for a future drops its error, and Future.set_exception crashes DDP. So `wait`
    raises by itself, and the future fails in a callback.
    """

    def __init__(self, call: str, action: Callable[[], None], outputs: list[Tensor]) -> None:
        super().__init__()
        self._call, self._site = call, _site_of(sys._getframe())
        self.text = os.fsencode(f"{call}\n{self._site}")  # As the library takes a call.
        self.action = action
        self.error: Exception | None = None
        self.is_error_seen = False
        self._outputs = outputs
        self._ended: threading.Event | None = None  # These are only for work that is queued.
        self._future: Any = None
        self._hurry: Callable[[threading.Event], None] | None = None

    def defer(self, hurry: Callable[[threading.Event], None]) -> None:
        self._ended, self._future, self._hurry = threading.Event(), self._new_future(), hurry

    def finish(self) -> None:
        """Ends the waits, and runs the future's callbacks."""
        assert self._ended is not None
        self._ended.set()
        self._future.set_result(self._outputs)

    def _new_future(self) -> Any:
        return torch.futures.Future(devices=list({t.device for t in self._outputs if t.is_cuda}))

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._ended and self._hurry:
            self._hurry(self._ended)
            if not self._ended.wait(timeout.total_seconds() if timeout else None):
                raise dist.DistBackendError(
                    f"lockstep: {self._call}{self._site} has not ended after {timeout}"
                )
        if self.error is not None:
            self.is_error_seen = True
            raise self.error
        return True

    def get_future(self) -> Any:
        if self._future is None:
            self._future = self._new_future()
            self._future.set_result(self._outputs)
        return self._future.then(lambda _: self.result())

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def is_completed(self) -> bool:
        """It raises the work's error, since a script that polls may never wait."""
        return (self._ended is None or self._ended.is_set()) and self.wait()

    def is_success(self) -> bool:
        return self.error is None

    def exception(self) -> Exception | None:
        return self.error


class Calls:
    """Owns the handle. Its thread does the asynchronous work, and otherwise tends the group."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._turn = threading.Lock()  # For using the handle.
        self._queue: queue.Queue[Work | None] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, name="lockstep", daemon=True)
        self._failed: Work | None = None
        self._is_closed = False

    def start(self) -> None:
        self._thread.start()

    def submit(self, work: Work, is_async: bool, needs_thread: bool = False) -> Work:
        """A future's callback may wait for a collective of its own, which therefore goes first."""
        if self._is_closed:
            raise dist.DistBackendError("lockstep: this process group has been destroyed")
        is_queued = is_async or needs_thread or self._queue.unfinished_tasks > 0
        if is_queued and threading.current_thread() is not self._thread:
            work.defer(self._hurry)
            self._queue.put(work)
        else:
            self._run(work)
        if not is_async:
            work.wait()
        return work

    def _run(self, work: Work) -> None:
        with self._turn:
            try:
                if self._failed is not None:
                    raise dist.DistBackendError(str(self._failed.error))
                work.action()
            except Exception as error:
                # The peers must not take a later call for this one.
                self._handle.library.lockstep_abort(self._handle.address)
                work.error, self._failed = error, self._failed or work
            finally:
                del work.action

    def _serve(self) -> None:
        while self._queue.unfinished_tasks or not self._is_closed:
            try:
                self._do(self._queue.get(timeout=_TENDING_SECONDS))
            except queue.Empty:
                self._tend()

    def _do(self, work: Work | None) -> None:
        """None only wakes the thread."""
        if work is not None:
            self._run(work)
            work.finish()
        self._queue.task_done()

    def _hurry(self, ended: threading.Event) -> None:
        """A future's callback that waits for later work has to do that work itself."""
        while threading.current_thread() is self._thread and not ended.is_set():
            self._do(self._queue.get())

    def _tend(self) -> None:
        with self._turn:
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            site = os.fsencode(_site_of(frame) or " in PyTorch")
            self._handle.library.lockstep_tend(self._handle.address, site)

    def abort(self) -> None:
        if not self._is_closed:
            self._handle.library.lockstep_abort(self._handle.address)

    def close(self, patience: float | None = None) -> None:
        """Aborts what is not done after `patience` seconds. It raises an error that nobody saw."""
        if self._is_closed:
            return
        self._is_closed = True
        if self._thread.is_alive():
            self._queue.put(None)
            self._thread.join(patience)
            self._handle.library.lockstep_abort(self._handle.address)
            self._thread.join()
        with self._turn:
            self._handle.library.lockstep_close(self._handle.address)
        if self._failed is not None and not self._failed.is_error_seen:
            self._failed.wait()
