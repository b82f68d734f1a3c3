"""Chromium runs the report's scripts. Without Chromium this is skipped."""

import html
import json
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from program import TIMEOUT, events, lockstep, train, write_job

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or ""
MARKUP = "<!--<script></script><img src=x onerror=alert(1)>{{data}}"


@unittest.skipUnless(CHROMIUM, "chromium is not installed")
class Page(unittest.TestCase):
    def test_it_draws_runs_and_shows_markup_as_text(self) -> None:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        write_job(folder)
        train(folder, "a")
        train(folder, "<i>b", "--set loss.type=mse --set optimizer.lr=0.025")
        fault = {"event": "fault", "step": 3, "kind": "stall", "action": "warn", "message": MARKUP}
        with (folder / "a/metrics.jsonl").open("a") as metrics:
            print(json.dumps(fault), file=metrics)
        (folder / "empty").mkdir()
        (folder / "empty/metrics.jsonl").touch()
        lockstep(folder, "report", "a", "<i>b", "empty")

        flags = "--headless --no-sandbox --disable-background-networking --no-proxy-server"
        result = subprocess.run(
            [CHROMIUM, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
            + [f"--user-data-dir={folder}/profile", "--enable-logging=stderr", "--dump-dom"]
            + [(folder / "a/report.html").as_uri()],
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            check=True,
        )
        self.assertNotIn(":CONSOLE", result.stderr)
        page = result.stdout.partition('<script id="data"')[0]
        self.assertNotRegex(page, "<img|<i>|NaN|undefined")
        words = [html.unescape(text) for text in re.findall(">([^<]+)<", page)]
        accuracy = events(folder / "a", "eval")[-1]["accuracy"]
        for text in [MARKUP, "<i>b", "Accuracy", "RMSE", "optimizer.lr", "0.025"]:
            self.assertIn(text, words)
        self.assertIn("Confusion matrix: a", words)
        self.assertTrue(any(word.startswith(f"{100 * accuracy:.2f}"[:-1]) for word in words))
        self.assertNotIn("train.batch_size", words)
        # For each run, four curves of training and one of evaluation; accuracy; the two errors.
        self.assertGreaterEqual(page.count('<path class="line'), 2 * 5 + 1 + 2)
