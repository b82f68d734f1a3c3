"""Runs the package and the program in a folder of their own. LOCKSTEP_PROGRAM must be set."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "python"))

TIMEOUT = 900  # Seconds.


def make_job(train, model, loss="cross_entropy", steps=3, **data):
    return {
        "data": {"train": train, **data},
        "model": model,
        "loss": {"type": loss},
        "optimizer": {"type": "sgd", "lr": 0.05},
        "train": {"batch_size": 4, "steps": steps},
    }


class JobCase(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(contextlib.chdir(self.folder))
        variables = {"LOCKSTEP_PYTHON": sys.executable, "LOCKSTEP_CACHE": f"{self.folder}/cache"}
        self.enterContext(mock.patch.dict(os.environ, variables))

    def command(self, *arguments, status=0, **variables):
        result = subprocess.run(
            [os.environ["LOCKSTEP_PROGRAM"], *arguments],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        self.assertEqual(result.returncode, status, result.stderr)
        return result

    def predict(self, run, inputs, **variables):
        self.command("predict", run, "--inputs", inputs, "--output", "out.jsonl", **variables)
        return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
