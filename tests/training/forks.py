"""Starts `bert-engine` as forks of a server that has done the imports, which take far longer than a tiny run."""

import multiprocessing
import os
import signal
import sys
import time

from tests.ranks import rank_variables

_CONTEXT = multiprocessing.get_context("forkserver")
_IMPORTED = [
    "bert_engine.training.run",
    "bert_engine.tasks.masked_lm.task",
    "transformers.models.auto.tokenization_auto",
]
_IMPORTED += ["transformers.models.bert.tokenization_bert", "tensorboard.summary.writer.record_writer"]


def _command(commands, log, variables):
    import torch

    from bert_engine.cli import main
    from bert_engine.training.datasets import examples
    from bert_engine.training.logging.plot import Plot

    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY)
    sys.stdout, sys.stderr = (os.fdopen(os.dup2(output, stream), "w", buffering=1) for stream in (1, 2))
    os.environ.update(variables)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    torch.set_num_threads(1)
    Plot.draw = lambda self: None
    read = examples.read_splits
    examples.read_splits = lambda *given: print(f"Process {os.getenv('RANK')} reads the examples") or read(*given)
    sys.exit(next(filter(None, map(main, commands)), 0))


class Forks:
    """Like a Popen. With `size`, so many processes with torchrun's variables, but nobody to stop them."""

    def __init__(self, arguments, log, size=None, then=(), **variables):
        _CONTEXT.set_forkserver_preload(_IMPORTED)
        ranks = rank_variables(size) if size else [{}]
        self.processes = [
            _CONTEXT.Process(target=_command, args=([arguments, *then], log, variables | own)) for own in ranks
        ]
        for process in self.processes:
            process.start()

    @classmethod
    def in_turn(cls, commands, log, size):
        """The same processes run each command, until one fails."""
        return cls(commands[0], log, size, then=commands[1:])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()

    def poll(self):
        codes = [process.exitcode for process in self.processes]
        return None if None in codes else next(filter(None, codes), 0)

    def wait(self, timeout=300):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        assert self.poll() is not None, f"still running after {timeout} s"
        return self.poll()

    def terminate(self):
        for process in self.processes:
            process.terminate()

    def kill(self):
        for process in self.processes:
            process.kill()
