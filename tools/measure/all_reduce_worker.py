"""One rank of a peer's all-reduce, timed as `lockstep bench` times its own.

Usage: all_reduce_worker.py (gloo | lockstep | mpi) ITERATIONS BYTES...
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

WARMUPS = 5


@dataclass(frozen=True)
class Library:
    rank: int
    size: int
    # Gives a call that sums that array in place.
    summing: Callable[[Any], Callable[[], object]]


def start_torch(backend: str) -> Library:
    import torch
    import torch.distributed as dist

    import lockstep.distributed  # noqa: F401

    def summing(array: Any) -> Callable[[], object]:
        tensor = torch.from_numpy(array)
        return lambda: dist.all_reduce(tensor)

    dist.init_process_group(backend)
    return Library(dist.get_rank(), dist.get_world_size(), summing)


def start_mpi() -> Library:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    return Library(world.rank, world.size, lambda a: lambda: world.Allreduce(MPI.IN_PLACE, a))


def measure(library: Library, size: int, iterations: int) -> float:
    """The median of the slowest rank's times."""
    values = np.ones(size // 4, np.float32)
    reduce, meet = library.summing(values), library.summing(np.zeros(1, np.int32))
    reduce()
    if not (values == library.size).all():
        sys.exit("the sum came out wrong")
    values[:] = 0
    times = np.zeros((WARMUPS + iterations, library.size))
    for row in times:
        meet()
        meet()
        start = time.perf_counter()
        reduce()
        row[library.rank] = time.perf_counter() - start
    library.summing(times)()
    return float(median(times[WARMUPS:].max(axis=1)))


def main() -> None:
    library = start_mpi() if sys.argv[1] == "mpi" else start_torch(sys.argv[1])
    for size in map(int, sys.argv[3:]):
        seconds = measure(library, size, int(sys.argv[2]))
        if library.rank == 0:
            print(json.dumps({"bytes": size, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
