"""Times a job, compares a rank's memory with the plan, and profiles it in a second run."""

import json
import math
import subprocess
import sys
from itertools import batched
from statistics import fmean, median

from jobs import TIMED
from part import SKIPPED, Part, Training, report
from runs import Settings

DRIVER_GIB = 2  # What a plan leaves to the driver, as docs/commands.md says.
PROFILED_WINDOWS = 2


def measure_gpu_gib(pid: int) -> float | None:
    """A worker allocates before its first step and frees nothing, so this is its peak."""
    query = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True).stdout
    except FileNotFoundError:
        return None
    mib = dict(line.partition(", ")[::2] for line in lines.splitlines()).get(str(pid), "")
    return int(mib) / 1024 if mib.isdigit() else None


def judge_memory(plan: Settings, measured: float | None) -> bool:
    planned: float = plan["device_bytes"] / 2**30
    if measured is None:
        report(f"memory: {planned:.2f} GiB planned; nvidia-smi does not list the worker")
        return True
    is_within = measured <= planned + DRIVER_GIB
    verdict = "" if is_within else f", which is OVER the {DRIVER_GIB} GiB that it is left"
    report(f"memory: {planned:.2f} GiB planned, {measured:.2f} with the driver's{verdict}")
    return is_within


def time_steps(part: Part, settings: Settings) -> tuple[bool, float | None]:
    """Gives whether the job was sound, and its memory."""
    job = part.job
    training = Training(part, "timed", settings | {"train": settings["train"] | {"steps": 10**9}})
    training.wait_for(lambda: len(training.events("step")) >= job.steps)
    memory = measure_gpu_gib(training.worker_pids[0]) if part.device == "cuda" else None
    steps = training.events("step")[: job.steps]
    windows = [fmean(step["seconds"] for step in window) for window in batched(steps, job.window)]
    seconds = median(windows[job.warmup_windows :])
    part.step_seconds_file.write_text(str(seconds))
    first, last = steps[0]["loss"], steps[-1]["loss"]
    report(f"{job.describe_speed(seconds)} ({job.describe()}); loss {first:.2f} to {last:.2f}")
    has_no_fault = training.report_incidents()
    training.end()
    return has_no_fault and math.isfinite(last) and (part.is_tiny or last < first), memory


def profile(part: Part, settings: Settings) -> None:
    """The launcher prints the table as it ends."""
    train = settings["train"] | {"steps": 2 * PROFILED_WINDOWS * part.job.window}
    training = Training(part, "profiled", settings | {"train": train}, "--profile")
    training.wait_for((training.folder / "trace.json").exists)
    training.end()


def main() -> int:
    part = Part(__doc__, TIMED)
    batches = 2 if part.job.config else 100
    settings = part.job.settings(part.job.write_data(part.scratch, batches))
    command = part.command("check", "planned", settings, "--json")
    check = subprocess.Popen(command, stdout=subprocess.PIPE, env=part.environment)
    part.wait_for_turn()
    try:
        is_sound, memory = time_steps(part, settings)
    except SystemExit:
        if json.loads(check.communicate()[0] or "{}").get("fits", True):
            raise
        report("the job does not fit this machine")
        return SKIPPED
    profile(part, settings)
    is_within_plan = judge_memory(json.loads(check.communicate()[0]), memory)
    return 0 if is_sound and is_within_plan else 1


if __name__ == "__main__":
    sys.exit(main())
