"""From the `data` section of a config to a tokenizer and two token stores, each made once and then reused."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bert_engine.data import summary
from bert_engine.data.cache import StoreCache
from bert_engine.data.config import DataConfig
from bert_engine.data.files.finding import UNTAGGED
from bert_engine.data.fingerprints import VERSION, Fingerprints, digest
from bert_engine.data.inputs import Inputs, find_inputs
from bert_engine.data.store import TokenStore
from bert_engine.data.tokenizers import Tokenizer, load_tokenizer
from bert_engine.migrations import first_format
from bert_engine.support.atomic import WriteError
from bert_engine.support.errors import UserError, printable
from bert_engine.support.run_layout import RunLayout

_TEXT, _TOKENIZER = "the text of data.train or data.valid", "the tokenizer (data.tokenizer)"


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: TokenStore
    valid: TokenStore
    fingerprints: Fingerprints

    def log_frequencies(self) -> np.ndarray:
        """Returns the log of each token's share of the training text, with one added to each count, as float32."""
        counts = np.where(self.tokenizer.is_special, 0, self.train.counts) + 1
        return np.log(counts / counts.sum()).astype(np.float32)

    def frequency_loss(self) -> float:
        """Returns the validation loss, in nats, of guessing each token by its frequency in training (plus one)."""
        ordinary = ~self.tokenizer.is_special
        train, valid = self.train.counts[ordinary] + 1, self.valid.counts[ordinary]
        return float(-(valid * np.log(train / train.sum())).sum() / max(valid.sum(), 1))


def prepare_corpus(
    config: DataConfig,
    output: Path,
    *,
    default_tokenizer: str | Path | None = None,
    resuming: Fingerprints | None = None,
    report: Callable[[str], None] | None = None,
    show_progress: bool = False,
    show_sample: bool = False,
) -> Corpus:
    """Any number of processes may call this at once: one does the work, and the others wait for it.

    With `resuming`, text or a tokenizer other than that run's is refused before anything is tokenized.
    """

    def say(*lines: str) -> None:
        if report:
            for line in lines:
                report(printable(line))

    folder = config.cache or RunLayout(output).cache
    version = resuming.version if resuming else VERSION
    try:
        outside = [folder, output]
        inputs = first_format.find_inputs(config, outside) if version == 1 else find_inputs(config, outside, UNTAGGED)
        say(*summary.describe_inputs(inputs, in_full=show_sample))
        source = config.tokenizer or default_tokenizer
        given = load_tokenizer(source) if source and version != 1 else None  # A fault in it shows before any long work.
        cache = StoreCache(folder, inputs, say, show_progress, is_new_run=not resuming)
        train_text, valid_text = inputs.digests(folder)
        grouping = [len(source.parts) for source in inputs.train]
        text = digest(train_text, valid_text, *([grouping] if config.weights else []))
        if resuming and resuming.text != text:
            raise _changed(_TEXT, output)
        if version == 1:
            tokenizer, fingerprint = first_format.find_tokenizer(config.tokenizer, default_tokenizer, output)
            name = digest(version, text, fingerprint)
        else:
            tokenizer = given or cache.trained_tokenizer(train_text, config)
            fingerprint = tokenizer.fingerprint
            name = digest(version, train_text, valid_text, grouping, fingerprint)
        if resuming and resuming.tokenizer != fingerprint:
            raise _changed(_TOKENIZER, output)
        train, valid, notes = cache.stores(name, tokenizer, mend_cuts=version != 1)
    except (OSError, WriteError) as error:
        reason = error.reason if isinstance(error, WriteError) else error.strerror or error
        raise UserError(
            f"cannot write the token store in {folder}: {reason}; "
            "make room or allow writing there, or set data.cache to another folder"
        ) from None
    say(*summary.describe_stores(inputs, train, valid, notes))
    if show_sample:
        say(*summary.describe_samples(inputs, train, tokenizer))
    _check_weights(config, inputs, train)
    return Corpus(tokenizer, train, valid, Fingerprints(text, fingerprint, version))


def _check_weights(config: DataConfig, inputs: Inputs, train: TokenStore) -> None:
    for weight, source, section in zip(config.weights or (), inputs.train, train.sections, strict=False):
        if weight and not section.tokens:
            raise UserError(
                f"data.weights gives {source.name} a share of the rows, but it has no text that is not in an earlier "
                "entry of data.train or in the validation text"
            )


def _changed(what: str, output: Path) -> UserError:
    return UserError(
        f"{what} has changed since the run in {output} began, so it cannot go on with the same batches; "
        "put back what it had, or start a new run with another output"
    )
