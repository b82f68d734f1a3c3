"""External repositories. All of them come from this machine, so Bazel downloads nothing."""

load(":cuda_repository.bzl", "cuda_repository")

# Target name in @env: a pkg-config module, or the linker flags where there is none.
_LIBRARIES = {
    "absl": "absl_check absl_cord absl_log absl_log_initialize absl_statusor absl_strings absl_str_format absl_time absl_synchronization",
    "cli11": [],
    "crypto": ["-lssl", "-lcrypto"],  # Both of OpenSSL's libraries.
    "grpc": "grpc++ protobuf",
    "gtest": "gmock gtest",
    "highway": "libhwy",
    "jpeg": ["-ljpeg"],
    "json": [],
    "mpi": ["-lmpi"],
    "onednn": ["-ldnnl", "-fopenmp"],
    "png": ["-lpng16"],
    "tiff": ["-ltiff"],
    "turbojpeg": ["-lturbojpeg"],
    "utf8proc": ["-lutf8proc"],
    "webp": ["-lwebpdemux", "-lwebp"],
    "xxhash": "libxxhash",
    "yaml": "yaml-cpp",
    "zlib": "zlib",
}

_PROGRAMS = ["clang-tidy", "grpc_cpp_plugin", "mpirun", "openssl", "protoc", "python"]

_TOOLCHAIN = """
load("@lockstep//tools/bazel:toolchain.bzl", "conda_toolchain")

package(default_visibility = ["//visibility:public"])

conda_toolchain(name = "toolchain", prefix = {prefix})

exports_files({programs})
"""

def _link_flags(ctx, prefix, modules):
    result = ctx.execute(
        [prefix + "/bin/pkg-config", "--libs-only-l"] + modules.split(" "),
        environment = {"PKG_CONFIG_LIBDIR": prefix + "/lib/pkgconfig", "PKG_CONFIG_PATH": ""},
    )
    if result.return_code != 0:
        fail("pkg-config failed for %s: %s" % (modules, result.stderr))
    return [flag for flag in result.stdout.strip().split(" ") if flag]

def _environment_impl(ctx):
    prefix = ctx.os.environ.get("LOCKSTEP_ENV")
    if not prefix:
        fail("LOCKSTEP_ENV is not set: run Bazel as `./dev bazel ...`")
    build = _TOOLCHAIN.format(prefix = repr(prefix), programs = _PROGRAMS)
    for name, source in _LIBRARIES.items():
        flags = _link_flags(ctx, prefix, source) if type(source) == "string" else source
        build += "cc_library(name = %r, linkopts = %r)\n" % (name, flags)
    for program in _PROGRAMS:
        ctx.symlink(prefix + "/bin/" + program, program)
    ctx.file("BUILD.bazel", build)
    ctx.file("prefix.bzl", "PREFIX = %r\n" % prefix)

_environment = repository_rule(_environment_impl, environ = ["LOCKSTEP_ENV"])

def _stand_in_impl(ctx):
    ctx.file(ctx.attr.file, ctx.attr.content)
    ctx.file(ctx.attr.file.rpartition("/")[0] + "/BUILD" if "/" in ctx.attr.file else "BUILD")

_stand_in = repository_rule(
    _stand_in_impl,
    attrs = {"content": attr.string(), "file": attr.string()},
)

def _native_aliases(rules):
    return "".join(["%s = native.%s\n" % (rule, rule) for rule in rules])

# buildifier: disable=unnamed-macro
def lockstep_repositories():
    """Declares @env, @cuda, and stand-ins for the rule sets that Bazel would otherwise download."""
    _environment(name = "env")
    cuda_repository(name = "cuda")
    _stand_in(
        name = "rules_cc",
        file = "cc/defs.bzl",
        content = _native_aliases(["cc_binary", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite"]),
    )
    _stand_in(
        name = "rules_python",
        file = "python/defs.bzl",
        content = _native_aliases(["py_binary", "py_library", "py_test"]),
    )
    _stand_in(
        name = "bazel_skylib",
        file = "bzl_library.bzl",
        content = "def bzl_library(**_kwargs):\n    pass\n",
    )
