"""Runs the real program for the checks in this folder."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

BUILT = Path(os.environ["LOCKSTEP_BIN"])
LOCKSTEP = BUILT / "launcher/lockstep"
TIMEOUT = 120  # Seconds.

JOB = """
data:
  train: {format: npy, inputs: x.npy, targets: y.npy}
  eval: {format: npy, inputs: x.npy, targets: y.npy}
model:
  layers: [{type: linear, out_features: 1}]
loss: {type: bce_with_logits}
optimizer: {type: sgd, lr: 0.1}
train: {batch_size: 8, steps: 30, eval_every_steps: 5}
"""


def write_job(folder: Path) -> None:
    inputs = np.random.default_rng(1).normal(size=(64, 4)).astype(np.float32)
    np.save(folder / "x.npy", inputs)
    np.save(folder / "y.npy", (inputs[:, :1] > 0).astype(np.float32))
    (folder / "job.yaml").write_text(JOB)


def lockstep(folder: Path, *arguments: str) -> None:
    result = subprocess.run(
        [LOCKSTEP, *arguments], cwd=folder, capture_output=True, text=True, timeout=TIMEOUT
    )
    assert result.returncode == 0, result.stderr


def train(folder: Path, run: str, flags: str = "") -> None:
    lockstep(folder, "train", "job.yaml", "-n", "2", "--output", run, *flags.split())


@contextmanager
def started(
    command: list[str | Path], log: Path, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(TIMEOUT)


def wait_for[T](find: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + TIMEOUT
    while not (found := find()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def events(run: Path, kind: str) -> list[dict[str, Any]]:
    metrics = run / "metrics.jsonl"
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]
