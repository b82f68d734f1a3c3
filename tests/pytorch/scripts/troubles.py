"""A DDP loop with a mistake that people make. The argument names it, or is "none"."""

import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

trouble = sys.argv[1]
dist.init_process_group("lockstep", timeout=timedelta(seconds=6 if trouble == "stuck" else 60))
rank = dist.get_rank()
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(500, 600), nn.Linear(600, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def evaluate():
    loss = model.module(torch.randn(4, 500)).detach().square().mean()
    dist.all_reduce(loss)  # Of the evaluation.


for step in range(8):
    if rank == 1 and trouble == "late":
        time.sleep(0.25)
    if rank == 1 and trouble == "stuck" and step == 3:
        time.sleep(12)  # Stuck.
    model(torch.randn(4, 500)).square().mean().backward()  # Of the step.
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and trouble == "evaluates alone" and step == 3:
        evaluate()
if rank == 0 and trouble == "evaluates last":
    evaluate()
weights = {"plain": model.module.state_dict()}
dist.destroy_process_group()
