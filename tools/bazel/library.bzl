"""Builds a folder as one library and one translation unit.

Parsing the standard library and Abseil takes longer than compiling most of our files, so a folder's
sources are compiled and linted together. Their file-local names must therefore differ.
"""

load("@rules_cc//cc:defs.bzl", "cc_library")
load(":layers.bzl", "later_folders")

# Leaves SSE2, AVX2 and AVX-512; the variants between them would gain nothing.
HIGHWAY_TARGETS = ["HWY_DISABLED_TARGETS='(~(HWY_SSE2|HWY_AVX2|HWY_AVX3))'"]

def _unit_impl(ctx):
    unit = ctx.actions.declare_file(ctx.label.name + ".cc")
    line = '#include "%s"  // NOLINT(bugprone-suspicious-include)\n'
    ctx.actions.write(unit, "".join([line % file.path for file in ctx.files.srcs]))
    return [DefaultInfo(files = depset([unit]))]

_unit = rule(_unit_impl, attrs = {"srcs": attr.label_list(allow_files = [".cc"])})

def unit_library(name, srcs, apart = [], textual_hdrs = [], **kwargs):
    """A cc_library whose `srcs` are compiled as one translation unit.

    Args:
      name: the library.
      srcs: the sources of the unit.
      apart: further sources, each compiled alone.
      textual_hdrs: as for cc_library.
      **kwargs: as for cc_library.
    """
    _unit(name = name + "_unit", srcs = srcs, testonly = kwargs.get("testonly"))
    cc_library(
        name = name,
        srcs = [name + "_unit"] + apart,
        textual_hdrs = srcs + textual_hdrs,
        **kwargs
    )

def folder_library(name, apart = [], exclude = [], copts = [], in_step = True, **kwargs):
    """The library of all of a product folder's files, which only later folders can see.

    Args:
      name: the folder's name.
      apart: the sources that cannot share the unit.
      exclude: the files that belong to another target.
      copts: as for cc_library.
      in_step: whether training spends time in this code. If not, it is optimized less and
        compiles a third faster.
      **kwargs: as for cc_library.
    """
    unit_library(
        name = name,
        srcs = native.glob(["*.cc"], exclude = apart + exclude),
        apart = apart,
        hdrs = native.glob(["*.h"], exclude = exclude),
        copts = copts + ([] if in_step else ["-O1"]),
        visibility = later_folders(),
        **kwargs
    )
