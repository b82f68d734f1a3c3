"""The order of the folders in core: each may include only those before it."""

_ORDER = ["base", "tensor", "device", "plugin", "graph", "collective", "cluster", "data", "train"]

def layers_above(folder):
    """Returns the visibility of a folder of core."""
    later = _ORDER[_ORDER.index(folder) + 1:]
    return ["//core/%s:__pkg__" % name for name in later] + ["//:above_core"]
