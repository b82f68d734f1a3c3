"""Measures what a lost rank, a save, reproducible mode, the checks and the exchanges cost."""

import argparse
import ctypes
import math
import os
import random
import re
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

from runs import (
    IMAGE_WORKLOADS,
    WORKLOADS,
    Settings,
    describe_machine,
    read_events,
    train,
    train_command,
)

HEARTBEAT_TIMEOUT = 2
NO_EVALUATION: Settings = {"data.eval": None, "cluster.threads": 1}


def wait_for[T](find: Callable[[], list[T]]) -> T:
    deadline = time.time() + 60
    while not (found := find()):
        if time.time() > deadline:
            sys.exit("the job has stopped making progress")
        time.sleep(0.1)
    return found[0]


def await_full_group(metrics: Path, ranks: int, after: float) -> Settings:
    """Gives the first group of all ranks that formed after `after`, once it has made some steps."""
    group = wait_for(
        lambda: [
            event
            for event in read_events(metrics, "membership")
            if event["time"] > after and len(event["ranks"]) == ranks
        ]
    )
    wait_for(lambda: [e for e in read_events(metrics, "step") if e["time"] > group["time"]][3:])
    return group


def measure_faults(
    program: str,
    job: Path,
    folder: Path,
    ranks: int,
    fault: signal.Signals,
    trials: int,
    *,
    shards: bool = False,
) -> None:
    settings = NO_EVALUATION | {
        "train.shard": shards,
        "train.steps": 10**9,
        "cluster.max_restarts": trials,
        "cluster.heartbeat_timeout": f"{HEARTBEAT_TIMEOUT}s",
    }
    metrics = folder / "metrics.jsonl"
    delays, longest_steps = [], []
    command = train_command(program, job, folder, ranks, settings)
    moment = time.time()
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as launcher:
        try:
            group = await_full_group(metrics, ranks, moment)
            for trial in range(trials):
                time.sleep(random.uniform(0, 0.2))
                moment = time.time()
                os.kill(group["ranks"][trial % ranks]["pid"], fault)
                group = await_full_group(metrics, ranks, moment)
                formed = min(
                    e["time"] for e in read_events(metrics, "membership") if e["time"] > moment
                )
                later = [e for e in read_events(metrics, "step") if e["time"] > formed]
                delays.append(later[0]["time"] - moment)
                ends = [event["time"] for event in later]
                longest_steps.append(max(b - a for a, b in zip(ends, ends[1:], strict=False)))
        finally:
            launcher.terminate()
    steps = [event["step"] for event in read_events(metrics, "step")]
    print(
        f"{job.name}{', sharded' if shards else ''}, {ranks} ranks, {fault.name} x {trials}:"
        " next step after"
        f" {median(delays):.2f} s (at most {max(delays):.2f}); taking the replacement in holds a"
        f" step for at most {max(longest_steps):.2f} s; {len(steps) - len(set(steps))} steps"
        f" repeated, {max(steps) - len(set(steps))} missing",
        flush=True,
    )


def copy_ms(size: int) -> float:
    """The median time of a plain copy, with other work in between as there is in training."""
    source, target, other = (ctypes.create_string_buffer(n) for n in (size, size, 256 << 20))
    times = []
    for value in range(21):
        ctypes.memset(other, value, len(other))
        ctypes.memset(source, value, size)
        start = time.perf_counter()
        ctypes.memmove(target, source, size)
        times.append(1000 * (time.perf_counter() - start))
    return median(times)


def step_ms(folder: Path) -> list[float]:
    return [1000 * event["seconds"] for event in read_events(folder / "metrics.jsonl", "step")]


