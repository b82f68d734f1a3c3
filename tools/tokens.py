#!/usr/bin/env python3
"""Runs lockstep.tokens, from the package that comes with this script."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.dont_write_bytecode = True
    sys.path[0] = str(Path(__file__).resolve().parents[1] / "python")
    from lockstep import tokenizer, tokens

    tokenizer.import_without_pytorch()
    sys.exit(tokens.main())
