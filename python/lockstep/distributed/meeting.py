"""Connects a group's ranks, which find each other through PyTorch's store."""

import itertools
import os
import secrets
import socket
import time
from ctypes import c_int
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lockstep.distributed import library

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.01


class _Board:
    """Rounds in which each rank posts a text, and reads everybody's."""

    def __init__(self, settings: Any) -> None:
        self._store = dist.PrefixStore("lockstep", settings.store)
        self._rank, self._size = settings.group_rank, settings.group_size
        self._timeout = settings.timeout
        self._rounds = itertools.count()
        # A store may hold the keys of the job's earlier attempts, so a meeting has a fresh name.
        self._meeting = self._call_meeting() if self._rank == 0 else self._find_meeting()

    def _call_meeting(self) -> str:
        meeting = secrets.token_hex(8)
        self._store.set("meeting", meeting)
        for guest in self._read({rank: f"{meeting}/{rank}" for rank in range(1, self._size)}):
            self._store.set(f"welcome/{guest}", meeting)
        return meeting

    def _find_meeting(self) -> str:
        guest, deadline = secrets.token_hex(8), time.monotonic() + self._timeout.total_seconds()
        while not self._store.check([f"welcome/{guest}"]):
            if time.monotonic() > deadline:
                raise _absence("rank 0, or one that it waits for,", self._timeout)
            if self._store.check(["meeting"]):
                self._store.set(f"{self._store.get('meeting').decode()}/{self._rank}", guest)
            time.sleep(_POLL_SECONDS)
        meeting: str = self._store.get(f"welcome/{guest}").decode()
        return meeting

    def share(self, text: str) -> list[str]:
        prefix = f"{self._meeting}/round {next(self._rounds)}"
        self._store.set(f"{prefix}/{self._rank}", text)
        return self._read({rank: f"{prefix}/{rank}" for rank in range(self._size)})

    def _read(self, keys: dict[int, str]) -> list[str]:
        try:
            self._store.wait([*keys.values()], self._timeout)
        except RuntimeError as error:
            absent = [f"rank {rank}" for rank, key in keys.items() if not self._store.check([key])]
            raise _absence(" and ".join(absent), self._timeout) from error
        return [self._store.get(key).decode() for key in keys.values()]


def _absence(who: str, timeout: timedelta) -> Exception:
    error: Exception = dist.DistBackendError(
        f"lockstep: {who} did not join the group within {timeout.total_seconds():g} s"
    )
    return error


def _this_machine() -> str:
    """Ranks share memory through abstract Unix sockets, which do not cross network namespaces."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"


def _route_to(store: Any, first_machine: str) -> tuple[str, str]:
    """Gives the store's address, and this machine's on the way there. Rank 0 stands for a file."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    host = store.host if isinstance(store, dist.TCPStore) else first_machine.split()[0]
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(address)  # This sends nothing.
            return route.getpeername()[0], route.getsockname()[0]
    except OSError as error:
        raise dist.DistBackendError(f"lockstep: cannot find a route to {host}: {error}") from None


def connect(handle: library.Handle, settings: Any) -> None:
    """This is a collective call."""
    board, machine = _Board(settings), _this_machine()
    machines = board.share(machine)
    is_spread = len(set(machines)) > 1
    addresses = _route_to(settings.store, machines[0]) if is_spread else (_LOOPBACK, _LOOPBACK)
    failures: list[BaseException] = []

    def share(text: bytes, answer: Any) -> None:
        try:
            handle.answer(answer, " ".join(board.share(text.decode())))
        except BaseException as failure:  # It cannot pass through the library.
            failures.append(failure)

    size = settings.group_size
    given = library.Settings(
        settings.group_rank,
        size,
        dist.get_world_size() if settings.global_ranks_in_group else size,
        (c_int * size)(*(settings.global_ranks_in_group or range(size))),
        *map(os.fsencode, (machine, *addresses)),
        is_spread,
        settings.timeout.total_seconds(),
        os.environb.get(b"LOCKSTEP_TOKEN", b""),
        os.environb.get(b"LOCKSTEP_DRILL", b""),
        handle.label.encode(),
        library.Share(share),
    )
    error = handle.library.lockstep_connect(handle.address, given)
    if failures:
        raise failures[0]
    handle.check(error)
