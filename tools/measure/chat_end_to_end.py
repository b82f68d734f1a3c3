"""Fine-tunes a published model on chats as a new user would, and has transformers judge the result.

It installs the wheel in a new virtual environment outside the checkout, and runs only that
environment's commands. It needs pip's index and the Hub.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from runs import describe_machine, read_events, run

NEW_QUESTIONS = ["What is the capital of France?", "Are cats allowed on board?"]
MOST_NEW_TOKENS = 40
REPRODUCIBLE = ["train.reproducible=true", "train.micro_batch_size=1", "train.steps=8"]
KILLED_AFTER_STEPS = 3
TIMEOUT = 1800  # Seconds.


def expect(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"end to end: NOT SO: {claim}")
    print(f"end to end: ok: {claim}", flush=True)


class User:
    """Has the wheel installed in the current directory, and never activates its environment."""

    def __init__(self, wheel: Path) -> None:
        run([sys.executable, "-m", "venv", "venv"])
        run(["venv/bin/pip", "install", f"{wheel}[text]"])
        self.program = str(Path("venv/bin/lockstep").resolve())

    def lockstep(self, *arguments: str, typed: str = "") -> str:
        done = subprocess.run(
            [self.program, *arguments], input=typed, capture_output=True, text=True, timeout=TIMEOUT
        )
        if done.returncode != 0:
            sys.exit(f"lockstep {' '.join(arguments)} failed:\n{done.stderr}")
        return done.stdout

    def chat(self, job: str, questions: list[str]) -> list[str]:
        typed = "".join(f"{question}\n/clear\n" for question in questions)
        greedy = ["--temperature=0", f"--max-new-tokens={MOST_NEW_TOKENS}"]
        return self.lockstep("chat", job, *greedy, typed=typed).splitlines()

    def generate(self, question: str, precision: str) -> str:
        flags = ["--chat", "--temperature=0", f"--max-new-tokens={MOST_NEW_TOKENS}"]
        flags += [f"--prompt={question}", f"--set=train.precision={precision}"]
        return self.lockstep("generate", "runs/job", *flags).strip()


def read_chats() -> dict[str, str]:
    """Gives each question's answer."""
    chats = [json.loads(line)["messages"] for line in Path("chats.jsonl").read_text().splitlines()]
    return {question["content"]: answer["content"] for question, answer in chats}


def check_learning(user: User, chats: dict[str, str]) -> None:
    before = user.chat("job.yaml", list(chats)[:3])
    expect(bool(before) and not set(before) & set(chats.values()), "the base model has no answers")
    start = time.monotonic()
    user.lockstep("train", "job.yaml")
    seconds = time.monotonic() - start
    losses = [event["loss"] for event in read_events(Path("runs/job/metrics.jsonl"), "step")]
    print(f"{len(losses)} steps took {seconds:.0f} s on {describe_machine()}")
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    answers = user.chat("runs/job", list(chats))
    right = sum(found == wanted for found, wanted in zip(answers, chats.values(), strict=False))
    expect(right == len(chats), f"chat gives {right} of the {len(chats)} answers word for word")


def check_export(user: User, chats: dict[str, str]) -> None:
    user.lockstep("export", "runs/job", "--output", "merged")
    tokenizer = AutoTokenizer.from_pretrained("merged")
    model = AutoModelForCausalLM.from_pretrained("merged", dtype=torch.float32)
    # A new question may have two answers that are closer than bf16 can tell apart.
    cases = [(question, "bf16") for question in list(chats)[::4]]
    for question, precision in cases + [(question, "fp32") for question in NEW_QUESTIONS]:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=MOST_NEW_TOKENS)
        theirs = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        ours = user.generate(question, precision)
        expect(
            ours == theirs.strip(),
            f"to {question!r}, transformers says {theirs!r}, as generate does in {precision}"
            + ("" if ours == theirs.strip() else f" (it says {ours!r})"),
        )


def check_recovery(user: User) -> None:
    train = ["train", "job.yaml", "-n2", *(f"--set={setting}" for setting in REPRODUCIBLE)]
    user.lockstep(*train, "--output=whole")
    metrics = Path("killed/metrics.jsonl")
    command = [user.program, *train, "--output=killed"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as launcher:
        while len(read_events(metrics, "step")) < KILLED_AFTER_STEPS and launcher.poll() is None:
            time.sleep(0.02)
        os.kill(read_events(metrics, "membership")[-1]["ranks"][1]["pid"], signal.SIGKILL)
    faults = [event["kind"] for event in read_events(metrics, "fault")]
    expect(launcher.returncode == 0 and "rank_lost" in faults, "a run survives a killed rank")
    whole, killed = (
        Path(folder, "adapter/adapter_model.safetensors").read_bytes()
        for folder in ("whole", "killed")
    )
    expect(whole == killed, "its adapter has the bytes of one that lost no rank")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel.resolve()
    for name in ("LOCKSTEP_PYTHON", "PYTHONPATH"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ |= {"HF_HUB_CACHE": f"{folder}/hub", "LOCKSTEP_CACHE": f"{folder}/cache"}
        user = User(wheel)
        user.lockstep("init", "chat")
        chats = read_chats()
        check_learning(user, chats)
        check_export(user, chats)
        check_recovery(user)


if __name__ == "__main__":
    main()
