"""What a rank can tell of a collective from its own tensors, worked out on their device."""

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.distributed import library

_ROWS_AT_ONCE = 256  # This bounds the memory for the widened values.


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
def _draws(device: torch.device) -> tuple[Tensor, Tensor]:
    """Gives a sign and an odd weight for each place in a piece, from a generator of its own."""
    count, source = library.load().lockstep_piece_elements(), torch.Generator().manual_seed(0)
    numbers = torch.randint(2**62, (count,), generator=source, device="cpu").to(device)
    return (numbers % 2 * 2 - 1).double(), numbers | 1


def project(values: Tensor) -> Tensor:
    """Gives each piece's signed sum and L1 norm, as a row."""
    signs, rows = _draws(values.device)[0], []
    for pieces in _rows(values, len(signs)):
        wide = pieces.to(torch.float64, copy=True)
        rows.append(torch.stack([wide @ signs[: wide.shape[1]], wide.abs_().sum(1)], 1))
    return torch.cat(rows)


def checksum(data: Tensor, sender: int) -> Tensor:
    """Gives a number that changes with the bytes, their places and the sender. Its sums wrap.

    The words have 32 bits, so that no change to one is lost by wrapping, even at many receivers.
    """
    if data.numel() % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-data.numel() % 4)])
    weights = _draws(data.device)[1]
    matrices = _rows(data.view(torch.int32), len(weights))
    sums = torch.cat([(rows * weights[: rows.shape[1]]).sum(1) for rows in matrices])
    odd_numbers = torch.arange(1, 2 * len(sums) + 1, 2, device=sums.device)
    return (sums * odd_numbers).sum() * (2 * sender + 1)
