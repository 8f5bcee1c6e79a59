"""Pretraining's data: rows that are cut from a token store, and masked."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from bert_engine.data.batches import Batches, PackedBatch, validation_batches
from bert_engine.data.corpus import Corpus, prepare_corpus
from bert_engine.data.fingerprints import Fingerprints
from bert_engine.inference.predictor import Predictor
from bert_engine.tasks.answers import as_dicts
from bert_engine.tasks.base import SourceModel
from bert_engine.tasks.masked_lm.task import MaskedLM, as_examples, describe_guesses
from bert_engine.training.datasets.base import Opening, TrainingData
from bert_engine.training.datasets.sizing import with_micro_batch

_EXAMPLES, _CANDIDATE_ROWS = 5, 64
_CONTEXT = 8  # tokens shown on each side of an example's mask


class CorpusData(TrainingData):
    """The text is tokenized when it is first needed, so that a fault in the source model shows before hours of that."""

    task: MaskedLM

    def __init__(self, opening: Opening) -> None:
        self._opening, self.config = opening, with_micro_batch(opening.config)
        config: Any = self.config
        # Two means cannot share one weight, so a step with pairs must know its counts before it starts.
        self.looks_ahead = pairs = config.model.next_sentence
        tokenizer, source = opening.tokenizer or self.corpus.tokenizer, SourceModel.of(opening.source, MaskedLM.head)
        self.task = MaskedLM(config.task, config.data, tokenizer, source, opening.report, next_sentence=pairs)
        if not opening.resuming:
            self.task.refuse_idle_keys()

    @cached_property
    def corpus(self) -> Corpus:
        config, folder, source, _, resuming, report = self._opening
        own = source.folder if source else None
        return prepare_corpus(
            config.data, folder, default_tokenizer=own, resuming=resuming, report=report, show_progress=True
        )

    @property
    def fingerprints(self) -> Fingerprints:
        return self.corpus.fingerprints

    @cached_property
    def valid(self) -> Batches:
        corpus = self.corpus
        return validation_batches(corpus.valid, corpus.tokenizer, self.config.data, next_sentence=self.looks_ahead)

    @cached_property
    def _train(self) -> Batches:
        config, corpus = self.config, self.corpus
        return Batches(
            corpus.train,
            corpus.tokenizer,
            config.data,
            batch_size=config.train.batch_size,
            seed=config.engine.seed,
            next_sentence=self.looks_ahead,
        )

    def keep(self) -> None:
        self.corpus  # noqa: B018

    def steps_for(self, epochs: float) -> int:
        return math.ceil(epochs * self._train.rows_per_epoch / self.config.train.batch_size)

    def batch(self, step: int, rows: range) -> PackedBatch:
        batch, data = self._train.batch(step, rows), self.config.data
        expected = self.rows(step) * data.seq_length * data.mask_ratio
        return replace(batch, share=len(rows) / self.rows(step) if self.looks_ahead else batch.labelled() / expected)

    def balance(self, batches: Sequence[PackedBatch], gather: Callable[[Any], list[Any]]) -> None:
        own = [(batch.labelled(), batch.labelled("next_sentence_labels")) for batch in batches]
        totals = [sum(counts) for counts in zip(*itertools.chain(*gather(own)), strict=True)]
        for batch, counts in zip(batches, own, strict=True):
            weights = [count / max(total, 1) / batch.share for count, total in zip(counts, totals, strict=True)]
            batch["loss_weights"].numpy()[:] = weights

    def initialize(self, model: Any) -> None:
        if self.task.config.decoder_bias == "frequencies" and model.word_bias is not None:
            frequencies = torch.from_numpy(self.corpus.log_frequencies())
            model.word_bias.detach()[: len(frequencies)] = frequencies

    def describe_length(self) -> str:
        steps, rows = self.config.total_steps, self.config.train.batch_size
        epochs = steps * rows / self._train.rows_per_epoch
        return f"{steps:,} steps of {rows:,} x {self.config.data.seq_length} tokens, {epochs:,.2f} epochs"

    def describe_scores(self, metrics: Mapping[str, float]) -> str:
        text = f"validation loss {metrics['valid_loss']:.4f}  masked-token accuracy {metrics['valid_accuracy']:.1%}"
        if "valid_next_sentence_accuracy" in metrics:
            text += f"  next-sentence accuracy {metrics['valid_next_sentence_accuracy']:.1%}"
        return text

    def opening_lines(self) -> Iterable[str]:
        yield f"Guessing by word frequency alone has a validation loss of {self.corpus.frequency_loss():.4f}"

    def closing_lines(self, predictor: Predictor) -> Iterator[str]:
        """Yields the model's guesses for the middle word of the few validation pieces that are most like prose."""
        tokenizer, batch = self.task.tokenizer, self.valid.batch(0, range(min(self.valid.batch_size, _CANDIDATE_ROWS)))
        tokens, masked = batch["input_ids"], batch.labelled()
        tokens[batch["masked_positions"][:masked]] = batch["labels"][:masked]
        pieces = [piece.tolist() for piece in tokens.split(batch["cu_seqlens"].diff().tolist())]
        words = {token for token in tokens.unique().tolist() if tokenizer.decode([token]).isalpha()}
        for ids in sorted(pieces, key=lambda piece: -sum(token in words for token in piece))[:_EXAMPLES]:
            if not (places := [place for place, token in enumerate(ids) if token in words]):
                return
            place = places[len(places) // 2]
            truth, ids[place] = ids[place], tokenizer.special.mask
            around = tokenizer.decode(ids[max(1, place - _CONTEXT) : min(len(ids) - 1, place + _CONTEXT + 1)])
            (answer,) = as_dicts(predictor.answers([ids], as_examples([ids])))
            yield f"... {' '.join(around.split())} ..."
            yield f"  was {tokenizer.decode([truth])}; guessed {describe_guesses(answer['masks'][0][:3])}"
