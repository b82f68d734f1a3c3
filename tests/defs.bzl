"""The test rule that every folder here uses."""

load("@rules_cc//cc:defs.bzl", "cc_test")

# The environment of a test that has //tests/cuda:plugins_on_doubles as its data.
ON_DOUBLES = {
    "LOCKSTEP_DOUBLES": "",
    "LOCKSTEP_PLUGIN_DIR": "tests/cuda",
    "LOCKSTEP_TEST_DEVICE": "cuda",
}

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
