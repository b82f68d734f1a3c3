"""The back end "lockstep" of torch.distributed; see docs/torch-distributed.md.

Importing this registers it, as PyTorch does by itself if the wheel is installed.
"""

from _lockstep_torch import NAME, register

__all__ = ["NAME"]

register()
