"""A real TensorBoard, with each of its two readers, must show what metrics.jsonl says."""

import html
import json
import os
import re
import shutil
import sys
import tempfile
import time
import unittest
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
from program import BUILT, LOCKSTEP, TIMEOUT, events, started, train, wait_for, write_job

# Messages quote paths.
AWKWARD = "<b>_a_*b*`c`[d](e)&amp;"
KEEP_ALL = "--set checkpoint.every_steps=10 --set checkpoint.keep=9"

type Curves = dict[str, list[tuple[int, float]]]


def go_back_to_step_10(run: Path) -> None:
    """As if the run had been killed, in the middle of an event, with only that checkpoint."""
    (run / "model.safetensors").unlink()
    shutil.rmtree(run / "checkpoints/step-00000030")
    (run / "checkpoints/step-00000020/model.safetensors").write_text("damaged")
    (event_file,) = (run / "tensorboard").glob("events.*")
    os.truncate(event_file, event_file.stat().st_size - 7)


def train_through_a_full_disk(folder: Path) -> None:
    run, log, flag = folder / "full/run", folder / "full.log", folder / "disk-is-full"
    shutil.copy(BUILT / "tests/support/faulty_disk.so", folder)
    flags = "-n 2 --output full/run --set train.steps=1e9 --drill slow:rank=1,ms=50"
    command: list[str | Path] = [
        "env",
        "LD_PRELOAD=./faulty_disk.so",
        LOCKSTEP,
        "train",
        "job.yaml",
    ]
    with started([*command, *flags.split()], log, cwd=folder):
        wait_for(lambda: events(run, "step"))
        flag.touch()
        wait_for(lambda: re.search(r"tensorboard: .*No space(?s:.*)eval at", log.read_text()))
        flag.unlink()
        wait_for(lambda: events(run, "pace"))


def expected_curves(run: Path) -> Curves:
    """The later line stands, and nothing beyond the step at which the run has ended."""
    last = events(run, "step")[-1]["step"]
    curves: dict[str, dict[int, float]] = {}
    for kind, section, names in [
        ("step", "train", ["loss", "lr", "grad_norm", "samples_per_second"]),
        ("eval", "eval", ["loss", "accuracy", "mae", "rmse"]),
        ("pace", "pace", ["fastest", "median", "slowest"]),
    ]:
        for event in events(run, kind):
            if kind == "step":
                event["samples_per_second"] = event["samples"] / event["seconds"]
            for name in names:
                if name in event and event["step"] <= last:
                    curve = curves.setdefault(f"{section}/{name}", {})
                    curve[event["step"]] = float(np.float32(event[name]))
    return {tag: sorted(curve.items()) for tag, curve in curves.items()}


class Board:
    def __init__(self, url: str) -> None:
        self.url = url

    def get(self, route: str, **query: str) -> Any:
        address = f"{self.url}data/plugin/{route}?{urlencode(query)}"
        with build_opener(ProxyHandler({})).open(address, timeout=TIMEOUT) as reply:
            return json.load(reply)

    def series(self, plugin: str, run: str) -> dict[str, Any]:
        tags = self.get(f"{plugin}/tags").get(run, [])
        return {tag: self.get(f"{plugin}/{plugin}", run=run, tag=tag) for tag in tags}

    def view(self, run: str) -> tuple[Curves, list[tuple[int, str]]]:
        """The curves, and each fault's step and rendered words."""
        scalars = self.series("scalars", f"{run}/tensorboard")
        texts = self.series("text", f"{run}/tensorboard/faults")
        return (
            {tag: [(step, value) for _, step, value in curve] for tag, curve in scalars.items()},
            sorted(
                (entry["step"], html.unescape(re.sub("<[^>]*>", "", entry["text"])))
                for entries in texts.values()
                for entry in entries
            ),
        )


class TensorBoard(unittest.TestCase):
    maxDiff = 2000
    folder: Path
    runs = ("rolled_back", AWKWARD, "overwritten", "full/run")

    @classmethod
    def setUpClass(cls) -> None:
        folder = cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        write_job(folder)
        flip = "--drill flip-weight:rank=1,step=20 --set checks.audit_every_steps=10"
        train(folder, "rolled_back", flip)
        # It resumes with other numbers, and ends before the step that it had reached.
        train(folder, AWKWARD, KEEP_ALL)
        go_back_to_step_10(folder / AWKWARD)
        train(folder, AWKWARD, "--resume --set optimizer.lr=0.5 --set train.steps=22")
        train(folder, "overwritten", flip)
        train(folder, "overwritten", "--overwrite --set loss.type=mse --set train.steps=7")
        train_through_a_full_disk(folder)

    def test_the_runs_went_as_planned(self) -> None:
        for run, action, steps in [("rolled_back", "roll_back", 40), (AWKWARD, "warn", 42)]:
            self.assertIn(action, [e["action"] for e in events(self.folder / run, "fault")])
            self.assertGreaterEqual(len(events(self.folder / run, "step")), steps)
        self.assertIn(AWKWARD, events(self.folder / AWKWARD, "fault")[0]["message"])
        self.assertIn("eval/rmse", expected_curves(self.folder / "overwritten"))
        self.assertIn("eval/accuracy", expected_curves(self.folder / "rolled_back"))

    def test_the_default_reader(self) -> None:
        self.check_with("--load_fast=true")

    def test_the_python_reader(self) -> None:
        self.check_with("--load_fast=false")

    def check_with(self, reader: str) -> None:
        log = self.folder / "tensorboard.log"
        flags = "--logdir . --host 127.0.0.1 --port 0 --samples_per_plugin scalars=1000000"
        command: list[str | Path] = [sys.executable, "-m", "tensorboard.main", reader]
        with started([*command, *flags.split()], log, cwd=self.folder) as server:
            pattern = re.compile(r"http://127\.0\.0\.1:\d+/")
            wait_for(lambda: pattern.search(log.read_text()) or server.poll() is not None)
            self.assertIsNone(server.poll(), log.read_text())
            board = Board(pattern.findall(log.read_text())[0])
            deadline = time.monotonic() + TIMEOUT / 2
            for run in self.runs:
                faults = events(self.folder / run, "fault")
                words = sorted((e["step"], f"{e['action']}: {e['message']}") for e in faults)
                expected = (expected_curves(self.folder / run), words)
                while time.monotonic() < deadline:  # It loads in the background.
                    with suppress(HTTPError):
                        if board.view(run) == expected:
                            break
                    time.sleep(0.1)
                self.assertEqual(board.view(run), expected, run)
