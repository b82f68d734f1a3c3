workspace(name = "lockstep")

load("//tools/bazel:repositories.bzl", "lockstep_repositories")

lockstep_repositories()

register_toolchains("@env//:toolchain")
