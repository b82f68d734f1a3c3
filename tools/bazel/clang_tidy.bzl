"""Runs clang-tidy as one action per translation unit, so Bazel caches each result by content."""

load("@env//:prefix.bzl", "PREFIX")

_TARGET = "x86_64-conda-linux-gnu"

_FLAGS = [
    "-std=c++20",
    "-DNDEBUG",
    "--target=" + _TARGET,
    "--sysroot=%s/%s/sysroot" % (PREFIX, _TARGET),
    "--gcc-toolchain=" + PREFIX,
    "-isystem" + PREFIX + "/include",
    # Highway kernels are the same source on every instruction set; reading one is enough.
    "-DHWY_COMPILE_ONLY_STATIC",
]

def _clang_tidy_impl(target, ctx):
    # buildifier: disable=native-cc-info
    cc_info = CcInfo
    if cc_info not in target:
        return []
    context = target[cc_info].compilation_context
    sources = getattr(ctx.rule.files, "srcs", [])
    headers = depset([f for f in sources if f.extension != "cc"], transitive = [context.headers])
    stamps = []
    for source in sources:
        if source.extension != "cc" or not (source.is_source or source.basename.endswith("_unit.cc")):
            continue
        stamp = ctx.actions.declare_file("%s.tidy/%s.ok" % (target.label.name, source.short_path))
        arguments = ctx.actions.args()
        arguments.add_all([stamp, ctx.file._program, "--quiet", source, "--"] + _FLAGS)
        arguments.add_all(context.quote_includes, format_each = "-iquote%s")
        arguments.add_all(context.system_includes, format_each = "-isystem%s")
        arguments.add_all(context.defines, format_each = "-D%s")
        ctx.actions.run_shell(
            command = 'stamp=$1; shift; "$@" > "$stamp" 2>&1 || { cat "$stamp"; exit 1; }',
            arguments = [arguments],
            inputs = depset([source, ctx.file._config], transitive = [headers]),
            tools = [ctx.file._program],
            outputs = [stamp],
            mnemonic = "ClangTidy",
            progress_message = "Linting " + source.short_path,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(clang_tidy = stamps)]

clang_tidy = aspect(
    _clang_tidy_impl,
    attrs = {
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
        "_program": attr.label(default = "@env//:clang-tidy", allow_single_file = True),
    },
)
