"""What a rank can tell of a collective from its own tensors, worked out on their device."""

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.distributed import library

_ROWS_AT_ONCE = 256  # This bounds the memory of a projection.
_CHECKSUM_ROW = 4093  # An odd number of equal words never adds up to 0.


def _nothing() -> Tensor:
    return torch.empty(0, dtype=torch.float64, device="cpu")


@dataclass
class Evidence:
    """As Carrier::Evidence in comm/carrier.h. The tensors are on the host."""

    balance: int = 0
    claims: Tensor = field(default_factory=_nothing)
    results: Tensor = field(default_factory=_nothing)
    first_result: int = 0


def _rows(values: Tensor, length: int) -> list[Tensor]:
    """Cuts values into matrices with rows of that length, and a last with one shorter row."""
    whole = values.numel() // length * length
    matrices = [*values[:whole].view(-1, length).split(_ROWS_AT_ONCE)]
    return [*matrices, values[whole:].view(1, -1)] if whole < values.numel() else matrices


@functools.cache
def _signs(device: torch.device) -> Tensor:
    """They come from a generator of their own, so the script's draws stay as they were."""
    count, source = library.load().lockstep_piece_elements(), torch.Generator().manual_seed(0)
    bits = torch.randint(2, (count,), generator=source, dtype=torch.float64, device="cpu")
    return (2 * bits - 1).to(device)


def project(values: Tensor) -> Tensor:
    """Gives each piece's signed sum and L1 norm, as a row."""
    signs, rows = _signs(values.device), []
    for pieces in _rows(values, len(signs)):
        wide = pieces.to(torch.float64, copy=True)
        rows.append(torch.stack([wide @ signs[: wide.shape[1]], wide.abs_().sum(1)], 1))
    return torch.cat(rows)


def checksum(data: Tensor, sender: int) -> Tensor:
    """Gives a number that changes with any one of the bytes, and with the sender. Its sums wrap."""
    if data.numel() % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-data.numel() % 8)])
    sums = torch.cat([rows.sum(1) for rows in _rows(data.view(torch.int64), _CHECKSUM_ROW)])
    weights = torch.arange(1, 2 * len(sums) + 1, 2, device=sums.device)
    return (sums * weights).sum() * (2 * sender + 1)
