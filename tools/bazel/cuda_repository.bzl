"""@cuda: the toolkit that tools/dev/cuda.sh has chosen. With none, all that needs it is skipped."""

# Copied rather than searched in place, where they may lie among a system's other headers.
_HEADERS = "builtin_types.h channel_descriptor.h crt cuComplex.h cublas* cuda*.h* cudnn*.h device_*.h* driver_*.h library_types.h nccl.h nv surface_*.h texture_*.h vector_*.h*"

_LIBRARIES = ["cublasLt", "cudart", "cudnn", "nccl", "nvrtc"]

_BUILD = """
package(default_visibility = ["//visibility:public"])

exports_files(["version.txt"])

# No platform has this. Bazel's own constraint of that kind would need a download.
constraint_setting(name = "toolkit")

constraint_value(name = "absent", constraint_setting = ":toolkit")

cc_library(
    name = "headers",
    hdrs = glob(["include/**"]),
    includes = ["include"],
    target_compatible_with = {constraints},
)

filegroup(
    name = "driver_header",
    srcs = glob(["include/cuda.h"]),
    target_compatible_with = {constraints},
)

cc_library(
    name = "cudnn_frontend",
    hdrs = glob(["frontend/**"]),
    includes = ["frontend/include"],
    deps = [":cudart", ":cudnn", ":nvrtc"],
)
"""

def _find(ctx, folders, name):
    for folder in folders:
        if ctx.path(folder + "/" + name).exists:
            return folder
    fail("%s is in none of %s" % (name, folders))

def _cuda_impl(ctx):
    nvcc = ctx.os.environ.get("LOCKSTEP_NVCC", "")
    includes = ctx.os.environ.get("LOCKSTEP_CUDA_INCLUDES", "").split(":")
    folders = ctx.os.environ.get("LOCKSTEP_CUDA_LIBRARIES", "").split(":")
    build = _BUILD.format(constraints = [] if nvcc else [":absent"])
    for name in _LIBRARIES:
        flags = []
        if nvcc:
            folder = _find(ctx, folders, "lib%s.so" % name)
            flags = ["%s/lib%s.so" % (folder, name), "-Wl,-rpath," + folder]
        build += "cc_library(name = %r, linkopts = %r, deps = [':headers'])\n" % (name, flags)
    ctx.file("BUILD.bazel", build)
    ctx.file("toolkit.bzl", "NVCC = %r\n" % nvcc)
    ctx.file("version.txt", ctx.execute([nvcc, "--version"]).stdout if nvcc else "")
    ctx.file("include/.keep")
    for folder in reversed(includes) if nvcc else []:
        ctx.execute(["sh", "-c", 'cd "$0" && cp -RLf %s "$1"' % _HEADERS, folder, ctx.path("include")])
    if nvcc:
        ctx.execute(["cp", "-R", ctx.os.environ["LOCKSTEP_CUDNN_FRONTEND"], ctx.path("frontend")])
        ctx.execute(["cp", _find(ctx, includes, "nvrtc.h") + "/nvrtc.h", ctx.path("frontend/include")])

cuda_repository = repository_rule(
    _cuda_impl,
    environ = ["LOCKSTEP_CUDA_INCLUDES", "LOCKSTEP_CUDA_LIBRARIES", "LOCKSTEP_CUDNN_FRONTEND", "LOCKSTEP_NVCC"],
)
