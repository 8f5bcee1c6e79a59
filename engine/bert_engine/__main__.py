"""`python -m bert_engine`, and `torchrun -m bert_engine`."""

import sys

from bert_engine.cli import program

if __name__ == "__main__":
    sys.exit(program())
