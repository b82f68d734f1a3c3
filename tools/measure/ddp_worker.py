"""One rank of the benchmark's peer, which is PyTorch. ddp_peer.py starts it.

Each line of standard input is a number of steps to take, or `flops`, and gets a line of JSON for
an answer. Training goes on from one request to the next.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import lockstep.distributed
from ddp_imported import ImportedObjective, NamedArrays
from ddp_model import Objective, count_flops
from ddp_parallel import parallelize
from ddp_variants import Option, Variant
from runs import Settings
from torch_families import build_model, load_weights
from torch_job import Data, descend


def make_objective(
    job: Settings, example: Any, variant: Variant
) -> tuple[nn.Module, Callable[[], float]]:
    """Also gives the function that counts a step's FLOPs."""
    if "graph" in job["model"]:
        imported = ImportedObjective(job, variant)
        return imported, partial(imported.count_flops, job["train"]["batch_size"], example)
    if "lora" in job["model"]:
        from ddp_peft import PeftObjective  # Other jobs are spared the memory of its libraries.

        adapted = PeftObjective(job, variant)
        return adapted, partial(adapted.count_flops, job["train"]["batch_size"], example.shape[1])
    model = build_model(job["model"], example)
    load_weights(model, load_file(job["model"]["weights"]))
    return Objective(model, job, variant), partial(count_flops, job, example)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds job.json; the ranks meet there")
    parser.add_argument("rank", type=int)
    parser.add_argument("ranks", type=int)
    parser.add_argument("options", type=Option, nargs="*")
    arguments = parser.parse_args()
    # Whatever the libraries print stays out of the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    job: Settings = json.loads((arguments.folder / "job.json").read_text())
    rank, ranks, variant = arguments.rank, arguments.ranks, tuple(arguments.options)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(job["seed"])
    backend = lockstep.distributed.NAME if Option.LOCKSTEP_BACKEND in variant else "gloo"
    store = (arguments.folder / "store").as_uri()
    dist.init_process_group(backend, store, rank=rank, world_size=ranks)
    data = NamedArrays(job) if "graph" in job["model"] else Data(job, "train")
    example = data.take(slice(2))[0]
    objective, count_step = make_objective(job, example, variant)
    parallel, optimizer = parallelize(objective, job, variant)
    work = zip(cycle(range(1, job["train"]["steps"] + 1)), data.batches(job), strict=False)

    def train(steps: int) -> Settings:
        times, losses = [time.time()], []
        for step, batch in islice(work, steps):
            loss = parallel(*data.take(batch.tensor_split(ranks)[rank]))
            loss.backward()
            descend(job, step, objective.model, optimizer)
            losses.append(loss.item())
            times.append(time.time())
        return {"times": times, "losses": losses}

    for request in map(str.strip, sys.stdin):
        answer = {"flops": count_step()} if request == "flops" else train(int(request))
        print(json.dumps(answer), file=answers, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
