"""Spreads the peer's model over the ranks: with DDP, with DDP and ZeRO, or with FSDP2."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from ddp_variants import Option, Variant
from runs import Settings
from torch_job import OPTIMIZERS, make_optimizer


def shard_fully(objective: nn.Module, job: Settings, variant: Variant) -> nn.Module:
    """Each block is gathered as a unit, and so is the rest. Gradients are summed in float32."""
    # FSDP2 and ZeRO are imported late, so that other variants are spared their memory.
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    dtype = torch.bfloat16 if job["train"]["precision"] == "bf16" else torch.float32
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    lists = [module for module in objective.modules() if isinstance(module, nn.ModuleList)]
    for blocks in reversed(lists):  # FSDP2 wants the inner ones first.
        for block in blocks:
            fully_shard(
                block, mp_policy=policy, reshard_after_forward=Option.NO_RESHARDING not in variant
            )
    return fully_shard(objective, mp_policy=policy, reshard_after_forward=False)


def parallelize(
    objective: nn.Module, job: Settings, variant: Variant
) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Gives the module to call, and its optimizer."""
    kind: Callable[..., torch.optim.Optimizer] = OPTIMIZERS[job["optimizer"]["type"]]
    if Option.FSDP in variant:
        parallel = shard_fully(objective, job, variant)
    else:
        parallel = nn.parallel.DistributedDataParallel(
            objective,
            gradient_as_bucket_view=True,
            broadcast_buffers=False,
            init_sync=False,
        )
    if Option.ZERO in variant:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        kind = partial(
            ZeroRedundancyOptimizer, optimizer_class=kind, parameters_as_bucket_view=True
        )
    return parallel, make_optimizer(job["optimizer"], objective.model, kind, fused=True)
