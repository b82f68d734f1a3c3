"""Fails on a using-declaration or a namespace alias that its file never uses.

clang-tidy makes these two checks only in the file that the compiler is given, and that is a
folder's generated unit.
"""

import re
import sys
from pathlib import Path

DECLARATION = re.compile(r"^ *(?:using [\w:]*::(\w+);|namespace (\w+) = .*;)", re.MULTILINE)


def main() -> int:
    status = 0
    for path in sys.argv[1:]:
        code = re.sub(r"//.*", "", Path(path).read_text())
        rest = DECLARATION.sub("", code)
        for found in DECLARATION.finditer(code):
            name = found[1] or found[2]
            if not re.search(rf"\b{name}\b", rest):
                line = code.count("\n", 0, found.start()) + 1
                print(f"{path}:{line}: '{name}' is declared here but not used")
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