def measure_saves(program: str, job: Path, folder: Path, ranks: int) -> None:
    period, saves = 40, 15
    settings = NO_EVALUATION | {
        "train.steps": period * (saves + 1),
        "checkpoint.every_steps": period,
    }
    train(program, job, folder, ranks, settings)
    log = (folder / "logs" / "rank-0.log").read_text()
    pauses = [float(ms) for ms in re.findall(r"wrote step-.* paused for (\S+) ms", log)]
    size = sum(f.stat().st_size for f in max((folder / "checkpoints").iterdir()).iterdir())
    steps = step_ms(folder)
    cycles = [steps[start : start + period] for start in range(period, len(steps), period)]
    extra = [sum(cycle[: period // 2]) - sum(cycle[period // 2 :]) for cycle in cycles]
    copy = copy_ms(size)
    print(
        f"{job.name}, {ranks} ranks, {size / 2**20:.0f} MiB: a save pauses training for"
        f" {median(pauses):.2f} ms, {median(pauses) / copy:.2f} times a copy's {copy:.2f} ms;"
        f" with the writer's use of the cores it costs {median(extra):.0f} ms",
        flush=True,
    )


def compare_steps(
    program: str, job: Path, folder: Path, base: Settings, change: Settings, rounds: int
) -> str:
    """Runs the job on 2 ranks with and without `change`, by turns."""
    pairs = []
    for turn in range(rounds):
        pair = {}
        for changed in (turn % 2 == 0, turn % 2 == 1):
            settings = NO_EVALUATION | {"train.steps": 120} | base | (change if changed else {})
            train(program, job, folder, 2, settings)
            pair[changed] = fmean(step_ms(folder)[20:])
        pairs.append(pair)
    costs = [pair[True] / pair[False] - 1 for pair in pairs]
    return (
        f"{median(costs):+.1%} ({min(costs):+.1%} to {max(costs):+.1%})"
        f" on {median(pair[False] for pair in pairs):.1f} ms a step"
    )


def measure_checks(program: str, job: Path, folder: Path, rounds: int) -> None:
    off: Settings = {
        "checks.reduction": False,
        "checks.replicas_every_steps": 0,
        "checks.audit_every_steps": 0,
    }
    on: Settings = {
        "checks.reduction": True,
        "checks.replicas_every_steps": 100,
        "checks.audit_every_steps": 100,
    }
    cost = compare_steps(program, job, folder, off, on, rounds)
    links = re.findall(r"links of \S+ in (\S+) ms", (folder / "logs" / "rank-0.log").read_text())
    print(f"{job.name}, 2 ranks: the checks cost {cost}; the link check {links[0]} ms", flush=True)


def measure_snapshots(program: str, job: Path, folder: Path, settings: Settings) -> None:
    """Times the pause of a snapshot, with and without an audit, as a share of 100 steps.

    Whole runs are too noisy for a cost of 1%. So the pauses come every few steps, and each is the
    time of the step that includes it less that of the step before.
    """
    period, cycles = 10, 15
    shares = []
    for audits in (0, period):
        checks: Settings = {
            "train.steps": period * (cycles + 1),
            "checks.replicas_every_steps": period,
            "checks.audit_every_steps": audits,
        }
        train(program, job, folder, 2, NO_EVALUATION | settings | checks)
        steps = step_ms(folder)
        pauses = [steps[i] / steps[i - 1] - 1 for i in range(period, len(steps), period)]
        shares.append(median(pauses) / 100)
    print(
        f"{job.name}, 2 ranks: every 100 steps, a snapshot's pause costs {shares[0]:.2%} and an"
        f" audit {shares[1] - shares[0]:.2%}",
        flush=True,
    )


def measure_exchanges(program: str, folder: Path, rounds: int) -> None:
    """Batch norm over the whole batch, beside groups of a rank's share, which need no exchange."""
    base: Settings = {"train.steps": 40, "train.micro_batch_size": 16}
    for role, shape, below in (("inputs", (256, 3, 64, 64), 256), ("targets", (256,), 10)):
        path = folder.with_name(f"{role}.idx")
        header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
        path.write_bytes(header + bytes(random.choices(range(below), k=math.prod(shape))))
        base |= {"data.train.format": "idx", f"data.train.{role}": str(path)}
    job = WORKLOADS / "resnet18.yaml"
    cost = compare_steps(program, job, folder, base, {"train.micro_batch_size": None}, rounds)
    print(f"{job.name}, 2 ranks: batch norm's exchanges cost {cost}", flush=True)


def main() -> None:
    parts = ["faults", "saves", "reproducible", "checks", "audits", "exchanges"]
    parser = argparse.ArgumentParser(prog="./dev bench-recovery", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="default: all")
    parser.add_argument("--lockstep", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=9, help="pairs of runs for each cost")
    arguments = parser.parse_args()
    program, rounds, parts = arguments.lockstep, arguments.rounds, arguments.parts or parts
    cnn, mlp = IMAGE_WORKLOADS
    random.seed(1)

    print(f"{describe_machine()}; heartbeat_timeout {HEARTBEAT_TIMEOUT} s")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        if "faults" in parts:
            for job, ranks in ((cnn, 2), (cnn, 4), (mlp, 2), (mlp, 4)):
                measure_faults(program, job, folder, ranks, signal.SIGKILL, trials=12)
            for job in (cnn, mlp):
                measure_faults(program, job, folder, 4, signal.SIGKILL, trials=12, shards=True)
            measure_faults(program, cnn, folder, 3, signal.SIGSTOP, trials=6)
        if "saves" in parts:
            for job in (cnn, mlp):
                measure_saves(program, job, folder, 2)
        if "reproducible" in parts:
            for size in (64, 16):
                base, change = {"train.micro_batch_size": size}, {"train.reproducible": True}
                cost = compare_steps(program, cnn, folder, base, change, rounds)
                print(f"{cnn.name}, micro-batches of {size}: reproducible costs {cost}", flush=True)
        if "checks" in parts:
            for job in (cnn, mlp):
                measure_checks(program, job, folder, rounds)
        if "audits" in parts:
            corpus = Path(scratch, "corpus.txt")
            corpus.write_bytes(bytes(random.choices(range(32, 127), k=1 << 20)))
            for job in (cnn, mlp):
                measure_snapshots(program, job, folder, {})
            measure_snapshots(
                program, WORKLOADS / "gpt.yaml", folder, {"data.train.path": str(corpus)}
            )
        if "exchanges" in parts:
            measure_exchanges(program, folder, rounds)


if __name__ == "__main__":
    main()
