"""Measures how start-up and private memory grow with ten times the data, for each format.

It runs the jobs of configs/formats on made-up data, and needs only the standard library.
"""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import runs

JOBS = Path(__file__).resolve().parents[2] / "configs" / "formats"
# Of write_samples.py, for the smaller of the two sizes.
SCALES = {"csv": 100, "image_folder": 10, "npy": 250, "text": 500, "tokens": 1000}
SETTINGS = {"train.steps": 200, "data.eval.max_samples": 200, "cluster.threads": 1}


@dataclass(frozen=True)
class Cost:
    seconds: float  # From the command to the end of step 1.
    launcher_seconds: float  # Of processor time, over the whole run.
    launcher_mib: float
    worker_mib: float


def private_mib(pid: int) -> float:
    """Memory that no file on disk backs, so that the system cannot just drop it."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))) / 1024
    return 0


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def children(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            found += map(int, (task / "children").read_text().split())
    return found


def train(program: str, job: Path, folder: Path) -> Cost:
    command = runs.train_command(program, job, folder / "run", 2, SETTINGS)
    started = time.time()
    process = subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    launcher = worker = 0.0
    while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        launcher = max(launcher, private_mib(process.pid))
        worker = max([worker, *map(private_mib, children(process.pid))])
        time.sleep(0.005)
    launcher_seconds = processor_seconds(process.pid)
    output = process.communicate()[0]
    if process.returncode != 0:
        sys.exit(output.decode())
    first_step = runs.read_events(folder / "run" / "metrics.jsonl", "step")[0]
    return Cost(first_step["time"] - started, launcher_seconds, launcher, worker)


def measure(program: str, name: str, scale: int, repeats: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        writer = [sys.executable, str(JOBS / "write_samples.py"), f"--format={name}"]
        subprocess.run([*writer, f"--scale={scale}"], cwd=folder, check=True)
        sizes = [path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()]
        costs = [train(program, JOBS / f"{name}.yaml", Path(folder)) for _ in range(repeats)]
    return (
        f"| `{name}` | {sum(sizes) / 2**20:,.1f} MiB in {len(sizes):,} "
        f"| {statistics.median(cost.seconds for cost in costs):.2f} s "
        f"| {statistics.median(cost.launcher_seconds for cost in costs):.2f} s "
        f"| {max(cost.launcher_mib for cost in costs):.1f} MiB "
        f"| {max(cost.worker_mib for cost in costs):.1f} MiB |"
    )


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--lockstep", required=True, type=os.path.abspath, help="the program")
    parser.add_argument("--repeats", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    options = parse_options(__doc__)
    print(runs.describe_machine())
    print("| Format | Files | To step 1 | Launcher's CPU time | Launcher's memory | A worker's |")
    print("|---|---|---|---|---|---|")
    for name, scale in SCALES.items():
        for times in (1, 10):
            print(measure(options.lockstep, name, times * scale, options.repeats), flush=True)


if __name__ == "__main__":
    main()
