"""Tags words."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bert_engine.data.batches import IGNORED, BatchShape, PackedBatch, Padded
from bert_engine.data.examples.balance import class_weights, describe_counts
from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.labels import Labeller, Labels
from bert_engine.data.examples.reading import Reader
from bert_engine.data.files import Part, name_some
from bert_engine.metrics import Scores
from bert_engine.metrics.mistakes import Analysis
from bert_engine.models.config import EncoderConfig
from bert_engine.support.errors import UserError
from bert_engine.tasks.answers import Answers
from bert_engine.tasks.base import TABLE_KEYS, Row, Task, name_parts
from bert_engine.tasks.tag import finding, mistakes
from bert_engine.tasks.tag.config import TagConfig
from bert_engine.tasks.tag.entities import Scheme, score_entities
from bert_engine.tasks.tag.learning import TaggedFiles
from bert_engine.tasks.tag.sentences import to_predict
from bert_engine.tasks.tag.splitting import WordRules
from bert_engine.tasks.tag.teaching import taught_sentences
from bert_engine.tasks.tag.windows import NO_TOKEN, in_windows
from bert_engine.tasks.tag.words import find_words

_LONE_WORDS = 20  # So many sentences of one word each, and no other, are a file's layout and not its content.


class Tagging(Task[TagConfig]):
    """An example is a window of a sentence. Its `targets` have one id a word, in the `Scheme` of the labels."""

    head = "tag"
    metric = "f1"
    data_keys = (*TABLE_KEYS, "sentence_column", "weight_column")
    prediction_keys = (
        *("task.labels", "task.entities", "task.splitting", "task.joiners", "task.whole_words"),
        "data.sentence_column",
    )
    evaluation_keys = ("data.label_column",)

    def __post_init__(self) -> None:
        super().__post_init__()
        source = self.source
        self._labeller = Labeller(self.config.labels, Labels(source.labels, source.name), self.trains, self.report)
        self.scheme = Scheme(self._labeller.labels.names, self.config.entities)
        has_marks = self.config.joiners is not None or self.config.whole_words is not None
        self._rules = WordRules("text" if has_marks else "tokenizer").unless_given(self.config)
        self._class_weights: np.ndarray | None = None

    def idle_keys(self) -> dict[str, str]:
        keys = ("task.joiners", "task.whole_words") if self.config.splitting not in (None, "text", "words") else ()
        idle = super().idle_keys() | dict.fromkeys(keys, f"with task.splitting={self.config.splitting}")
        of_rows = ("data.group_column", "data.weight_column") if self.config.teacher else ()
        return idle | self._labeller.idle_keys() | dict.fromkeys(of_rows, "with the task.teacher of a tagger")

    def learned_keys(self) -> dict[str, Any]:
        return {f"task.{name}": value for name, value in asdict(self._rules).items()}

    def learn(self, parts: Sequence[Part]) -> tuple["Tagging", Examples]:
        files, examples = self._scan(parts, trains=True)
        task, labeller = copy.copy(self), files.learned_labels(examples)
        task._labeller, task.keeps_head, task._rules = labeller, labeller.keeps_head, files.rules
        task.scheme = Scheme(labeller.labels.names, self.config.entities)
        if not task.scheme.kinds:
            raise UserError(f"{name_parts(parts)} has no tag but O, so there is nothing to learn; add some entities")
        examples = files.with_ids(examples, labeller, task.scheme)
        self.report(
            f"Labels: a tag for each word. Words of each: {describe_counts(task.scheme.names, task._counts(examples))}"
        )
        return task, examples

    def read(self, parts: Sequence[Part]) -> Examples:
        files, examples = self._scan(parts, trains=False)
        return files.with_ids(examples, self._labeller, self.scheme)

    def _scan(self, parts: Sequence[Part], trains: bool) -> tuple[TaggedFiles, Examples]:
        files = TaggedFiles(
            self.config, self.framer, self._rules, self._labeller, Reader(self.data, self.report, trains)
        )
        teacher = self.config.teacher if trains else None
        found = taught_sentences(self, teacher, parts, files.sentences) if teacher else files.sentences.read(parts)
        examples = self.join(files.chunks(found), parts)
        words, sentences = len(examples["places"].values), np.count_nonzero(examples["opens"].values)
        if words == sentences >= _LONE_WORDS and not examples["by_characters"].values.any():
            raise UserError(
                f"{name_parts(parts)}: every sentence has one word. A CoNLL file has empty lines between sentences "
                "only, and a table has a list of words and a list of tags in each row"
            )
        return files, examples

    def _counts(self, examples: Examples) -> np.ndarray:
        return np.bincount(examples["targets"].values, minlength=len(self.scheme.names))[: len(self.scheme.names)]

    def classes(self, examples: Examples) -> Ragged:
        targets, kinds = examples["targets"], {kind: index for index, kind in enumerate(self.scheme.kinds)}
        kind_of = np.array([kinds.get(tag.kind, -1) for tag in self.scheme.tags])
        present = np.unique((targets.owners * len(kinds) + kind_of[targets.values])[kind_of[targets.values] >= 0])
        return Ragged.cut(present % len(kinds), np.bincount(present // len(kinds), minlength=examples.count))

    def fitted(self, train: Examples) -> "Tagging":
        if (given := self.config.class_weights) is None:
            return self
        task, names = copy.copy(self), self.scheme.names
        task._class_weights = class_weights(given, self._counts(train), self._labeller.in_declared_order(), names)
        self.report(f"Class weights: {describe_counts(names, task._class_weights, '.3g')}")
        return task

    def describe(self) -> str:
        return f"{len(self.scheme.names):,} tags, for {name_some(self.scheme.kinds)}"

    def with_head(self, config: EncoderConfig) -> EncoderConfig:
        return config.with_head("tag", self.scheme.names)

    def saved_length(self, config: EncoderConfig) -> int:
        """Tags are found in windows, however long the text."""
        return config.max_length

    def loss_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        (firsts, has_token), weights = _first_tokens(examples), self._word_weights(examples)
        targets, shares = np.full(examples.tokens, IGNORED), np.zeros(examples.tokens, np.float32)
        targets[firsts], shares[firsts] = (
            self._learnable(examples)[has_token],
            weights[has_token] / (weights.sum() or 1),
        )
        return {"targets": Padded(targets, shape.tokens), "shares": Padded(shares, shape.tokens, 0)}

    def output_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        firsts, _ = _first_tokens(examples)
        return {"firsts": Padded(firsts, len(firsts))}

    def _learnable(self, examples: Examples) -> np.ndarray:
        targets = examples["targets"].values.astype(np.int64)
        return np.where((targets < len(self.scheme.names)) & (examples["places"].values != NO_TOKEN), targets, IGNORED)

    def _word_weights(self, examples: Examples) -> np.ndarray:
        targets = self._learnable(examples)
        weights = (targets != IGNORED) * (1.0 if self._class_weights is None else self._class_weights[targets.clip(0)])
        by_row = examples["weights"].values[examples["places"].owners] if "weights" in examples else 1
        return weights.astype(np.float64) * by_row

    def weight(self, examples: Examples) -> np.ndarray:
        return np.bincount(examples["places"].owners, self._word_weights(examples), examples.count)

    def outputs(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        """Returns a row for each word that has a token."""
        return batch.through(model)[batch["firsts"]]

    @property
    def chance_loss(self) -> float:
        return math.log(len(self.scheme.names))

    def loss(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        return (F.cross_entropy(batch.through(model), batch["targets"], reduction="none") * batch["shares"]).sum()

    def score(self, examples: Examples, outputs: Tensor) -> Scores:
        logits = outputs.cpu()
        scores = score_entities(
            (*finding.actual_entities(self.scheme, examples, sentence), sentence.tags, sentence.entities())
            for sentence in finding.tag_sentences(self.scheme, examples, logits)
        )
        targets = torch.from_numpy(self._learnable(examples)[examples["places"].values != NO_TOKEN])
        loss = F.cross_entropy(logits.double(), targets, reduction="sum") / (targets != IGNORED).sum().clamp(min=1)
        return scores._replace(metrics={"loss": loss.item(), **scores.metrics}, outputs=logits)

    def analyse(self, examples: Examples, outputs: Tensor) -> Analysis:
        return mistakes.of_entities(self.scheme, examples, outputs)

    def rows_to_predict(self, part: Part, keep: Sequence[str] = ()) -> Iterator[Row]:
        return to_predict(part, self.data, keep, prefers_text=self.config.splitting in ("text", "tokens"))

    def prepare(self, rows: Sequence[Row]) -> Examples:
        in_pieces = self._rules.by_itself and self.config.entities
        tokens, spans, parts = find_words(self.framer, self._rules, [row[0] for row in rows], in_pieces)
        examples = in_windows(self.framer, tokens, spans.lengths)
        return Examples(
            examples, spans=examples["places"].holding(spans.values), parts=examples["places"].holding(parts)
        )

    def answers(self, rows: Sequence[Row], examples: Examples, outputs: Tensor) -> Answers:
        return finding.as_answers(self.scheme, rows, examples, outputs)


def _first_tokens(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each word that has a token begins among all tokens, and which words have one."""
    places = examples["places"]
    has_token = places.values != NO_TOKEN
    return (places.values + examples["ids"].offsets[places.owners])[has_token], has_token


TASK = Tagging
