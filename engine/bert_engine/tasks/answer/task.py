"""Extractive question answering."""

import copy
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bert_engine.data.batches import BatchShape, PackedBatch, Padded
from bert_engine.data.examples.chunks import chunked
from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.reading import Reader, group_key, text_key
from bert_engine.data.files import Part
from bert_engine.metrics import Scores
from bert_engine.metrics.answers import score_answers
from bert_engine.models.config import EncoderConfig
from bert_engine.support.errors import UserError
from bert_engine.tasks.answer.choosing import Choices, choose, log_sum_exp
from bert_engine.tasks.answer.config import AnswerConfig
from bert_engine.tasks.answer.reading import MAX_CHARACTERS, Question, questions_to_predict, read_questions
from bert_engine.tasks.answer.windows import find_targets, in_windows
from bert_engine.tasks.answers import Answers, Plain
from bert_engine.tasks.base import TABLE_KEYS, Row, Task, name_parts

_USUAL_LENGTH = 384  # Published models were trained with it.
_USUAL_ANSWER = 30  # tokens, as in transformers' examples
_ANSWERS_THAT_FIT = 0.99  # of a run's. A few long ones would let the model give long spans for all.


class Answering(Task[AnswerConfig]):
    """An example is a question beside one window of its context. Its `targets` are two places in that sequence."""

    head = "answer"
    metric = "f1"
    data_keys = (*TABLE_KEYS, "pair_column", "weight_column")
    prediction_keys = ("data.pair_column", "task.stride", "task.max_answer_length", "task.unanswerable")
    evaluation_keys = ("data.label_column",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tokenizer.backend is None:
            raise UserError(f"the tokenizer {self.tokenizer.name} does not tell where its tokens lie, as answers need")
        if len(self.source.labels) not in (0, 2):
            raise UserError(
                f"{self.source.name} must have 2 outputs, a start and an end; got {len(self.source.labels)}"
            )

    @classmethod
    def default_seq_length(cls, folder: Path) -> int:
        return _USUAL_LENGTH

    def learned_keys(self) -> dict[str, Any]:
        return {f"task.{key}": getattr(self.config, key) for key in ("unanswerable", "max_answer_length")}

    def learn(self, parts: Sequence[Part]) -> tuple["Answering", Examples]:
        examples, task = self._read(parts, trains=True), copy.copy(self)
        task.keeps_head = bool(self.source.labels)
        if not _is_answered(examples).any():
            raise UserError(f"{name_parts(parts)} has no question with an answer; check data.label_column")
        return task, examples

    def fitted(self, train: Examples) -> "Answering":
        task, config = copy.copy(self), self.config
        longest = int(np.quantile(_answer_lengths(train), _ANSWERS_THAT_FIT, method="higher"))
        learned = {"unanswerable": not _is_answered(train).all(), "max_answer_length": max(longest, _USUAL_ANSWER)}
        task.config = config.model_copy(update={key: learned[key] for key in learned if getattr(config, key) is None})
        return task

    def read(self, parts: Sequence[Part]) -> Examples:
        examples = self._read(parts, trains=False)
        if not self.trains and self.config.unanswerable is None and not _is_answered(examples).all():
            self.report(f"{self.source.name} always answers; if it has learned not to, set task.unanswerable=true")
        if not self.trains and (count := np.count_nonzero(_answer_lengths(examples) > self._longest_answer)):
            self.report(
                f"task.max_answer_length allows {self._longest_answer} tokens, which is fewer than the answer of "
                f"{count:,} of the questions has"
            )
        return examples

    def _read(self, parts: Sequence[Part], trains: bool) -> Examples:
        chunks, count, without = [], 0, 0
        for questions in chunked(read_questions(Reader(self.data, self.report, trains), parts)):
            chunks.append(self._labelled(questions, count))
            count, without = count + len(questions), without + sum(not one.answers for one in questions)
        examples = self.join(chunks, parts)
        counts = f"{count:,} questions{f', {without:,} of them without an answer' * bool(without)}"
        self.report(f"{name_parts(parts)}: {counts}. Their {examples.count:,} windows are the examples")
        holds_it = examples["targets"].values[::2] != examples["null"].values
        if trains and (lost := count - without - len(np.unique(examples["question"].values[holds_it]))):
            self.report(f"No window holds the whole answer of {lost:,} of them; raise task.stride or data.seq_length")
        return examples

    def _labelled(self, questions: Sequence[Question], first_number: int) -> Examples:
        """Adds the text that each window covers, from the character `offset` on, and the right answers as JSON."""
        windows = self.prepare(questions)
        rows, spans = windows["question"].values, windows["spans"]
        own, cuts = [questions[row] for row in rows.tolist()], spans.offsets[1:-1]
        covered = [(int(one.min()), int(one.max())) if len(one) else (0, 0) for one in np.split(spans.values, cuts)]
        keys = [[group_key(one.text, one.context), *one.groups] for one in questions]
        return Examples(
            windows,
            question=Ragged.cut(rows + first_number),
            targets=Ragged.cut(find_targets(windows, [one.span for one in questions]).ravel(), 2),
            text=Ragged.of_texts([one.context[start:end] for one, (start, end) in zip(own, covered, strict=True)]),
            offset=Ragged.cut(np.array([start for start, _ in covered])),
            answers=Ragged.of_texts([json.dumps(one.answers) if one.answers else "" for one in own]),
            weights=Ragged.cut(np.array([one.weight for one in own])),
            groups=Ragged.of(keys, np.int64).take(rows),
            ties=Ragged.cut(np.array([text_key(one.context) for one in questions], np.int64)[rows]),
        )

    def report_cuts(self, where: str, count: int) -> None:
        if count:
            questions = "1 question was" if count == 1 else f"{count:,} questions were"
            self.report(f"{where}: {questions} cut, to leave room for the context in data.seq_length")

    def describe(self) -> str:
        return "to find an answer in a text" + ", or that there is none" * bool(self.config.unanswerable)

    def with_head(self, config: EncoderConfig) -> EncoderConfig:
        return config.with_head("answer", self.source.labels or ("start", "end"))

    def weight(self, examples: Examples) -> np.ndarray:
        return examples["weights"].values

    def loss_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        weights = self.weight(examples)
        shares = (weights / weights.sum() / 2).astype(np.float32)
        targets = np.zeros((examples.tokens, 2), np.float32)
        targets[_target_places(examples), [0, 1]] = shares[:, None]
        return {
            "owners": Padded(examples["ids"].owners, shape.tokens),
            "shares": Padded(shares, shape.examples, 0),
            "targets": Padded(targets, shape.tokens, 0),
        }

    def loss(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        """The mean cross-entropy of a window's start and end, each over that window's tokens."""
        logits, shares = batch.through(model), batch["shares"]
        is_own = batch["owners"] == torch.arange(len(shares), device=shares.device)[:, None]
        totals = logits.T[:, None].where(is_own, torch.finfo(logits.dtype).min).logsumexp(2)  # [2, windows]
        return (totals * shares).sum() - (logits * batch["targets"]).sum()

    @property
    def chance_loss(self) -> float:
        return math.log(self.framer.limit)

    def outputs(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        """Returns the logits of a start and of an end for each token."""
        return batch.through(model)

    def score(self, examples: Examples, outputs: Tensor) -> Scores:
        logits = outputs.cpu().numpy()
        chosen, given, right = self._choose(examples, logits), [], []
        offsets = examples["offset"].values[chosen.windows] * (chosen.ends > 0)
        for window, start, end in zip(chosen.windows, chosen.starts - offsets, chosen.ends - offsets, strict=True):
            given.append(examples["text"].text(window)[start:end])
            right.append(json.loads(examples["answers"].text(window) or "[]"))
        scores = score_answers(given, right)
        losses = log_sum_exp(logits, examples.token_offsets[:-1]) - logits[_target_places(examples), [0, 1]]
        return scores._replace(metrics={"loss": float(losses.mean()), **scores.metrics})

    @property
    def _longest_answer(self) -> int:
        return self.config.max_answer_length or _USUAL_ANSWER

    def _choose(self, examples: Examples, logits: np.ndarray) -> Choices:
        return choose(examples, logits, self._longest_answer, bool(self.config.unanswerable))

    def with_texts(self, count: int) -> "Answering":
        if count != 2:
            raise UserError(f"{self.source.name} takes a tuple of a question and its context for each row")
        return self

    def rows_to_predict(self, part: Part, keep: Sequence[str] = ()) -> Iterator[Row]:
        return questions_to_predict(part, self.data, keep)

    def prepare(self, rows: Sequence[Row]) -> Examples:
        contexts = [row[1] for row in rows]
        if (longest := max(map(len, contexts))) > MAX_CHARACTERS:
            raise UserError(f"a context may have {MAX_CHARACTERS:,} characters; got {longest:,}")
        return in_windows(self.framer, self.config.stride, [row[0] for row in rows], contexts)

    def answers(self, rows: Sequence[Row], examples: Examples, outputs: Tensor) -> Answers:
        chosen = self._choose(examples, outputs.numpy())
        spans = zip(rows, chosen.starts.tolist(), chosen.ends.tolist(), strict=True)
        found = [row[1][start:end] for row, start, end in spans]
        texts = [text.strip() for text in found]  # A token may have the blank before it.
        starts = chosen.starts + [len(text) - len(text.lstrip()) for text in found]
        ends = starts + list(map(len, texts))
        return {"answer": Plain(texts, ""), "start": starts, "end": ends, "score": chosen.scores.round(7)}


def _is_answered(examples: Examples) -> np.ndarray:
    return examples["answers"].lengths > 0


def _answer_lengths(examples: Examples) -> np.ndarray:
    """Returns the tokens of the answer of each question, or 1 where no window holds one."""
    firsts = np.flatnonzero(np.diff(examples["question"].values, prepend=-1))
    return np.maximum.reduceat(np.diff(examples["targets"].values.reshape(-1, 2))[:, 0] + 1, firsts)


def _target_places(examples: Examples) -> np.ndarray:
    """Returns where each window's start and end are among all tokens."""
    return examples.token_offsets[:-1, None] + examples["targets"].values.reshape(-1, 2)


TASK = Answering
