"""Makes torch.distributed's collectives from a Mover's four."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep.distributed.movers import SUMMED_TYPES, Mover, overwrite

COMBINATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _deal(values: Tensor, targets: Sequence[Tensor]) -> None:
    for target, part in zip(targets, values.split([t.numel() for t in targets]), strict=True):
        overwrite(target, part)


def _fill(target: Tensor, write: Callable[[Tensor], Any]) -> None:
    """Calls `write` with the target, or with a contiguous copy that then replaces it."""
    dense = target.contiguous()
    write(dense)
    if dense is not target:
        overwrite(target, dense)


class Collectives:
    """One call of a script's, whose tensors have been checked and may have any strides."""

    def __init__(self, mover: Mover, call: bytes, rank: int, size: int) -> None:
        self._mover, self._call, self._rank, self._size = mover, call, rank, size

    def reduce(self, source: Tensor, target: Tensor, op: str) -> None:
        """A target that is smaller than the source gets this rank's slice."""
        if source.dtype in SUMMED_TYPES and op in ("SUM", "AVG"):
            divisor = self._size if op == "AVG" else 1
            addends = source.contiguous()
            _fill(target, lambda into: self._mover.sum(self._call, addends, into, divisor))
            return
        # Each rank combines one slice, and the movers check the bytes that travel.
        values = _joined([source, source.new_zeros(-source.numel() % self._size)])
        counts = [len(values) // self._size] * self._size
        parts = torch.empty_like(values)
        self._mover.all_to_all(self._call, values, counts, parts, counts)
        result = functools.reduce(COMBINATIONS[op], parts.split(counts))
        if target.numel() == source.numel():
            self._mover.all_gather(self._call, result, values)
            result = values[: target.numel()]
        overwrite(target, result)

    def reduce_each(self, sources: Sequence[Tensor], targets: Sequence[Tensor], op: str) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.reduce(source, target, op)

    def reduce_to(self, root: int, data: Tensor, op: str) -> None:
        self.reduce(data, data if self._rank == root else torch.empty_like(data), op)

    def reduce_scatter(self, sources: Sequence[Tensor], target: Tensor, op: str) -> None:
        self.reduce(_joined(sources), target, op)

    def broadcast(self, data: Tensor, root: int) -> None:
        _fill(data, lambda into: self._mover.broadcast(self._call, into, root))

    def all_gather(self, source: Tensor, target: Tensor) -> None:
        _fill(target, lambda into: self._mover.all_gather(self._call, source.contiguous(), into))

    def all_gather_each(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.all_gather(source, target)

    def all_gather_list(self, source: Tensor, targets: Sequence[Tensor]) -> None:
        gathered = source.new_empty(self._size * source.numel())
        self.all_gather(source, gathered)
        _deal(gathered, targets)

    def all_to_all(self, source: Tensor, sent: list[int], target: Tensor, got: list[int]) -> None:
        is_shared = source.untyped_storage().data_ptr() == target.untyped_storage().data_ptr()
        out = _joined([source]) if is_shared else source.contiguous()
        _fill(target, lambda into: self._mover.all_to_all(self._call, out, sent, into, got))

    def exchange(self, sources: dict[int, Tensor], targets: dict[int, Tensor]) -> None:
        """Both are by peer, in rank order. One of them has a tensor."""
        nothing = next(iter((sources | targets).values())).new_empty(0)
        sent, got = (
            [tensors.get(rank, nothing).numel() for rank in range(self._size)]
            for tensors in (sources, targets)
        )
        arrived = nothing.new_empty(sum(got))
        self._mover.all_to_all(
            self._call, _joined([nothing, *sources.values()]), sent, arrived, got
        )
        _deal(arrived, [nothing, *targets.values()])
