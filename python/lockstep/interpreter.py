"""The command `lockstep-python`, which runs the Python that the wheel was installed into.

The installer writes that Python's path into the command, and puts the command beside the program.
That is how the program finds it, whatever PATH holds.
"""

import os
import sys


def main() -> None:
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
