"""lockstep.train and lockstep.Run, without PyTorch."""

import contextlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from fixtures import TIMEOUT, Case

import lockstep
from lockstep.program import find_program

PACKAGE = Path(lockstep.__file__).parent
JOB = {
    "data": {"train": {"format": "npy", "inputs": "x.npy", "targets": "y.npy"}},
    "model": {"layers": [{"type": "linear", "out_features": 3}]},
    "loss": {"type": "cross_entropy"},
    "optimizer": {"type": "sgd", "lr": 0.1},
    "train": {"batch_size": 4, "steps": 5},
}
ENDLESS = f"""
import lockstep
try:
    lockstep.train({JOB!r}, ranks=1, output="run", settings={{"train.steps": 10**8}})
except KeyboardInterrupt:
    raise SystemExit(42)
"""


class NotebookOutput(io.StringIO):
    """Like a notebook's stream, it has no terminal behind it."""


NotebookOutput.__module__ = "ipykernel.iostream"


def wait_until(is_done):
    deadline = time.monotonic() + TIMEOUT
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def events(folder, kind):
    is_there = Path(folder, "metrics.jsonl").exists()
    return [e for e in lockstep.Run(folder).metrics if e["event"] == kind] if is_there else []


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Train(Case):
    def setUp(self):
        super().setUp()
        program = f"{os.environ['LOCKSTEP_BIN']}/launcher/lockstep"
        variables = {"LOCKSTEP_PROGRAM": program, "PYTHONPATH": str(PACKAGE.parent)}
        self.enterContext(mock.patch.dict(os.environ, variables))
        random = np.random.default_rng(0)
        np.save("x.npy", random.normal(size=(16, 4)).astype("f4"))
        np.save("y.npy", random.integers(0, 3, 16))
        Path("my job.yaml").write_text(json.dumps(JOB))

    def train(self, job, **options):
        return lockstep.train(job, **{"ranks": 1, "quiet": True} | options)

    def start_endless(self):
        caller = subprocess.Popen(
            [sys.executable, "-B", "-c", ENDLESS],
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.enterContext(caller)
        self.addCleanup(caller.kill)
        wait_until(lambda: events("run", "step"))
        return caller

    def assert_resumes(self):
        (end,) = events("run", "end")
        self.assertEqual(end["status"], "stopped")
        run = self.train("run", resume=True, settings={"train.steps": end["step"] + 2})
        steps = [event["step"] for event in run.metrics if event["event"] == "step"]
        self.assertEqual(steps, list(range(1, end["step"] + 3)))

    def test_a_dict_a_file_and_the_command_give_the_same_weights(self):
        self.lockstep("train", "my job.yaml", "-n", "2", "--output", "command")
        Path("dätä 😀").mkdir()
        Path("dätä 😀/x: [1].npy").write_bytes(Path("x.npy").read_bytes())
        changes = {
            "data": {"train": {"inputs": Path("dätä 😀/x: [1].npy")}, "shuffle": np.True_},
            "model": {"layers": ({"type": "linear", "out_features": np.int64(3)},)},
            "optimizer": {"lr": np.float32(0.1)},
        }
        runs = [
            self.train({"extends": "my job.yaml", **changes}, ranks=np.int64(2)),
            self.train(Path("my job.yaml"), ranks=2),
            self.train(JOB, ranks=2, output=Path("-odd")),
        ]
        folders = [self.folder / name for name in ("runs/job", "runs/my job", "-odd")]
        self.assertEqual([run.folder for run in runs], folders)
        for run in runs:
            weights = (run.folder / "model.safetensors").read_bytes()
            self.assertEqual(weights, Path("command/model.safetensors").read_bytes())
        self.assertIn("lr: 0.1,", Path("runs/job/job.yaml").read_text())

    def test_metrics_leave_out_a_torn_line_and_warn_of_a_damaged_one(self):
        run = self.train(JOB, output="run")
        path = Path("run/metrics.jsonl")
        whole = [json.loads(line) for line in path.read_text().splitlines()]
        self.assertEqual(len(events("run", "step")), 5)
        path.write_text(path.read_text() + '{"event": "st')
        self.assertEqual(run.metrics, whole)
        path.write_text("\0\n" + path.read_text())
        with warnings.catch_warnings(record=True) as caught:
            self.assertEqual(run.metrics, whole)
        self.assertIn("metrics.jsonl:1 is damaged", str(caught[0].message))
        with self.assertRaisesRegex(lockstep.Error, "nowhere has no metrics.jsonl"):
            lockstep.Run("nowhere")

    def test_a_failure_raises_the_programs_message_with_its_place_in_the_dict(self):
        layers = [{"type": "linear", "out_features": 3}, {"type": "relu", "slope": 1}]
        for job, message in [
            (
                JOB | {"model": {"layers": layers}},
                "job['model']['layers'][1]['slope']: unknown key",
            ),
            (JOB | {"train": {"batch_size": 0}}, "job['train']['batch_size']: 'batch_size' must"),
            (JOB | {"seed": object()}, "job['seed'] is a object"),
            (JOB | {"optimizer": {"type": "sgd", "lr": 1e30, "weight_decay": 1}}, "at step "),
            ("absent.yaml", "absent.yaml"),
            (5, "must be a dict or a path"),
        ]:
            with self.subTest(message), self.assertRaisesRegex(lockstep.Error, re.escape(message)):
                self.train(job)

    def test_a_taken_folder_needs_resume_or_overwrite(self):
        self.train(JOB)
        with self.assertRaisesRegex(lockstep.Error, "already holds a run"):
            self.train(JOB)
        self.train(JOB, resume=True, settings={"train.steps": 7})
        self.assertEqual(len(events("runs/job", "step")), 7)
        self.train("runs/job/job.yaml", overwrite=True, settings={"train.steps": 2})
        self.assertEqual(len(events("runs/job", "step")), 2)

    def test_progress_is_lines_in_a_file_and_a_bar_in_a_notebook(self):
        with contextlib.redirect_stderr(io.StringIO()) as lines:
            self.train(JOB, quiet=False)
        self.assertRegex(lines.getvalue(), r"\nstep 5/5 .* left\n(.*\n)*Saved runs/job/model")
        with contextlib.redirect_stdout(NotebookOutput()) as cell:
            self.train(JOB, quiet=False, overwrite=True)
        self.assertRegex(cell.getvalue(), r"\r\[#+\] step 5/5 .* left\n")
        self.assertNotIn("\x1b", cell.getvalue())

    def test_progress_is_a_bar_on_a_terminal(self):
        screen, terminal = os.openpty()
        self.addCleanup(os.close, screen)
        with (
            open(terminal, "w") as stream,
            contextlib.redirect_stderr(stream),
            mock.patch.dict(os.environ, TERM="xterm"),
        ):
            self.train(JOB, quiet=False)
            shown = b""
            while b"Saved" not in shown:
                shown += os.read(screen, 1 << 16)
        self.assertRegex(shown.decode(), r"\r\x1b\[K\[#+\] step 5/5 ")

    def test_ctrl_c_in_a_terminal_saves_and_is_raised_again(self):
        caller = self.start_endless()
        os.killpg(caller.pid, signal.SIGINT)
        self.assertIn("is saved in", caller.communicate(timeout=TIMEOUT)[1])
        self.assertEqual(caller.returncode, 42)
        self.assert_resumes()

    def test_an_interrupt_that_reaches_only_python_saves_too(self):
        caller = self.start_endless()
        caller.send_signal(signal.SIGINT)
        self.assertEqual(caller.wait(TIMEOUT), 42)
        self.assert_resumes()

    def test_the_job_saves_and_ends_when_python_is_killed(self):
        caller = self.start_endless()
        worker = events("run", "membership")[0]["ranks"][0]["pid"]
        launcher = int(Path(f"/proc/{worker}/stat").read_text().rpartition(")")[2].split()[1])
        caller.kill()
        wait_until(lambda: not is_alive(worker) and not is_alive(launcher))
        self.assert_resumes()

    def test_importing_the_package_imports_no_heavy_library(self):
        code = "import sys, lockstep; print(*sys.modules)"
        modules = subprocess.check_output([sys.executable, "-B", "-c", code], text=True).split()
        self.assertFalse({"numpy", "torch", "transformers", "safetensors"} & set(modules))

    def test_the_program_is_the_chosen_one_or_else_the_installations(self):
        self.assertEqual(find_program(), Path(os.environ["LOCKSTEP_PROGRAM"]))
        os.environ["LOCKSTEP_PROGRAM"] = "x.npy"
        with self.assertRaisesRegex(lockstep.Error, "LOCKSTEP_PROGRAM is x.npy"):
            find_program()
        del os.environ["LOCKSTEP_PROGRAM"]
        Path("bin").mkdir()
        Path("bin/lockstep").touch(0o755)
        installed = self.folder / "share/lockstep/python/lockstep"
        with mock.patch("lockstep.program._PACKAGE", installed):
            self.assertEqual(find_program(), self.folder / "bin/lockstep")
