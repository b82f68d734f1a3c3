"""Measures how the time and memory that chats take to prepare grow with ten times the data.

It times `lockstep check` on made-up conversations, with an empty cache and then with a full one.
"""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from data_scaling import children, parse_options, private_mib

MANUAL = Path(__file__).resolve().parents[2] / "docs"
SIZES = (10, 10_000, 100_000)  # Of which the first shows the cost of starting.
VOCABULARY = 8000
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
JOB = {
    "data": {
        "train": {"format": "chat", "path": "chats.jsonl", "pack": True},
        "eval": {"split": 0.1},
        "tokenizer": "tokenizer",
    },
    "model": {
        "type": "gpt2",
        "config": {"vocab_size": VOCABULARY, "n_embd": 8, "n_head": 1, "n_layer": 1},
    },
    "loss": {"type": "cross_entropy"},
    "optimizer": {"type": "sgd", "lr": 0.1},
    "train": {"batch_size": 2, "steps": 1},
}


@dataclass(frozen=True)
class Cost:
    seconds: float
    processor_seconds: float  # Of the launcher and Python together.
    launcher_mib: float
    python_mib: float


def write_tokenizer(text: str, folder: Path) -> None:
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    specials = ["<|start|>", "<|end|>"]
    tokenizer.train_from_iterator([text], VOCABULARY, show_progress=False, special_tokens=specials)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_chats(words: list[str], count: int, path: Path) -> None:
    """Each has one to three questions of 5 to 30 words, with answers of 10 to 100."""
    draw = random.Random(1)

    def turn(role: str, fewest: int, most: int) -> dict[str, str]:
        start = draw.randrange(len(words) - most)
        said = words[start : start + draw.randint(fewest, most)]
        return {"role": role, "content": " ".join(said)}

    with path.open("w") as file:
        for _ in range(count):
            messages = []
            for _ in range(draw.randint(1, 3)):
                messages += [turn("user", 5, 30), turn("assistant", 10, 100)]
            print(json.dumps({"messages": messages}), file=file)


def check(program: str, folder: Path, cache: str) -> Cost:
    started = time.monotonic()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [program, "check", "job.yaml", "-n1", "--json"],
            cwd=folder,
            env=os.environ | {"LOCKSTEP_PYTHON": sys.executable, "LOCKSTEP_CACHE": cache},
            stdout=output,
            stderr=output,
        )
        launcher = python = 0.0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            launcher = max(launcher, private_mib(process.pid))
            python = max([python, *map(private_mib, children(process.pid))])
            time.sleep(0.01)
        _, process.returncode, usage = ended
        if process.returncode != 0:
            output.seek(0)
            sys.exit(output.read().decode())
    return Cost(time.monotonic() - started, usage.ru_utime + usage.ru_stime, launcher, python)


def describe(costs: list[Cost]) -> str:
    return (
        f"{statistics.median(cost.seconds for cost in costs):.1f} s "
        f"| {statistics.median(cost.processor_seconds for cost in costs):.1f} s "
        f"| {max(cost.launcher_mib for cost in costs):.0f} MiB "
        f"| {max(cost.python_mib for cost in costs):.0f} MiB"
    )


def main() -> None:
    options = parse_options(__doc__)
    text = "".join(page.read_text() for page in sorted(MANUAL.glob("*.md")))
    words = re.findall(r"[A-Za-z]+[,.]?", text)
    print("\n| Conversations | Cache | Time | CPU time | The launcher's memory | Python's |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tokenizer(" ".join(words), folder / "tokenizer")
        (folder / "job.yaml").write_text(json.dumps(JOB))
        for count in SIZES:
            write_chats(words, count, folder / "chats.jsonl")
            costs: dict[str, list[Cost]] = {"empty": [], "full": []}
            for _ in range(options.repeats):
                with tempfile.TemporaryDirectory() as cache:
                    for listed in costs.values():
                        listed.append(check(options.lockstep, folder, cache))
            mib = (folder / "chats.jsonl").stat().st_size / 2**20
            for state, listed in costs.items():
                print(f"| {count:,}, {mib:.1f} MiB | {state} | {describe(listed)} |", flush=True)


if __name__ == "__main__":
    main()
