"""The test rule that every folder here uses."""

load("@rules_cc//cc:defs.bzl", "cc_test")

def lockstep_test(name, deps = [], **kwargs):
    cc_test(
        name = name,
        size = "medium",
        deps = deps + [
            "//tests/support",
            "//tests/support:main",
        ],
        **kwargs
    )
