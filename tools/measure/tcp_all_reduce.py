"""Times all-reduce over TCP on loopback in Lockstep, with and without TLS, Gloo and Open MPI."""

import argparse
import socket
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from runs import (
    Settings,
    all_reduce_command,
    describe_machine,
    mpirun_command,
    read_records,
    torchrun_command,
)

SIZES_MIB = [1, 4, 16, 64]
ITERATIONS = 30


def as_machines(command: list[str], count: int) -> list[list[str]]:
    """Lockstep encrypts only between machines, so each launcher takes a host name of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = [f"--nodes={count}", f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"]
    return [["env", f"LOCKSTEP_HOST_NAME=host{n}", *command, *cluster] for n in range(count)]


def run_together(commands: list[list[str]], settings: dict[str, str]) -> list[Settings]:
    """Gives the first command's records."""
    with ThreadPoolExecutor(len(commands)) as pool:
        first, *_ = pool.map(lambda command: read_records(command, settings), commands)
    return first


def commands(program: str, ranks: int) -> dict[str, list[list[str]]]:
    """Each contender prints a JSON line with `bytes` and `seconds` for each size."""
    sizes = [size << 20 for size in SIZES_MIB]
    worker = str(Path(__file__).with_name("all_reduce_worker.py"))
    plan = [str(ITERATIONS), *map(str, sizes)]
    mpirun = mpirun_command(ranks, {"btl": "tcp,self", "btl_tcp_if_include": "lo"})
    mpirun.append("--use-hwthread-cpus")
    lockstep = all_reduce_command(program, 1, "tcp", sizes, ITERATIONS)
    return {
        "With TLS": as_machines(lockstep, ranks),
        "No TLS": as_machines([*lockstep, "--insecure"], ranks),
        "Gloo": [[*torchrun_command(ranks), worker, "gloo", *plan]],
        "Open MPI": [[*mpirun, sys.executable, "-B", worker, "mpi", *plan]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench-tcp", description=__doc__)
    parser.add_argument("--lockstep", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each contender")
    arguments = parser.parse_args()

    contenders = commands(arguments.lockstep, arguments.ranks)
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
    for _ in range(arguments.rounds):
        for name, processes in contenders.items():
            for record in run_together(processes, settings):
                seconds[name, record["bytes"] >> 20].append(record["seconds"])

    print(f"{describe_machine()}; {arguments.ranks} ranks; ms, median of {arguments.rounds} runs")
    print("Gloo and Open MPI do not encrypt. The ratios are speeds beside the better of the two.")
    print(f"{'MiB':>4}", *(f"{name:>9}" for name in [*contenders, "With TLS", "No TLS"]))
    for size in SIZES_MIB:
        times = [1000 * median(seconds[name, size]) for name in contenders]
        ratios = [min(times[2:]) / ours for ours in times[:2]]
        print(f"{size:4}", *(f"{ms:9.2f}" for ms in times), *(f"{r:8.2f}x" for r in ratios))


if __name__ == "__main__":
    main()
