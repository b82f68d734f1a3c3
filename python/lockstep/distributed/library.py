"""Loads liblockstep_comm.so, whose functions comm/c_interface.h describes."""

import ctypes
import functools
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_void_p,
)
from typing import Any

from torch.distributed import DistBackendError

from lockstep.errors import Error
from lockstep.program import find_program

_FILE = "comm/liblockstep_comm.so"
_ANSWER = POINTER(c_char_p)
Share = CFUNCTYPE(None, c_char_p, _ANSWER)
CarrierRun = CFUNCTYPE(None, c_char_p, c_void_p, c_void_p, c_size_t, _ANSWER)


class Settings(ctypes.Structure):
    _fields_ = [
        ("rank", c_int),
        ("size", c_int),
        ("world_size", c_int),
        ("world_ranks", POINTER(c_int)),
        ("machine", c_char_p),
        ("store_address", c_char_p),
        ("own_address", c_char_p),
        ("has_remote_peers", c_bool),
        ("timeout_seconds", c_double),
        ("token", c_char_p),
        ("drills", c_char_p),
        ("label", c_char_p),
        ("share", Share),
    ]


_CALL = [c_void_p, c_char_p]
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "open": (c_void_p, []),
    "connect": (c_char_p, [c_void_p, POINTER(Settings)]),
    "tend": (None, _CALL),
    "abort": (None, [c_void_p]),
    "close": (None, [c_void_p]),
    "barrier": (c_char_p, _CALL),
    "sum": (c_char_p, [*_CALL, c_void_p, c_void_p, c_int64, c_char_p, c_bool, c_int]),
    "broadcast": (c_char_p, [*_CALL, c_void_p, c_size_t, c_int]),
    "all_gather": (c_char_p, [*_CALL, c_void_p, c_void_p, c_size_t]),
    "all_to_all": (c_char_p, [*_CALL, c_void_p, POINTER(c_size_t), c_void_p, POINTER(c_size_t)]),
    "add_carrier": (None, [c_void_p, c_char_p, CarrierRun]),
    "carrier_begin": (c_char_p, [*_CALL, POINTER(c_bool)]),
    "carrier_judge": (
        c_char_p,
        [
            *_CALL,
            ctypes.c_uint64,
            c_void_p,
            c_size_t,
            c_void_p,
            c_size_t,
            c_size_t,
            c_char_p,
            POINTER(c_bool),
        ],
    ),
    "carrier_tap": (None, [c_void_p, c_int, c_void_p, c_size_t]),
    "piece_elements": (c_int64, []),
    "link_timeout_seconds": (c_double, []),
}


@functools.cache
def load() -> ctypes.CDLL:
    """Takes the library of the program that goes with this package: installed, or as built."""
    folder = find_program().resolve().parent
    files = [folder.parent / "lib/lockstep" / _FILE, folder / _FILE]
    try:
        library = ctypes.CDLL(str(next((file for file in files if file.exists()), files[0])))
    except OSError as error:
        raise Error(f"{error}; install Lockstep's wheel again") from None
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, f"lockstep_{name}")
        function.restype, function.argtypes = result, arguments
    return library


class Handle:
    """A group in the library. `label` begins its messages."""

    def __init__(self, label: str) -> None:
        self.library = load()
        self.address: int = self.library.lockstep_open()
        self.label = label
        self._answer = b""

    def check(self, error: bytes | None) -> None:
        if error is not None:
            raise DistBackendError(self.label + error.decode(errors="replace"))

    def answer(self, place: Any, text: str) -> None:
        """Ends a callback. The text has to outlive it."""
        place[0] = self._answer = text.encode(errors="replace")
