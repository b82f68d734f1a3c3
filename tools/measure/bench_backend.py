"""Times torch.distributed on Lockstep's back end and on Gloo, by turns."""

import math
import sys
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from bench_all_reduce import KIB, MIB, Timings, describe_size
from bench_jobs import Job
from bench_report import Report, progress, spread, table
from bench_rig import OURS, RANKS, Rig
from bench_training import Effort, first_weights, make_plan
from ddp_peer import DdpPeer
from ddp_variants import Option, Variant, variant_name, variants
from runs import TUNED_MALLOC, read_records, torchrun_command

# Each has its sizes, the calls for one timing, and the target.
BANDS = [
    ([8, KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB], 300, 3.0),
    ([4 * MIB, 16 * MIB, 64 * MIB], 20, 1.0),
]
STEP_TARGET = 1.2
LOSS_TOLERANCE = 1e-3


def measure_sums(report: Report, rounds: int) -> None:
    worker = [*torchrun_command(RANKS), str(Path(__file__).with_name("all_reduce_worker.py"))]
    settings = TUNED_MALLOC | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    timings: Timings = defaultdict(list)
    for number in range(1, rounds + 1):
        progress(f"torch.distributed.all_reduce, round {number}")
        for sizes, calls, _ in BANDS:
            for backend in ("lockstep", "gloo"):
                for record in read_records(
                    [*worker, backend, *map(str, [calls, *sizes])], settings
                ):
                    timings[backend, record["bytes"]].append(1e6 * record["seconds"])
    rows = []
    for sizes, _, target in BANDS:
        speeds = [
            median(timings["gloo", size]) / median(timings["lockstep", size]) for size in sizes
        ]
        for size, speed in zip(sizes, speeds, strict=True):
            cells = [spread(timings[backend, size]) for backend in ("lockstep", "gloo")]
            rows.append([describe_size(size), *cells, f"{speed:.2f}×"])
        report.add_target(
            f"torch.distributed.all_reduce, to {describe_size(sizes[-1])}",
            f"from {min(speeds):.2f}× to {max(speeds):.2f}×",
            f"{target:g}×",
            min(speeds) >= target,
        )
    report.add_section(
        "All-reduce through torch.distributed",
        f"Microseconds (range) for float32 on {RANKS} ranks. Runs of each: {rounds}.",
        table(["Size", OURS, "Gloo", "Speed"], rows),
    )


def measure_ddp(rig: Rig, report: Report, job: Job, effort: Effort) -> None:
    plan = make_plan(rig, rig.programs[OURS], job, effort)
    settings = plan.resolved
    settings["model"]["weights"] = str(first_weights(rig, plan))
    pairs = [((*variant, Option.LOCKSTEP_BACKEND), variant) for variant in variants(settings)]
    times: dict[Variant, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        peers = {
            variant: stack.enter_context(closing(DdpPeer(rig, settings, variant, RANKS)))
            for pair in pairs
            for variant in pair
        }
        for peer in peers.values():
            peer.start()
        for ours, gloo in pairs:
            for mine, theirs in zip(peers[ours].losses, peers[gloo].losses, strict=True):
                if not math.isclose(mine, theirs, rel_tol=LOSS_TOLERANCE):
                    sys.exit(f"{variant_name(ours)} has a loss of {mine}, and Gloo {theirs}")
        for number in range(1, effort.rounds + 1):
            progress(f"{job.name} under DDP, round {number}")
            for variant, peer in peers.items():
                times[variant].append(peer.run(effort).step_ms)
    best_ours, best_gloo = (
        min(median(times[v]) for v in side) for side in zip(*pairs, strict=True)
    )
    speed = best_gloo / best_ours
    report.add_target(
        f"{job.name} under DDP", f"{speed:.2f}×", f"{STEP_TARGET}×", speed >= STEP_TARGET
    )
    rows = [
        [
            variant_name(gloo),
            spread(times[ours]),
            spread(times[gloo]),
            f"{median(times[gloo]) / median(times[ours]):.2f}×",
        ]
        for ours, gloo in pairs
    ]
    report.add_section(
        f"{job.name} under DDP",
        "Milliseconds a step (range). The target compares each back end's fastest variant.",
        table(["Variant", OURS, "Gloo", "Speed"], rows),
    )


def measure_backend(rig: Rig, report: Report, job: Job, effort: Effort) -> None:
    measure_sums(report, effort.rounds)
    measure_ddp(rig, report, job, effort)
