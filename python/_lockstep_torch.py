"""PyTorch's entry point, which every `import torch` calls once the wheel is installed.

It is no part of the package, so that a script named lockstep.py cannot break that import.
"""

from typing import Any

NAME = "lockstep"


def _create_group(settings: Any, nccl_options: Any) -> Any:
    from lockstep.distributed.process_group import ProcessGroup

    return ProcessGroup(settings, nccl_options)


def register() -> None:
    import torch.distributed as dist  # This may call `register` too.

    if dist.is_available():
        dist.Backend.register_backend(NAME, _create_group, True, devices=["cpu", "cuda"])
