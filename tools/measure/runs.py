"""Runs Lockstep and reads its run folder. Does not import PyTorch."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

type Settings = dict[str, Any]

WORKLOADS = Path(__file__).resolve().parents[2] / "configs" / "workloads"
IMAGE_WORKLOADS = [WORKLOADS / "cnn.yaml", WORKLOADS / "mlp.yaml"]

# For peers that allocate in every call: malloc keeps what is freed, and asks for huge pages.
TUNED_MALLOC = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"
    ":glibc.malloc.hugetlb=1"
}
# For peers that save memory: malloc gives every large block back, so that no holes are counted.
FRUGAL_MALLOC = {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=131072:glibc.malloc.hugetlb=1"}


def run(command: list[str], environment: dict[str, str] | None = None) -> None:
    """Runs a command quietly, and exits with its output if it fails."""
    with tempfile.TemporaryFile("w+") as output:
        if subprocess.run(command, stdout=output, stderr=output, env=environment).returncode != 0:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()}")


def read_records(command: list[str], settings: dict[str, str] | None = None) -> list[Settings]:
    """Runs a command with further variables, and gives the JSON objects among its lines."""
    environment = os.environ | (settings or {})
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def train_command(
    program: str, job: Path, folder: Path, ranks: int, settings: Settings
) -> list[str]:
    command = [program, "train", str(job), "-n", str(ranks), "--output", str(folder), "--overwrite"]
    for key, value in settings.items():
        command += ["--set", f"{key}={json.dumps(value)}"]
    return command


def train(program: str, job: Path, folder: Path, ranks: int, settings: Settings) -> None:
    run(train_command(program, job, folder, ranks, settings))


def torchrun_command(ranks: int) -> list[str]:
    """Its ranks meet on loopback. The worker and its arguments come after."""
    torchrun = [sys.executable, "-B", "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [
        *torchrun,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]


def mpirun_command(ranks: int, parameters: dict[str, str]) -> list[str]:
    """This environment's Open MPI, with MCA parameters. The program comes after."""
    command = [str(Path(sys.executable).with_name("mpirun")), "-n", str(ranks)]
    command.append("--allow-run-as-root")
    if ranks > len(os.sched_getaffinity(0)):
        command.append("--oversubscribe")
    for key, value in ({"pml": "ob1"} | parameters).items():
        command += ["--mca", key, value]
    return command


def all_reduce_command(
    program: str, ranks: int, communicator: str, sizes: list[int], iterations: int
) -> list[str]:
    """Each of the sizes, in bytes, is the same multiple of the one before."""
    command = [program, "bench", "all_reduce", "-n", str(ranks), "--device=cpu", "--json"]
    command += ["-b", str(sizes[0]), "-e", str(sizes[-1]), "-f", str(sizes[1] // sizes[0])]
    return [*command, f"--communicator={communicator}", f"--iters={iterations}"]


def read_events(metrics: Path, kind: str) -> list[Settings]:
    """The job may still be running, or only starting."""
    text = metrics.read_text() if metrics.exists() else ""
    events = [json.loads(line) for line in text.split("\n")[:-1]]
    return [event for event in events if event["event"] == kind]


def read_job(path: Path) -> Settings:
    import yaml  # Only the environment with PyTorch has it.

    job: Settings = yaml.safe_load(path.read_text())
    return job


def read_resolved_job(path: Path) -> Settings:
    """Reads a run folder's job.yaml with no YAML library.

    Lockstep writes nested block maps, whose values and list items take one line each.
    """

    def to_json(token: re.Match[str]) -> str:
        is_json = re.fullmatch(r'".*"|true|false|-?\d+(\.\d+)?(e[-+]?\d+)?', token[0])
        return token[0] if is_json else json.dumps(token[0])

    def parse(flow: str) -> Any:
        return json.loads(re.sub(r'"(\\.|[^"\\])*"|[^][{},:\s][^][{},:]*', to_json, flow))

    job: Settings = {}
    maps = {0: job}  # The latest at each indentation.
    for line in path.read_text().splitlines():
        text = line.lstrip()
        indent = len(line) - len(text)
        if text.startswith("- "):
            parent = maps[indent - 2]
            key = next(reversed(parent))
            parent[key] = [*parent[key], parse(text[2:])]
        elif text.endswith(":"):
            maps[indent + 2] = maps[indent][text[:-1]] = {}
        elif text and not text.startswith("#"):
            maps[indent] |= parse(f"{{{text}}}")
    return job


def has_part(job: Settings, *types: str) -> bool:
    """Whether the model has one of these as its family, as a layer, or as its graph's folder."""
    if "graph" in job["model"]:
        return Path(job["model"]["graph"]).name in types
    return any(part["type"] in types for part in job["model"].get("layers", [job["model"]]))


def is_sharded(job: Settings) -> bool:
    """Whether the job asks for a sharded state in any case, which `auto` does not."""
    return job["train"].get("shard") is True


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{models[0] if models else platform.machine()}, {len(os.sched_getaffinity(0))} cores"
