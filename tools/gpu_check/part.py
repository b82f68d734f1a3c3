"""What `run` gives a script, and how the script runs Lockstep and reports. It needs no packages."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from jobs import Job
from runs import Settings, read_events, read_resolved_job

LOCKSTEP = Path(__file__).resolve().parents[2] / "bin" / "lockstep"
SKIPPED = 77  # The exit status that `run` takes for a part that cannot apply.


def report(line: str) -> None:
    """Puts a line into the table."""
    print(f">> {line}", flush=True)


def wait_until(condition: Callable[[], bool]) -> None:
    """It has no deadline, as `run` ends a part that takes too long."""
    while not condition():
        time.sleep(0.05)


class Part:
    """One process of a row, which works on one of `jobs`."""

    def __init__(self, description: str | None, jobs: dict[str, Job], suffix: str = "") -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("job", choices=jobs)
        parser.add_argument("--variant", help="of PyTorch's settings")
        parser.add_argument("--device", choices=("cuda", "cpu"), required=True)
        parser.add_argument("--size", choices=("full", "tiny"), required=True)
        parser.add_argument("--gpu-mib", type=int, required=True, help="0 if it is unknown")
        parser.add_argument("--libraries", required=True, help="LD_LIBRARY_PATH for Lockstep")
        parser.add_argument("--scratch", type=Path, required=True)
        parser.add_argument("--logs", type=Path, required=True, help="has a folder for each row")
        arguments = parser.parse_args()
        self.variant: str | None = arguments.variant
        self.device: str = arguments.device
        self.is_tiny: bool = arguments.size == "tiny"
        self.scratch: Path = arguments.scratch
        self.logs: Path = arguments.logs / (arguments.job + suffix)
        # Lockstep's row leaves its figure here for PyTorch's.
        self.step_seconds_file: Path = arguments.logs / arguments.job / "step-seconds.txt"
        self.environment = os.environ | {"LD_LIBRARY_PATH": arguments.libraries}
        job = jobs[arguments.job]
        job = job.tiny() if self.is_tiny else job.fitted(arguments.gpu_mib)
        lacks_precision = self.device == "cpu" and job.precision == "tf32"
        self.job: Job = replace(job, precision="fp32") if lacks_precision else job

    def wait_for_turn(self) -> None:
        """Returns once no other part uses the device."""
        wait_until((self.scratch / "turn").exists)

    def command(self, verb: str, name: str, settings: Settings, *flags: str) -> list[str]:
        """Writes the job file, and gives the command for the job's ranks."""
        file = self.scratch / f"{name}.yaml"
        file.write_text(json.dumps({"device": self.device} | settings))
        return [str(LOCKSTEP), verb, str(file), "-n", str(self.job.ranks), *flags]

    def resolve(self, data: Settings) -> Settings:
        """Gives the job with Lockstep's defaults, from one step of its tiny form on the CPU."""
        tiny, folder = replace(self.job.tiny(), precision="fp32"), self.scratch / "tiny"
        folder.mkdir()
        settings = tiny.settings(tiny.write_data(folder, batches=1))
        settings |= {"device": "cpu", "cluster": {"threads": 1, "bind_cores": False}}
        settings["train"]["steps"] = 1
        command = self.command("train", "tiny", settings, "--output", str(folder / "run"))
        subprocess.run(command, env=self.environment, check=True)
        job = read_resolved_job(folder / "run" / "job.yaml")
        job["data"]["train"] = data
        job["model"].get("config", {}).update(self.job.config)
        return job


class Training:
    """A job in Lockstep. Its console, rank logs and metrics are kept in the row's folder `name`."""

    def __init__(self, part: Part, name: str, settings: Settings, *flags: str) -> None:
        self.folder, self.logs = part.scratch / name, part.logs / name
        self.logs.mkdir(parents=True, exist_ok=True)
        settings = {"cluster": {"max_restarts": 0}} | settings
        command = part.command("train", name, settings, "--output", str(self.folder), *flags)
        shutil.copy(part.scratch / f"{name}.yaml", self.logs / "job.yaml")
        with (self.logs / "console.log").open("a") as console:
            self.process = subprocess.Popen(
                command, stdout=console, stderr=console, env=part.environment
            )

    def events(self, kind: str) -> list[Settings]:
        return read_events(self.folder / "metrics.jsonl", kind)

    @property
    def worker_pids(self) -> list[int]:
        return [rank["pid"] for rank in self.events("membership")[-1]["ranks"]]

    def wait_for(self, condition: Callable[[], bool]) -> None:
        """Exits with the job's last words if it ends first."""
        wait_until(lambda: self.process.poll() is not None or condition())
        if not condition():
            last_words = (self.logs / "console.log").read_text().strip().rpartition("\n")[2]
            sys.exit(f"Lockstep ended with {self.process.returncode}: {last_words}")

    def report_incidents(self) -> bool:
        """Reports each fall-back and fault so far. Returns whether there was no fault."""
        faults = self.events("fault")
        for event in self.events("fallback") + faults:
            report(f"{event['event']}: {event['message']}")
        return not faults

    def end(self) -> None:
        """Kills the workers if they still run, because saving a large model would take long."""
        shutil.copytree(self.folder / "logs", self.logs, dirs_exist_ok=True)
        for file in (self.folder / "metrics.jsonl", self.folder / "trace.json"):
            if file.exists():
                shutil.copy(file, self.logs)
        for pid in self.worker_pids if self.process.poll() is None else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    def finish(self) -> Path:
        """Waits for the job to succeed, and gives the file of its weights."""
        self.wait_for(lambda: self.process.poll() == 0)
        self.end()
        return self.folder / "model.safetensors"
