"""What the parts of `./dev bench` share: the programs, the folders and the machine's peaks."""

import os
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from runs import read_records, run

RANKS = 2
OURS = "Lockstep"


@dataclass(frozen=True)
class Peak:
    """GFLOP/s of multiply-adds, with the processor's best instructions for a precision."""

    precision: str
    instructions: str  # FMA, AVX512-BF16 or AMX.
    one_core: float
    two_cores: float


def two_cores() -> list[int]:
    """Two of this process's CPUs, on different cores if it has such."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < RANKS:
        sys.exit(f"the benchmark needs {RANKS} cores, and this process may use {len(allowed)}")

    def core_of(cpu: int) -> str:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.read_text() if siblings.exists() else str(cpu)

    first = allowed[0]
    return [first, next((cpu for cpu in allowed if core_of(cpu) != core_of(first)), allowed[1])]


@dataclass
class Rig:
    programs: dict[str, str]  # Builds of Lockstep by name, OURS first.
    compilers: Path  # The folder of gcc and g++.
    cache: Path
    scratch: Path
    cores: list[int]
    peaks: list[Peak]  # All that have been measured.
    peer_precision: str | None = None  # PyTorch's, if the user has chosen one.

    def compile(self, name: str, *flags: str) -> str:
        """Builds the C program of that name in this folder, and gives its path."""
        source, program = Path(__file__).with_name(f"{name}.c"), str(self.scratch / name)
        run(
            [
                str(self.compilers / "gcc"),
                "-O3",
                "-march=native",
                str(source),
                "-o",
                program,
                *flags,
            ]
        )
        return program

    @cached_property
    def fma_peak(self) -> str:
        return self.compile("fma_peak", "-ffp-contract=fast", "-pthread")

    def measure_peak(self, precision: str = "fp32") -> Peak:
        command = [self.fma_peak, precision, *map(str, self.cores)]
        [one], [two] = read_records(command[:-1]), read_records(command)
        self.peaks.append(Peak(precision, one["instructions"], one["gflops"], two["gflops"]))
        return self.peaks[-1]

    def choose_peer_precision(self, precision: str) -> str:
        """Without instructions for bf16, PyTorch is many times faster in float32."""
        if self.peer_precision:
            return self.peer_precision
        return "fp32" if self.measure_peak(precision).instructions == "FMA" else precision
