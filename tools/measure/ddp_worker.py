"""One rank of the benchmark's peer: PyTorch DDP over Gloo, started by torchrun."""

import argparse
import json
import time
from pathlib import Path

import torch
import torch.distributed as dist

from runs import read_job
from torch_job import Data, Model, make_optimizer, take_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="a run folder's job.yaml")
    parser.add_argument("metrics", type=Path, help="where to write the step events")
    parser.add_argument("--channels-last", action="store_true")
    arguments = parser.parse_args()

    job = read_job(arguments.job)
    torch.set_num_threads(1)
    torch.manual_seed(job["seed"])
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    data = Data(job, "train")
    model = Model(job["model"], data.take(slice(2))[0])
    if arguments.channels_last:
        model = model.to(memory_format=torch.channels_last)
    optimizer = make_optimizer(job["optimizer"], model, fused=True)
    ddp = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    events = []
    for step, samples in zip(range(1, job["train"]["steps"] + 1), data.batches(job), strict=False):
        x, targets = data.take(samples.tensor_split(ranks)[rank])
        if arguments.channels_last:
            x = x.to(memory_format=torch.channels_last)
        loss = take_step(job, step, ddp, optimizer, (x, targets))
        events.append({"event": "step", "time": time.time(), "loss": loss})
    if rank == 0:
        arguments.metrics.write_text("".join(json.dumps(event) + "\n" for event in events))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
