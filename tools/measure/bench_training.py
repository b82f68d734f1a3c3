"""Times Lockstep's training, and says how long any contender trains."""

import math
import os
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from bench_jobs import Job
from bench_rig import OURS, Rig
from runs import Settings, read_events, read_job, train
from total_memory import MemoryWatch, children

PROBE_STEPS = 3
FEWEST_STEPS = 3
WARMUP_SECONDS = 0.3
CHECK_PERIOD = 100  # By default, the steps from one audit and snapshot to the next.
CHECK_SECONDS = 0.05  # The ranks hash and compare a snapshot while the next steps run.

# Every contender takes the same batches, all of one shape. A run may be shorter than the job's
# warm-up.
TIMING: Settings = {
    "device": "cpu",
    "data.eval": None,
    "data.shuffle": False,
    "data.drop_last": True,
    "schedule.warmup_steps": 0,
}


@dataclass(frozen=True)
class Launch:
    """A contender's first steps, which are not timed."""

    seconds: float  # To the end of step 1.
    total_mib: float


@dataclass(frozen=True)
class Timing:
    """One run of one contender."""

    step_ms: float
    losses: list[float]  # From the contender's first step.
    checks_ms: float = 0  # The part of `step_ms` that is due to audits and snapshots.


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float  # Of the timed steps in one run, unless `steps` is given.
    steps: int | None

    def timed_steps(self, step_seconds: float) -> int:
        return self.steps or max(FEWEST_STEPS, round(self.seconds / step_seconds))


def checks_every(steps: int) -> Settings:
    return {"checks.audit_every_steps": steps, "checks.replicas_every_steps": steps}


def run_lockstep(
    program: str, job: Job, folder: Path, steps: int, ranks: int | None = None, threads: int = 1
) -> list[Settings]:
    """Gives the steps' events. `ranks` replaces the job's."""
    settings = TIMING | job.settings | {"train.steps": steps, "cluster.threads": threads}
    train(program, job.path, folder, ranks or job.ranks, settings)
    return read_events(folder / "metrics.jsonl", "step")


@dataclass(frozen=True)
class Plan:
    """How a build of Lockstep runs a job.

    Where 100 steps would take too long, the audit and the snapshot come sooner, and each step is
    charged a hundredth of their cost.
    """

    job: Job
    resolved: Settings  # With Lockstep's defaults filled in.
    launch: Launch
    warmups: int
    check_period: int
    check_steps: int  # How many steps a check holds up.
    steps: int

    def run(self, rig: Rig, program: str, ranks: int | None = None, threads: int = 1) -> Timing:
        job = self.job.changed(checks_every(self.check_period))
        events = run_lockstep(program, job, rig.scratch / "run", self.steps, ranks, threads)
        plain: list[float] = []
        held_up: list[float] = []
        for before, event in pairwise(events[self.warmups - 1 :]):
            checks, since = divmod(before["step"], self.check_period)
            times = held_up if checks and since < self.check_steps else plain
            times.append(1000 * (event["time"] - before["time"]))
        checks_ms = max(0, fmean(held_up) - fmean(plain)) * self.check_steps / CHECK_PERIOD
        return Timing(fmean(plain) + checks_ms, [event["loss"] for event in events], checks_ms)


def first_weights(rig: Rig, plan: Plan) -> Path:
    """Those that Lockstep starts from, which a step at a rate of 0 leaves as they are."""
    folder = plan.resolved["model"].get("pretrained", plan.resolved["model"].get("graph"))
    if folder and (published := Path(folder, "model.safetensors")).exists():
        return published
    still = plan.job.changed({"optimizer.lr": 0, "schedule": None})
    run_lockstep(rig.programs[OURS], still, rig.scratch / "start", 1)
    return rig.scratch / "start" / "model.safetensors"


def make_plan(rig: Rig, program: str, job: Job, effort: Effort) -> Plan:
    """Takes a few steps, to learn how many fill the time.

    They include an audit, a snapshot and the last save, so they also give the peak of memory.
    """
    folder, probe = rig.scratch / "run", job.changed(checks_every(PROBE_STEPS - 1))
    others = children(os.getpid())
    with MemoryWatch(lambda: children(os.getpid()) - others) as memory:
        started = time.time()
        ends = [event["time"] for event in run_lockstep(program, probe, folder, PROBE_STEPS)]
    seconds = min(end - start for start, end in pairwise(ends))
    warmups = math.ceil(WARMUP_SECONDS / seconds)
    wanted = warmups + effort.timed_steps(seconds)
    period = min(CHECK_PERIOD, wanted)
    check_steps = min(math.ceil(CHECK_SECONDS / seconds), math.ceil(period / 5))
    steps = math.ceil(wanted / period) * period + check_steps
    resolved = read_job(folder / "job.yaml")
    resolved["train"]["steps"] = steps
    launch = Launch(ends[0] - started, memory.peak_mib)
    return Plan(job, resolved, launch, warmups, period, check_steps, steps)
