"""The order of the product's folders. Each may include only those before it."""

_ORDER = [
    "core/base",
    "core/files",
    "core/tensor",
    "core/device",
    "core/plugin",
    "core/graph",
    "core/collective",
    "core/reduce",
    "core/cluster",
    "core/cluster/rpc",
    "core/model",
    "core/data",
    "core/data/formats",
    "core/data/formats/csv",
    "core/data/formats/image",
    "core/data/open",
    "core/state",
    "core/train",
    "core/infer",
    "ops",
    "ops/general",
    "ops/layers",
    "ops/imported",
    "ops/models",
    "ops/generation",
    "backends/cpu/plain",
    "backends/cpu",
    "backends/host",
    "backends/cuda/kernels",
    "backends/cuda/device",
    "backends/cuda/ops",
    "backends/cuda",
    "backends/nccl",
    "backends/mpi",
    "comm",
    "lockstep",
    "launcher/system",
    "launcher/python",
    "launcher/job_file",
    "launcher/profile",
    "launcher/protocol",
    "launcher/cluster",
    "launcher/run",
    "launcher/worker",
    "launcher/supervisor",
    "launcher/preflight",
    "launcher/report",
    "launcher/commands",
    "launcher/cli",
    "launcher",
]

def later_folders():
    """Finds who may use the calling folder.

    Returns:
      The visibility of its library.
    """
    folder = native.package_name()
    if folder not in _ORDER:
        fail("%s has no place in tools/bazel/layers.bzl; add it there" % folder)
    return ["//%s:__pkg__" % name for name in _ORDER[_ORDER.index(folder) + 1:]] + ["//:users"]
