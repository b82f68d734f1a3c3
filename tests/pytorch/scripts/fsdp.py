"""FSDP2 with clipping, through a distributed checkpoint. The argument is the back end."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

dist.init_process_group(sys.argv[1])
mesh = init_device_mesh("cpu", (dist.get_world_size(),))


def build(seed, dtype):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(20, 701), nn.Tanh(), nn.Linear(701, 400), nn.Tanh(), nn.Linear(400, 5)
    )
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    return model


def train(dtype):
    model = build(0, dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(4):
        nn.functional.cross_entropy(
            model(torch.randn(8, 20)).float(), torch.randint(5, (8,))
        ).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    folder = f"{os.environ['SHARED_FOLDER']}/{dtype}"
    dcp.async_save(model.state_dict(), checkpoint_id=folder).result()
    loaded = build(7, dtype).state_dict()
    dcp.load(loaded, checkpoint_id=folder)
    whole = {name: tensor.full_tensor() for name, tensor in loaded.items()}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(copy := build(8, dtype), {} if dist.get_rank() else whole, options=options)
    return {name: tensor.full_tensor() for name, tensor in copy.state_dict().items()}


weights = {"plain": train(torch.float32), "bf16": train(torch.bfloat16)}
dist.destroy_process_group()
