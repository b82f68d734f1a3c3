"""Times Lockstep and PyTorch DDP in turn on the same jobs: 2 ranks, 1 thread each."""

import argparse
import os
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median

from runs import (
    IMAGE_WORKLOADS,
    Finished,
    describe_machine,
    read_events,
    read_job,
    run,
    torchrun_command,
    train,
)

RANKS = 2
WARMUP_STEPS = 20


@dataclass(frozen=True)
class Measurement:
    step_ms: float
    launch_seconds: float  # From starting the command to the end of step 1.
    peak_mib: float
    loss: float  # Over the last steps, to show that both contenders do the same training.


def measure(finished: Finished, metrics: Path) -> Measurement:
    steps = read_events(metrics, "step")
    elapsed = steps[-1]["time"] - steps[WARMUP_STEPS - 1]["time"]
    return Measurement(
        step_ms=1000 * elapsed / (len(steps) - WARMUP_STEPS),
        launch_seconds=steps[0]["time"] - finished.started,
        peak_mib=finished.peak_mib,
        loss=fmean(step["loss"] for step in steps[-WARMUP_STEPS:]),
    )


def run_ddp(job: Path, metrics: Path, flags: list[str]) -> Measurement:
    worker = [str(Path(__file__).with_name("ddp_worker.py")), str(job), str(metrics), *flags]
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONDONTWRITEBYTECODE": "1"}
    return measure(run(torchrun_command(RANKS) + worker, os.environ | settings), metrics)


def compare(program: str, job: Path, rounds: int, steps: int) -> dict[str, list[Measurement]]:
    results: dict[str, list[Measurement]] = defaultdict(list)
    settings = {"train.steps": WARMUP_STEPS + steps, "data.eval": None, "cluster.threads": 1}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        for _ in range(rounds):
            finished = train(program, job, folder, RANKS, settings)
            results["Lockstep"].append(measure(finished, folder / "metrics.jsonl"))
            resolved = folder / "job.yaml"
            peers: dict[str, list[str]] = {"DDP": []}
            if any(layer["type"] == "conv2d" for layer in read_job(resolved)["model"]["layers"]):
                peers["DDP, channels-last"] = ["--channels-last"]
            for name, flags in peers.items():
                results[name].append(run_ddp(resolved, Path(scratch, "ddp.jsonl"), flags))
    return results


def report(job: Path, results: dict[str, list[Measurement]]) -> None:
    print(
        f"\n{job.name:20} {'ms/step':>8} {'range':>13} {'launch s':>9} {'MiB/rank':>9} {'loss':>6}"
    )
    step_ms = {}
    for name, measurements in results.items():
        times = [m.step_ms for m in measurements]
        step_ms[name] = median(times)
        print(
            f"{name:20} {step_ms[name]:8.2f} {f'{min(times):.1f}-{max(times):.1f}':>13}"
            f" {median(m.launch_seconds for m in measurements):9.2f}"
            f" {max(m.peak_mib for m in measurements):9.0f}"
            f" {median(m.loss for m in measurements):6.3f}"
        )
    ours = step_ms.pop("Lockstep")
    print(
        f"Lockstep runs at {min(step_ms.values()) / ours:.2f} times the best DDP's speed",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("jobs", nargs="*", type=Path, help="default: the CNN and the MLP")
    parser.add_argument("--lockstep", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each contender")
    parser.add_argument("--steps", type=int, default=200, help="timed steps in a run")
    arguments = parser.parse_args()

    print(f"{describe_machine()}, PyTorch {version('torch')}")
    print(f"Medians of {arguments.rounds} runs of {arguments.steps} steps after {WARMUP_STEPS}")
    for job in arguments.jobs or IMAGE_WORKLOADS:
        report(job, compare(arguments.lockstep, job, arguments.rounds, arguments.steps))


if __name__ == "__main__":
    main()
