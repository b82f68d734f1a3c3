"""Has hatchling put a whole installation in the wheel, laid out as in the archive.

The `lockstep` on the path is then the program itself, with no Python between it and its caller.
"""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

TAG = "py3-none-manylinux_2_28_x86_64"  # The toolchain's sysroot has glibc 2.28.
ROOT = Path(__file__).resolve().parents[2]


def version() -> str:
    """Gives the commit's date and hash, as pip would not replace a wheel of the same version."""
    status = _output_of("bash", "launcher/cli/commit.sh").split()
    if not status:
        return "0+unknown"
    return f"{_output_of('git', 'log', '-1', '--format=%cs').replace('-', '.')}+g{status[-1]}"


def _output_of(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


def _dev(*arguments: str) -> None:
    # pip's own PYTHONPATH would hide the libraries of the toolchain's Python.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(["bash", ROOT / "dev", *arguments], env=environment, check=True)


class InstallationHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """`./dev package` names the folder that it has assembled. For pip, one is built here."""
        folder = Path(os.environ.get("LOCKSTEP_ASSEMBLED") or self._assemble())
        build_data["tag"] = TAG
        build_data["pure_python"] = False
        build_data["shared_scripts"] = {str(folder / "bin/lockstep"): "lockstep"}
        build_data["shared_data"] = {
            str(folder / name): name for name in ("include", "lib", "share")
        }

    def _assemble(self) -> str:
        self._scratch = tempfile.TemporaryDirectory()  # It is removed when the process ends.
        try:
            _dev("package", "--folder", self._scratch.name)
        finally:
            # Bazel's files for pip's temporary clone would stay in the cache for ever.
            is_passing = ROOT.name.startswith("pip-") or ROOT.parent.name.startswith("pip-")
            _dev("bazel", *(["clean", "--expunge"] if is_passing else ["shutdown"]))
        return self._scratch.name
