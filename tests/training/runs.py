"""Tiny runs, on a made-up language whose words follow each other by a rule."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import wait
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from bert_engine.cli import main
from bert_engine.data.batches import validation_batches
from bert_engine.data.corpus import prepare_corpus
from bert_engine.data.tokenizers import load_tokenizer
from bert_engine.tasks import load_config
from bert_engine.tasks.masked_lm.task import MaskedLM
from bert_engine.training.checkpoints.saver import Saver
from bert_engine.training.steps import Stepper
from tests.training.forks import Forks

ROOT = Path(__file__).parents[2]
WORDS = [consonant + vowel for consonant in "bdfgklmnpr" for vowel in "aeio"]
CONFIG = """
model: {hidden_size: 16, heads: 2, num_hidden_layers: 2, max_position_embeddings: 24}
data: {seq_length: 24}
engine: {device: cpu, optimizer: {lr: 3e-3}}
train: {steps: 6, batch_size: 8, micro_batch_size: 8, log_every: 1, valid_every: 3, checkpoint_every: 2}
"""
NO_DROPOUT = {"model.attn_dropout_ratio": 0, "model.hidden_dropout_ratio": 0}


def write_text(path, documents, seed):
    draw = random.Random(seed)

    def sentence():
        first = draw.randrange(len(WORDS))
        return " ".join(WORDS[(first + i) % len(WORDS)] for i in range(draw.randint(2, 9))) + " ."

    path.write_text("\n\n".join("\n".join(sentence() for _ in range(draw.randint(2, 6))) for _ in range(documents)))


def write_corpus(folder):
    write_text(folder / "train.txt", 120, seed=1)
    write_text(folder / "valid.txt", 12, seed=2)
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *WORDS]))
    (folder / "tiny.yaml").write_text(CONFIG)
    return folder


class Run:
    """Settings are dotted keys. Those given to a call hold for that call alone."""

    def __init__(self, corpus, output, settings):
        self.output, self.config = output, corpus / "tiny.yaml"
        files = {"data.train": "train.txt", "data.valid": "valid.txt", "data.tokenizer": "vocab.txt"}
        self.settings = {key: corpus / name for key, name in files.items()} | {"output": output} | settings

    def arguments(self, command="pretrain", **settings):
        values = {key: "null" if value is None else value for key, value in (self.settings | settings).items()}
        return [command, str(self.config), *(f"{key}={value}" for key, value in values.items())]

    def finish(self, **settings):
        assert main(self.arguments(**settings)) == 0
        return self

    def refusal(self, capsys, **settings):
        capsys.readouterr()
        assert main(self.arguments(**settings)) == 1
        return capsys.readouterr().err

    def start(self, processes=None, **settings):
        """In a process of its own, or in a group of them."""
        return Forks(self.arguments(**settings), self.log, processes)

    def start_torchrun(self, processes, **settings):
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        return subprocess.Popen(
            [
                sys.executable,
                *torchrun,
                f"--nproc-per-node={processes}",
                "-m",
                "bert_engine",
                *self.arguments(**settings),
            ],
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=self.log.open("a"),
            stderr=subprocess.STDOUT,
        )

    @property
    def log(self):
        return self.output.with_suffix(".log")

    def records(self, key):
        path = self.output / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [record for record in map(json.loads, lines) if key in record]

    def series(self, key):
        return [(record["step"], record[key]) for record in self.records(key)]

    def values(self, key):
        return [record[key] for record in self.records(key)]

    def checkpoints(self):
        return [int(path.name.removeprefix("step-")) for path in sorted(self.output.glob("checkpoints/step-*"))]

    def weights(self):
        return load_file(self.output / "model/model.safetensors")

    def files(self):
        return {
            path: path.read_bytes() for path in self.output.rglob("*") if path.is_file() and "cache" not in path.parts
        }


def save_source(folder, corpus, name, **settings):
    """A tiny model of transformers' class `name`, with the corpus's tokenizer."""
    kind = getattr(transformers, name)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 40, "num_hidden_layers": 2}
    sizes |= {"vocab_size": 50, "pad_token_id": 0, "max_position_embeddings": 25 if "Roberta" in name else 24}
    kind(kind.config_class(initializer_range=0.3, **sizes | settings)).save_pretrained(folder / name)
    load_tokenizer(corpus / "vocab.txt").save(folder / name)
    return folder / name


def serve_as_hub(monkeypatch, folder, cache):
    """Any name downloads from `folder`, until the function that this returns is called."""
    online = [True]

    def download(name, allow_patterns, **_):
        cache.mkdir(exist_ok=True)
        for file in (file for pattern in allow_patterns for file in folder.glob(pattern) if online):
            shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return online.clear


@torch.no_grad()
def transformers_loss(name, run):
    """On the run's validation batches, one piece at a time."""
    config, model = load_config(run.output / "config.yaml"), transformers.AutoModelForMaskedLM.from_pretrained(name)
    corpus = prepare_corpus(config.data, run.output, default_tokenizer=name)
    batch = validation_batches(corpus.valid, corpus.tokenizer, config.data).batch(0)
    pieces = batch["input_ids"].split(batch["cu_seqlens"].diff().tolist())
    logits = torch.cat([model(piece[None]).logits[0] for piece in pieces if len(piece)])
    return F.cross_entropy(logits[batch["masked_positions"]], batch["labels"]).item()


def assert_same_run(run, expected):
    weights, wanted = run.weights(), expected.weights()
    assert weights.keys() == wanted.keys()
    assert [name for name in wanted if not torch.equal(weights[name], wanted[name])] == []
    for key in ("loss", "valid_loss", "learning_rate", "loss_scale", "gradient_norm"):
        assert run.series(key) == expected.series(key)


def before_micro_batch(monkeypatch, number, action):
    """Runs `action` once, ahead of the given micro-batch of training, counted from 1, and with no write under way."""
    learn, calls = Stepper.learn, iter(range(1, 10**9))

    save, writes = Saver.save, []

    def noting(saver, *arguments, **options):
        save(saver, *arguments, **options)
        writes.extend(filter(None, [saver._writing]))

    monkeypatch.setattr(Saver, "save", noting)

    def interfering(*arguments, **options):
        if next(calls) == number:
            wait(writes)
            action()
        return learn(*arguments, **options)

    monkeypatch.setattr(Stepper, "learn", interfering)


def before_step(monkeypatch, action):
    """`action` is given the Engine."""
    take = Stepper._step
    monkeypatch.setattr(Stepper, "_step", lambda stepper, step: action(stepper.trainer) or take(stepper, step))


def stop(run, monkeypatch, micro_batch, number=signal.SIGTERM):
    with monkeypatch.context() as patch:
        before_micro_batch(patch, micro_batch, lambda: os.kill(os.getpid(), number))
        assert main(run.arguments()) == 128 + number
    return run


def scale_losses(monkeypatch, factor):
    """By the first item of the list `factor`, as it is at the time."""
    loss = MaskedLM.loss
    monkeypatch.setattr(MaskedLM, "loss", lambda *arguments: loss(*arguments) * factor[0])


def wait_until(condition, process=None, seconds=240):
    """False if the process ends first."""
    deadline = time.monotonic() + seconds
    while not condition():
        if process and process.poll() is not None:
            return False
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return True
