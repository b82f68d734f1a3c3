"""The back end "lockstep" of torch.distributed; see docs/torch-distributed.md.

Importing this registers it. PyTorch does so itself, through the wheel's entry point, in every
process that imports it. So all else is left until a group is made.
"""

from typing import Any

import torch.distributed

NAME = "lockstep"


def _create_group(settings: Any, nccl_options: Any) -> Any:
    from lockstep.distributed.process_group import ProcessGroup

    return ProcessGroup(settings, nccl_options)


def register() -> None:
    if torch.distributed.is_available():
        torch.distributed.Backend.register_backend(
            NAME, _create_group, extended_api=True, devices=["cpu", "cuda"]
        )


register()
