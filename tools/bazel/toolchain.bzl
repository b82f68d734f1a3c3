"""A C++ toolchain made only of the environment's programs, so a bare machine can build."""

load("@bazel_tools//tools/cpp:cc_toolchain_config_lib.bzl", "feature", "tool_path")
load("@rules_cc//cc:defs.bzl", "cc_toolchain")

_TOOLS = ["ar", "cpp", "gcov", "ld", "nm", "objcopy", "objdump", "strip"]

def _config_impl(ctx):
    # buildifier: disable=native-cc-common
    create = cc_common.create_cc_toolchain_config_info
    programs = {tool: tool for tool in _TOOLS} | {"gcc": "g++"}
    return create(
        ctx = ctx,
        toolchain_identifier = "conda",
        compiler = "gcc",
        target_cpu = "k8",
        target_libc = "glibc",
        target_system_name = "x86_64-linux",
        cxx_builtin_include_directories = [ctx.attr.prefix],
        tool_paths = [
            tool_path(name = name, path = ctx.attr.prefix + "/bin/x86_64-conda-linux-gnu-" + program)
            for name, program in programs.items()
        ],
        features = [feature(name = "supports_pic", enabled = True)],
    )

_config = rule(_config_impl, attrs = {"prefix": attr.string()})

def conda_toolchain(name, prefix):
    """Declares the toolchain.

    Args:
      name: the `toolchain` target to register.
      prefix: the environment's folder.
    """
    _config(name = name + "_config", prefix = prefix)
    native.filegroup(name = name + "_no_files")
    no_files = name + "_no_files"
    cc_toolchain(
        name = name + "_cc",
        toolchain_config = name + "_config",
        all_files = no_files,
        compiler_files = no_files,
        dwp_files = no_files,
        linker_files = no_files,
        objcopy_files = no_files,
        strip_files = no_files,
    )
    native.toolchain(
        name = name,
        toolchain = name + "_cc",
        toolchain_type = "@bazel_tools//tools/cpp:toolchain_type",
    )
