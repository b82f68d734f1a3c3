"""The four collectives from which all others are made, and the host's way to do them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_size_t
from typing import Protocol

import torch
from torch import Tensor

from lockstep.distributed.library import Handle

SUMMED_TYPES = {
    getattr(torch, name): name.encode() for name in ("float16", "bfloat16", "float32", "float64")
}


class Mover(Protocol):
    """All tensors are contiguous, and on one device. A call returns with a checked result."""

    def sum(self, call: bytes, source: Tensor, target: Tensor, divisor: int) -> None:
        """Takes SUMMED_TYPES. A smaller target gets this rank's slice, and may be that slice."""

    def broadcast(self, call: bytes, data: Tensor, root: int) -> None: ...

    def all_gather(self, call: bytes, source: Tensor, target: Tensor) -> None:
        """The source may be this rank's part of the target."""

    def all_to_all(
        self, call: bytes, source: Tensor, sent: Sequence[int], target: Tensor, got: Sequence[int]
    ) -> None:
        """`sent` and `got` are elements, by rank. The tensors do not overlap."""


def overwrite(target: Tensor, values: Tensor) -> None:
    """Autograd takes no notice, as with any back end."""
    with torch.inference_mode():
        target.data.copy_(values.view(target.shape))


class Host:
    """Has the library move tensors in host memory."""

    def __init__(self, handle: Handle) -> None:
        self._library, self._group, self._check = handle.library, handle.address, handle.check

    def barrier(self, call: bytes) -> None:
        self._check(self._library.lockstep_barrier(self._group, call))

    def sum(self, call: bytes, source: Tensor, target: Tensor, divisor: int) -> None:
        count, dtype = target.numel(), SUMMED_TYPES[target.dtype]
        places, scatters = (source.data_ptr(), target.data_ptr()), source.numel() > count
        self._check(
            self._library.lockstep_sum(self._group, call, *places, count, dtype, scatters, divisor)
        )

    def broadcast(self, call: bytes, data: Tensor, root: int) -> None:
        self._check(
            self._library.lockstep_broadcast(self._group, call, data.data_ptr(), data.nbytes, root)
        )

    def all_gather(self, call: bytes, source: Tensor, target: Tensor) -> None:
        places = source.data_ptr(), target.data_ptr()
        self._check(self._library.lockstep_all_gather(self._group, call, *places, source.nbytes))

    def all_to_all(
        self, call: bytes, source: Tensor, sent: Sequence[int], target: Tensor, got: Sequence[int]
    ) -> None:
        arguments = [
            argument
            for tensor, counts in ((source, sent), (target, got))
            for argument in (
                tensor.data_ptr(),
                (c_size_t * len(counts))(*(count * tensor.itemsize for count in counts)),
            )
        ]
        self._check(self._library.lockstep_all_to_all(self._group, call, *arguments))


@contextmanager
def _arriving_in(target: Tensor) -> Iterator[Tensor]:
    on_host = torch.empty_like(target, device="cpu")
    yield on_host
    overwrite(target, on_host)


class Staged:
    """Moves a device's tensors through host memory."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def sum(self, call: bytes, source: Tensor, target: Tensor, divisor: int) -> None:
        with _arriving_in(target) as result:
            self._host.sum(call, source.cpu(), result, divisor)

    def broadcast(self, call: bytes, data: Tensor, root: int) -> None:
        on_host = data.cpu()
        self._host.broadcast(call, on_host, root)
        overwrite(data, on_host)

    def all_gather(self, call: bytes, source: Tensor, target: Tensor) -> None:
        with _arriving_in(target) as result:
            self._host.all_gather(call, source.cpu(), result)

    def all_to_all(
        self, call: bytes, source: Tensor, sent: Sequence[int], target: Tensor, got: Sequence[int]
    ) -> None:
        with _arriving_in(target) as result:
            self._host.all_to_all(call, source.cpu(), sent, result, got)
