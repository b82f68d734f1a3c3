"""Turns `bazel aquery --output=jsonproto`, on standard input, into compile_commands.json."""

import argparse
import json
import re
import sys
from pathlib import Path

TARGET = "x86_64-conda-linux-gnu"
# clang does not know these.
GCC_ONLY = {"-fno-canonical-system-headers", "-Wno-maybe-uninitialized"}


def sources_of(compiled: str, checkout: Path) -> list[str]:
    """The checkout's files behind what the compiler gets, which may be a folder's unit."""
    if unit := re.fullmatch(r"bazel-out/[^/]+/bin/(.+)/\w+_unit\.cc", compiled):
        return [f"{unit[1]}/{file.name}" for file in (checkout / unit[1]).glob("*.cc")]
    return [compiled] if (checkout / compiled).exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["checkout", "environment", "execution_root"]:
        parser.add_argument(name, type=Path)
    paths = parser.parse_args()

    # What the environment's g++ knows without being told. Its warnings are not clang's.
    implied = [
        f"--target={TARGET}",
        f"--sysroot={paths.environment / TARGET / 'sysroot'}",
        f"--gcc-toolchain={paths.environment}",
        f"-isystem{paths.environment / 'include'}",
        "-Wno-error",
    ]
    # Bazel remakes the execution root's own `external` at each build.
    homes = {"bazel-out/": paths.execution_root, "external/": paths.execution_root.parent.parent}

    def absolute(argument: str) -> str:
        return re.sub(
            r"^(-I|-iquote|-isystem)?(bazel-out/|external/)",
            lambda found: f"{found[1] or ''}{homes[found[2]]}/{found[2]}",
            argument,
        )

    commands = {}
    for action in json.load(sys.stdin)["actions"]:
        arguments = action["arguments"]
        compiled = arguments[arguments.index("-c") + 1]
        flags = [absolute(a) for a in arguments if a not in GCC_ONLY and a != compiled] + implied
        for source in sources_of(compiled, paths.checkout):
            # A file that is compiled apart keeps its own command.
            if source == compiled or source not in commands:
                commands[source] = {
                    "directory": str(paths.checkout),
                    "file": source,
                    "arguments": [*flags, source],
                }
    json.dump([commands[source] for source in sorted(commands)], sys.stdout, indent=1)


if __name__ == "__main__":
    main()
