"""Keeps PyTorch's ranks waiting between rounds, so that they start and compile only once."""

import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from bench_rig import Rig
from bench_training import WARMUP_SECONDS, Effort, Launch, Timing
from ddp_variants import MALLOCS, Variant, variant_name
from runs import Settings
from total_memory import MemoryWatch

ANSWER_SECONDS = 1800  # The first may have to compile on a busy machine.


class DdpPeer:
    def __init__(self, rig: Rig, job: Settings, variant: Variant, world_size: int) -> None:
        self.rig, self.job, self.variant, self.world_size = rig, job, variant, world_size
        self.environment = os.environ | next((MALLOCS[o] for o in variant if o in MALLOCS), {})
        self.environment |= {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "CXX": str(rig.compilers / "g++"),
            "TORCHINDUCTOR_CACHE_DIR": str(rig.cache / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # No pool of processes that stays behind.
        }
        self.ranks: list[subprocess.Popen[bytes]] = []
        self.losses: list[float] = []
        self.step_seconds = 0.0  # In the latest request.

    def start(self) -> Launch:
        """Step 1 compiles, so memory is watched from step 2, which lays the buckets out anew."""
        started = time.time()
        self.folder = Path(tempfile.mkdtemp(dir=self.rig.scratch))
        (self.folder / "job.json").write_text(json.dumps(self.job))
        self.ranks, self.losses = [self.start_rank(rank) for rank in range(self.world_size)], []
        seconds = self.train(1)[-1] - started
        with MemoryWatch(lambda: [rank.pid for rank in self.ranks]) as memory:
            self.train(2)
        return Launch(seconds, memory.peak_mib)

    def start_rank(self, rank: int) -> subprocess.Popen[bytes]:
        worker = [sys.executable, "-B", str(Path(__file__).with_name("ddp_worker.py"))]
        with (self.folder / f"{rank}.log").open("w") as log:
            return subprocess.Popen(
                [*worker, str(self.folder), str(rank), str(self.world_size), *self.variant],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self.environment,
            )

    def ask(self, request: object) -> list[Settings]:
        """Gives each rank's answer, or exits with the logs as soon as one cannot come."""
        answers = {}
        for rank in self.ranks:
            assert rank.stdin and rank.stdout
            answers[rank.stdout.fileno()] = b""
            if rank.poll() is None:
                rank.stdin.write(f"{request}\n".encode())
        while waiting := [pipe for pipe, text in answers.items() if not text.endswith(b"\n")]:
            ready = select.select(waiting, [], [], ANSWER_SECONDS)[0]
            if not ready or not (text := os.read(ready[0], 1 << 16)):
                logs = "".join(log.read_text() for log in sorted(self.folder.glob("*.log")))
                outcome = "failed" if ready else "gave no answer"
                sys.exit(f"PyTorch ({variant_name(self.variant)}) {outcome}:\n{logs}")
            answers[ready[0]] += text
        return [json.loads(text) for text in answers.values()]

    def train(self, steps: int) -> list[float]:
        """Gives the Unix times at which the first step began and each one ended."""
        answers = self.ask(steps)
        self.losses += map(fmean, zip(*(answer["losses"] for answer in answers), strict=True))
        times: list[float] = answers[0]["times"]
        self.step_seconds = times[-1] - times[-2]
        return times

    def run(self, effort: Effort) -> Timing:
        if warmups := round(WARMUP_SECONDS / self.step_seconds):
            self.train(warmups)
        steps = effort.timed_steps(self.step_seconds)
        times = self.train(steps)
        return Timing(1000 * (times[-1] - times[0]) / steps, list(self.losses))

    def count_flops(self) -> float:
        """Of one step on all ranks."""
        return float(self.ask("flops")[0]["flops"])

    def close(self) -> None:
        while self.ranks:
            with self.ranks.pop() as rank:
                rank.kill()
