"""DDP in several of its uses. The argument is the back end."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group(sys.argv[1])
rank = dist.get_rank()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(2, 8, 3, bias=False),
            nn.BatchNorm2d(8),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(288, 600),
        )
        self.heads = nn.ModuleList(nn.Linear(600, 4) for _ in range(2))

    def forward(self, x, head):
        y = self.body(x).tanh()
        return self.heads[0](y) + self.heads[1](y) if head is None else self.heads[head](y)


def train(
    steps=4, dtype=torch.float32, skips=False, hook=None, zero=False, compiles=False, **options
):
    torch.manual_seed(rank)  # DDP must copy rank 0's weights.
    net = Net().to(dtype, memory_format=torch.channels_last)
    model = DistributedDataParallel(net, find_unused_parameters=skips, **options)
    if hook:
        model.register_comm_hook(*hook)
    settings = {"lr": 0.05, "momentum": 0.9}
    optimizer = torch.optim.SGD(model.parameters(), **settings)
    if zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **settings)
    forward = torch.compile(model, backend="aot_eager") if compiles else model
    with model.join(enable=callable(steps)):
        for step in range(steps(rank) if callable(steps) else steps):
            outputs = forward(
                torch.randn(8, 2, 8, 8, dtype=dtype), (step + rank) % 2 if skips else None
            )
            nn.functional.cross_entropy(outputs, torch.randint(4, (8,))).backward()
            optimizer.step()
            optimizer.zero_grad()
    if zero:
        optimizer.consolidate_state_dict()
    return net.state_dict()


low_rank = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
weights = {
    "plain": train(bucket_cap_mb=0.1),
    "unused parameters": train(skips=True),
    "static graph": train(static_graph=True, gradient_as_bucket_view=True),
    "join": train(steps=lambda rank: 2 + rank),
    "bf16": train(dtype=torch.bfloat16),
    "float16 hook": train(hook=(None, default_hooks.fp16_compress_hook)),
    "PowerSGD": train(hook=(low_rank, powerSGD_hook.powerSGD_hook)),
    "compiled": train(compiles=True),
    "ZeRO": train(zero=True),
}
dist.destroy_process_group()
