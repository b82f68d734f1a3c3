"""Requires that a reproducible job writes the same weights with a sharded state as without.

One sharded run is undisturbed. Another loses a rank, takes its replacement in, stops and resumes.
"""

import os
import signal
import sys
from dataclasses import replace

from jobs import SHARDED, Job
from part import Part, Training, report
from runs import Settings

BATCHES = 5
STEPS_BETWEEN = 3  # The fewest from one disturbance to the next.


def start(part: Part, name: str, job: Job, data: Settings, steps: int, *flags: str) -> Training:
    settings = job.settings(data) | {"cluster": {"max_restarts": 1}}
    settings["train"]["steps"] = steps
    return Training(part, name, settings, *flags)


def wait_for_steps(training: Training, ranks: int, lost_pid: int | None = None) -> None:
    """Returns once a whole group without the lost worker has made some steps."""

    def has_made_them() -> bool:
        for group in training.events("membership"):
            pids = [rank["pid"] for rank in group["ranks"]]
            if len(pids) == ranks and lost_pid not in pids:
                steps = [step for step in training.events("step") if step["time"] > group["time"]]
                return len(steps) >= STEPS_BETWEEN
        return False

    training.wait_for(has_made_them)


def disturb(part: Part, name: str, data: Settings) -> int:
    """Gives the step after which the job stopped. It has no end that could precede the kill."""
    training = start(part, name, part.job, data, 10**9)
    wait_for_steps(training, part.job.ranks)
    lost_pid = training.worker_pids[-1]
    os.kill(lost_pid, signal.SIGKILL)
    wait_for_steps(training, part.job.ranks, lost_pid)
    training.process.terminate()
    training.process.wait()
    return int(training.events("step")[-1]["step"])


def main() -> int:
    part = Part(__doc__, SHARDED, "-shards")
    data = part.job.write_data(part.scratch, BATCHES)
    steps = disturb(part, "disturbed", data) + STEPS_BETWEEN
    whole = start(part, "unsharded", replace(part.job, is_sharded=False), data, steps)
    expected = whole.finish().read_bytes()
    report(f"{steps} steps ({part.job.describe()})")
    passed = whole.report_incidents()
    for name, flags, kills in (("undisturbed", [], 0), ("disturbed", ["--resume"], 1)):
        training = start(part, name, part.job, data, steps, *flags)
        is_same = training.finish().read_bytes() == expected
        faults = training.events("fault")
        verdict = "equal" if is_same else "DIFFER from"
        report(f"{name}: the weights {verdict} the unsharded run's")
        for fault in faults:
            report(f"fault: {fault['message']}")
        passed &= is_same and len(faults) == kills
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
