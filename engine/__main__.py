"""`python -m engine`, and `torchrun -m engine`."""

import sys

from engine.cli import program

if __name__ == "__main__":
    sys.exit(program())
