"""Holds the machine code of the CUDA plugin's kernels to budgets, for each kind of GPU.

No GPU is needed. cuobjdump and nvdisasm must be on PATH.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

# A training step spends its time in these bodies, when they work on wide packs.
STREAMING = [
    *(
        "Elementwise",
        "Affine",
        "Cast",
        "Dropout",
        "Epilogue",
        "CopyColumns",
        "AddPositions",
        "Rotate",
    ),
    *("LookUp", "SumFullBlocks", "AddToRows", "CrossEntropyRows", "ColumnParts", "UpdateParts"),
    *("RowNorm", "RowNormGradient", "RmsWeightGradient", "MomentParts"),
    *("NormalizeChannels", "AffineGradientParts", "BatchNormGradient"),
    *("MaxPool", "MaxPoolGradient", "AveragePool", "AveragePoolGradient"),
]
HOT = [rf"On\w+<{body}[<,].*Packing<8" for body in STREAMING]
ATTENTION = [r"\bAttend<", r"\bAttendBackward<"]
CACHE = [r"\bAttendToPages\b"]


@dataclass(frozen=True)
class Kernel:
    name: str
    gpu: str
    code: str

    def uses(self, instruction: str) -> bool:
        return re.search(rf"\b{instruction}\b", self.code) is not None


@dataclass(frozen=True)
class Budget:
    fault: str
    patterns: list[str]
    is_met: Callable[[Kernel], bool]


BUDGETS = [
    Budget(
        "spills to local memory",
        HOT + ATTENTION + CACHE,
        lambda kernel: not kernel.uses("(LDL|STL)"),
    ),
    Budget("has no 16-byte load", HOT, lambda kernel: kernel.uses(r"LDG\.E\.128")),
    Budget("uses no tensor cores", ATTENTION, lambda kernel: kernel.uses("HMMA")),
    # The last of four 4-byte stores shows that a 16-byte store was split.
    Budget("splits a 16-byte store", HOT, lambda kernel: not kernel.uses(r"STG\.E [^;]*\+0xc")),
]


def output_of(*command: str, given: str | None = None) -> str:
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout


def disassemble(plugin: str, demangler: str) -> Iterator[Kernel]:
    listing = output_of("cuobjdump", "--dump-sass", plugin)
    sections = re.split(r"code for (sm_\w+)", listing)
    for gpu, section in zip(sections[1::2], sections[2::2], strict=True):
        functions = re.split(r"Function : (\S+)", section)
        names = output_of(demangler, "--no-params", given="\n".join(functions[1::2])).splitlines()
        for name, code in zip(names, functions[2::2], strict=True):
            yield Kernel(name.replace("lockstep::cuda::", ""), gpu, code)


def find_faults(kernels: list[Kernel]) -> Iterator[str]:
    for budget in BUDGETS:
        for pattern in budget.patterns:
            chosen = [kernel for kernel in kernels if re.search(pattern, kernel.name)]
            if not chosen:
                yield f"no kernel is named like {pattern}"
            yield from (f"{k.gpu} {k.name} {budget.fault}" for k in chosen if not budget.is_met(k))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demangler", default="c++filt")
    parser.add_argument("plugin")
    arguments = parser.parse_args()
    kernels = list(disassemble(arguments.plugin, arguments.demangler))
    faults = list(find_faults(kernels))
    gpus = ", ".join(sorted({kernel.gpu for kernel in kernels}))
    print(*faults, f"{len(kernels)} kernels for {gpus}; {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
