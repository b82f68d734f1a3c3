"""Times `lockstep generate` beside transformers on the same cores, with SmolLM2-135M-Instruct.

Each side generates greedily and ignores the end token. Lockstep's times are those at which its text
comes out of a pipe. It fails unless that text is the one that transformers gives in float32.
"""

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from runs import TUNED_MALLOC, Settings, describe_machine, read_records

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = [
    *("config.json", "generation_config.json", "model.safetensors"),
    *("special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"),
]
VARIANTS = [
    f"{dtype}-{cache}"
    for cache in ("dynamic", "static", "compiled")
    for dtype in ("float32", "bfloat16")
]
STORY = "The keeper of the lighthouse wrote down ship number {} as it passed the northern rocks. "


def download_model(cache: Path) -> Path:
    folder = cache / "models" / MODEL.split("/")[1]
    for name in FILES:
        if not (folder / name).exists():
            hf_hub_download(MODEL, name, local_dir=folder)
    return folder


def make_prompt(model: Path, length: int) -> str:
    tokenizer = AutoTokenizer.from_pretrained(model)
    story = "".join(STORY.format(number) for number in range(1, length))
    return str(tokenizer.decode(tokenizer.encode(story, verbose=False)[:length]))


def write_job(path: Path, model: Path, threads: int) -> None:
    job = {
        "data": {"train": {"format": "text", "path": "unused.txt", "sequence_length": 8}},
        "model": {"pretrained": str(model.resolve()), "config": {"eos_token_id": None}},
        "loss": {"type": "cross_entropy"},
        "optimizer": {"type": "sgd", "lr": 0.1},
        "train": {"batch_size": 1, "steps": 1},
        "device": "cpu",
        "cluster": {"threads": threads},
    }
    path.write_text(json.dumps(job))


def time_lockstep(program: str, job: Path, prompt: str, tokens: int) -> Settings:
    command = [program, "generate", str(job), f"--max-new-tokens={tokens}", f"--prompt={prompt}"]
    environment = os.environ | {"LOCKSTEP_PYTHON": sys.executable}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe) as process:
        assert process.stdout and process.stderr
        text, times = b"", []
        # The program prints the prompt just before it begins to compute.
        while piece := os.read(process.stdout.fileno(), 1 << 16):
            text += piece
            if len(text) >= len(prompt.encode()):
                times.append(time.perf_counter())
        said = process.stderr.read().decode()
    if process.returncode != 0:
        sys.exit(f"lockstep generate failed:\n{said}")
    start, first, *_, last = times
    return {"first": first - start, "rest": last - first, "text": text.decode().removesuffix("\n")}


def time_transformers(arguments: argparse.Namespace, variant: str, prompt: str) -> list[Settings]:
    dtype, cache = variant.split("-")
    command = [sys.executable, "-B", str(Path(__file__).with_name("generation_peer.py"))]
    command += [str(arguments.model), f"--dtype={dtype}", f"--cache={cache}", f"--prompt={prompt}"]
    command += [f"--{key}={getattr(arguments, key)}" for key in ("threads", "tokens", "rounds")]
    compiling = {
        "CXX": str(arguments.compilers / "g++"),
        "TORCHINDUCTOR_CACHE_DIR": str(arguments.cache / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    return read_records(command, TUNED_MALLOC | compiling)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--compilers", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--model", type=Path, help="another model's folder")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128, help="how many to generate")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    arguments.model = arguments.model or download_model(arguments.cache)
    prompt = make_prompt(arguments.model, arguments.prompt_tokens)
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers")]
    print(f"{describe_machine()}; threads: {arguments.threads}; {', '.join(versions)}")
    print(f"{arguments.tokens} tokens after a prompt of {arguments.prompt_tokens}\n")
    print(f"{'':32}{'tokens/s':>10}{'first token, ms':>18}")

    def report(name: str, rounds: list[Settings]) -> float:
        speed: float = (arguments.tokens - 1) / median(one["rest"] for one in rounds)
        wait = 1000 * median(one["first"] for one in rounds)
        print(f"{name:32}{speed:10.1f}{wait:18.0f}", flush=True)
        return speed

    ours, speeds, exact_texts = [], [], set()
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch, "job.yaml")
        write_job(job, arguments.model, arguments.threads)
        for variant in arguments.variants:  # The two sides take turns, in case the load changes.
            theirs = time_transformers(arguments, variant, prompt)
            speeds.append(report(f"transformers, {variant}", theirs))
            exact_texts |= {one["text"] for one in theirs if variant == VARIANTS[0]}
            for _ in range(arguments.rounds):
                ours.append(time_lockstep(arguments.lockstep, job, prompt, arguments.tokens))
    ratio = report("Lockstep", ours) / max(speeds)
    print(f"\nLockstep gives {ratio:.2f} times the tokens of transformers' fastest variant.")
    texts = exact_texts | {one["text"] for one in ours}
    if len(texts) > 1:
        print("The texts differ:", *map(repr, texts), sep="\n")
    elif exact_texts:
        print("Its text is that of transformers in float32.")
    return 1 if len(texts) > 1 else 0


if __name__ == "__main__":
    sys.exit(main())
