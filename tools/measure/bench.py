"""Times Lockstep beside PyTorch and Open MPI by turns, and prints a summary in Markdown."""

import argparse
import platform
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from bench_all_reduce import measure_all_reduce
from bench_backend import measure_backend
from bench_jobs import IMPORTED, SMOLLM2, Job, fetch_model, import_workload, other_shapes, workloads
from bench_report import Report, spread
from bench_rig import OURS, Rig, two_cores
from bench_scaling import measure_scaling
from bench_steps import measure_steps
from bench_training import Effort
from runs import describe_machine

DEFAULT_PARTS = [
    "mlp",
    "cnn",
    "gpt",
    "resnet18",
    "smollm2",
    "lora",
    *IMPORTED,
    "shard",
    "all-reduce",
    "backend",
    "scaling",
]
PARTS = [*DEFAULT_PARTS, "shapes"]
PRECISIONS = ["bf16", "fp32"]


def part(text: str) -> str:
    if text not in PARTS and not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is no job file, nor one of {', '.join(PARTS)}")
    return text


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1")
    return int(text)


def named_program(text: str) -> tuple[str, str]:
    name, _, program = text.partition("=")
    if not name or not shutil.which(program):
        raise argparse.ArgumentTypeError(f"{text} is not a name, =, and the path of a program")
    return f"{OURS} ({name})", program


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        type=part,
        metavar="PART",
        help=f"a job file, or one of {', '.join(PARTS)} (default: all of these but shapes)",
    )
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        action="append",
        help="of the jobs and the shapes (default: each in turn; shard: bf16)",
    )
    parser.add_argument(
        "--peer-precision",
        choices=PRECISIONS,
        help="of PyTorch (default: the job's, or fp32 on a processor without bf16 instructions)",
    )
    parser.add_argument(
        "--rounds",
        type=count,
        help="runs of each contender (default: 5; scaling and shapes: 3; shard: 1)",
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument(
        "--seconds",
        type=count,
        help="how long the timed steps of a run take (default: 2; scaling and shapes: 1)",
    )
    length.add_argument("--steps", type=count, help="timed steps in a run")
    parser.add_argument(
        "--also",
        type=named_program,
        action="append",
        default=[],
        metavar="NAME=PROGRAM",
        help="another build of Lockstep to time",
    )
    parser.add_argument("--lockstep", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--compilers", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    return parser.parse_intermixed_args()


def installed_version(environment: Path, package: str) -> str:
    record = next((environment / "conda-meta").glob(f"{package}-[0-9]*.json"))
    return record.name.split("-")[-2]


def describe_setting(rig: Rig, minutes: float) -> str:
    ours, peers = rig.compilers.parent, Path(sys.prefix)
    versions = {
        "GCC": installed_version(ours, "gxx"),
        "oneDNN": installed_version(ours, "onednn"),
        "PyTorch": installed_version(peers, "pytorch"),
        "MKL": installed_version(peers, "mkl"),
        "Open MPI": installed_version(peers, "openmpi"),
    }
    lines = [
        f"{describe_machine()}; Linux {platform.release()}; "
        f"{', '.join(map(' '.join, versions.items()))}. The run took {minutes:.1f} minutes."
    ]
    for precision in PRECISIONS:
        if peaks := [peak for peak in rig.peaks if peak.precision == precision]:
            lines.append(
                f"The {peaks[0].instructions} peak for {precision}, measured between rounds, is "
                f"{spread([peak.one_core for peak in peaks])} GFLOP/s on one core and "
                f"{spread([peak.two_cores for peak in peaks])} on two."
            )
    return "\n\n".join(lines)


def main() -> None:
    arguments = parse_arguments()
    parts = list(dict.fromkeys(arguments.parts or DEFAULT_PARTS))
    full = Effort(arguments.rounds or 5, arguments.seconds or 2, arguments.steps)
    brief = Effort(arguments.rounds or 3, arguments.seconds or 1, arguments.steps)
    programs = {OURS: arguments.lockstep} | dict(arguments.also)
    if {"smollm2", "lora", "shard"} & set(parts):
        fetch_model(arguments.cache, SMOLLM2)
    report, started = Report(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        rig = Rig(programs, arguments.compilers, arguments.cache, Path(scratch), two_cores(), [])
        rig.peer_precision = arguments.peer_precision
        known = workloads(rig.scratch, rig.cache)
        shard = known.pop("shard")  # It has more ranks than the others, and a section of its own.
        for name in filter(parts.__contains__, IMPORTED):
            known[name] = import_workload(name, rig.scratch, arguments.lockstep)
        jobs = [known.get(p) or Job(p, Path(p)) for p in parts if p in known or p not in PARTS]
        try:
            for precision in dict.fromkeys(arguments.precision or PRECISIONS):
                measure_steps(rig, report, "Steps", jobs, precision, full)
                if "shapes" in parts:
                    shapes = other_shapes(known)
                    measure_steps(rig, report, "Other shapes", shapes, precision, brief)
            if "shard" in parts:
                once = replace(full, rounds=arguments.rounds or 1)
                for precision in dict.fromkeys(arguments.precision or ["bf16"]):
                    measure_steps(rig, report, "Sharded steps", [shard], precision, once)
            if "all-reduce" in parts:
                measure_all_reduce(rig, report, full.rounds)
            if "backend" in parts:
                measure_backend(rig, report, known["mlp"], full)
            if "scaling" in parts:
                measure_scaling(rig, report, [known["cnn"], known["gpt"]], brief)
        finally:  # A part that fails does not take the finished ones with it.
            if report.sections:
                print(describe_setting(rig, (time.monotonic() - started) / 60), report, sep="\n\n")


if __name__ == "__main__":
    main()
