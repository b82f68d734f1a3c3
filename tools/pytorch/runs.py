"""Runs Lockstep and reads its run folder. Does not import PyTorch."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

type Settings = dict[str, Any]

WORKLOADS = Path(__file__).resolve().parents[2] / "configs" / "workloads"


@dataclass(frozen=True)
class Finished:
    """A command that succeeded."""

    started: float  # Unix time.
    peak_mib: float  # The largest resident set among its processes, shared pages included.


def run(command: list[str], environment: dict[str, str] | None = None) -> Finished:
    """Runs a command quietly, and exits with its output if it fails."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.time()
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()}")
    return Finished(started, usage.ru_maxrss / 1024)


def train(program: str, job: Path, folder: Path, ranks: int, settings: Settings) -> Finished:
    command = [program, "train", str(job), "-n", str(ranks), "--output", str(folder), "--overwrite"]
    for key, value in settings.items():
        command += ["--set", f"{key}={json.dumps(value)}"]
    return run(command)


def read_events(metrics: Path, kind: str) -> list[Settings]:
    events = [json.loads(line) for line in metrics.read_text().splitlines()]
    return [event for event in events if event["event"] == kind]


def read_job(path: Path) -> Settings:
    job: Settings = yaml.safe_load(path.read_text())
    return job
