"""The test rules that every folder here uses."""

load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tools/bazel:library.bzl", "unit_library")

# The environment of a test that has //tests/cuda:plugins_on_doubles as its data.
ON_DOUBLES = {
    "LOCKSTEP_DOUBLES": "",
    "LOCKSTEP_PLUGIN_DIR": "tests/cuda",
    "LOCKSTEP_TEST_DEVICE": "cuda",
}

# The tag of tests that mostly wait for other processes. Bazel runs more of them at a time, and
# beside the compiler.
WAITS = ["resources:cpu:0.75"]

def folder_test(name, deps = [], exclude = [], **kwargs):
    """One test program, from all of the folder's sources.

    Args:
      name: the program.
      deps: what the sources need beside //tests/support.
      exclude: the sources that belong to another target.
      **kwargs: as for cc_test.
    """
    unit_library(
        name = name + "_cases",
        testonly = True,
        srcs = native.glob(["*.cc"], exclude = exclude),
        hdrs = native.glob(["*.h"], allow_empty = True),
        deps = deps + ["//tests/support"],
        alwayslink = True,
    )
    cc_test(name = name, size = "medium", deps = [name + "_cases", "//tests/support:main"], **kwargs)

def test_variant(name, program, data = [], **kwargs):
    """Runs a folder_test's program with other arguments or another environment.

    Args:
      name: the test.
      program: the folder_test.
      data: further files that it needs.
      **kwargs: as for sh_test.
    """

    # buildifier: disable=native-sh-test
    native.sh_test(name = name, size = "medium", srcs = [program], data = data + [program], **kwargs)
