"""What embed and rerank do alike: they read the same rows as data sets, and are scored on those or on a corpus."""

import copy
import itertools
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
from torch import Tensor

from bert_engine.data.batches import BatchShape, Padded
from bert_engine.data.examples.examples import Examples, Ragged, runs
from bert_engine.data.examples.holdout import copy_keys
from bert_engine.data.files import Part, Qrels
from bert_engine.data.search.columns import open_pairs
from bert_engine.data.search.corpus import JudgedCorpus, Judgements
from bert_engine.data.search.rows import QueryRow, Signal
from bert_engine.data.search.runs import Run, check_run_file, write_run
from bert_engine.metrics import Scores
from bert_engine.metrics.ranking import run_loss, score_run
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Task, name_parts
from bert_engine.tasks.search.config import SearchConfig, SetConfig
from bert_engine.tasks.search.judged import is_corpus
from bert_engine.tasks.search.reading import SetReader
from bert_engine.tasks.search.recipe import Recipe
from bert_engine.tasks.search.sets import DataSet, Fitting, choose_loss, has_only_loss, join_sets, split_sets

T = TypeVar("T", bound=SearchConfig)
ROW_KEYS = ("data.label_column", "task.negative_columns", "task.loss")
FILE_KEYS = ("data.ignore_columns", "task.negatives", "task.run_file", "task.ignore_identical_ids")
_COLUMN_KEYS = (
    *(f"data.{key}" for key in ("text_column", "pair_column", "label_column", "group_column", "ignore_columns")),
    "task.negative_columns",
)
_TABLE_KEYS = (*_COLUMN_KEYS, "task.negatives", "task.loss", "train.batch_size")
_MEAN = "mean_score"  # of data sets whose own metrics differ


class SearchTask(Task[T]):
    """An example is a query with its documents. `texts` has a number for the query and for each of them."""

    takes_prompts: ClassVar[bool]  # from a column of the rows
    sequences_a_pair: ClassVar[int]
    recipe: Recipe
    _has_tables = _has_negatives = True  # as far as is known of its training data
    _trained_queries: Collection[int] = ()
    learned: Sequence[DataSet] = ()  # without their examples; none in a resumed run

    # The reader

    def learn(self, parts: Sequence[Part]) -> tuple["SearchTask[T]", Examples]:
        return self.learn_sets([parts])

    def learn_sets(self, entries: Sequence[Sequence[Part]]) -> tuple["SearchTask[T]", Examples]:
        """Entries are mixed in a batch unless they have weights, keys of their own, or rows of different kinds."""
        own, weights = self.config.sets or [SetConfig()] * len(entries), getattr(self.data, "weights", None)
        if len(own) != len(entries):
            raise UserError(f"task.sets must have one mapping for each of the {len(entries)} entries of data.train")
        if self.config.run_file:
            raise UserError("task.run_file is for `bert-engine evaluate`; leave it out")
        reader, sets, numbers = SetReader(self, self.tokenize, True, self.takes_prompts), [], dict[Any, int]()
        apart, set_numbers = bool(weights or self.config.sets), []
        for entry, parts in enumerate(entries if apart else [list(itertools.chain(*entries))]):
            found = reader.read(parts, own[entry]) if parts else []
            if weights and len(found) > 1:
                raise UserError(f"{found[0].name} and {found[1].name} differ in kind; give each an entry and a weight")
            for one in found:
                sets.append(one := self._with_loss(one, own[entry].loss or self.config.loss, trains=True))
                set_numbers.append(entry if weights else numbers.setdefault((entry, one.signal), len(numbers)))
                self.report(f"{one.name}: {one.examples.count:,} rows of {one.signal.value}. The loss is {one.loss}")
        task = copy.copy(self)
        task.learned = [one._replace(examples=one.examples.take(np.zeros(0, int))) for one in sets]
        task._trained_queries = reader.queries
        task._has_tables = not all(isinstance(part, Qrels) for parts in entries for part in parts)
        task._has_negatives = any(one.has_lists for one in sets)
        task.take_on(sets, reader.prompts)
        return task, join_sets(sets, set_numbers)

    def read(self, parts: Sequence[Part]) -> Any:
        if corpora := [part for part in parts if isinstance(part, Qrels)]:
            if len(parts) > 1:
                raise UserError(
                    f"{corpora[0].name} is of a corpus, which is scored alone; name only it as FILE or data.valid"
                )
            if self.config.run_file:
                check_run_file(self.config.run_file)
            corpus = JudgedCorpus(corpora[0], self.report)
            corpus.leave_out_trained(self._trained_queries)
            return self.read_corpus(corpus)
        for key in ("run_file", "ignore_identical_ids", "first_stage"):
            if getattr(self.config, key, None):
                raise UserError(f"task.{key} is for scoring on a corpus, and {parts[0].name} is none; leave it out")
        found = SetReader(self, self.tokenize, False, self.takes_prompts).read(parts, SetConfig())
        return join_sets([self._with_loss(one, self.config.loss, trains=False) for one in found], range(len(found)))

    def _with_loss(self, found: DataSet, asked: str, trains: bool) -> DataSet:
        found = self.arranged(found._replace(loss=choose_loss(found, self.losses_for(found), asked, trains)))
        if trains and found.signal in (Signal.POSITIVES, Signal.TAUGHT) and not found.has_lists:
            if found.loss != "in_batch":
                raise UserError(
                    f"{found.name} has no negatives, which the loss {found.loss} needs; `bert-engine mine` adds them"
                )
            if self.batch_size < 2:
                raise UserError("train.batch_size must be at least 2, since a pair's negatives are the other pairs")
        if found.signal == Signal.POSITIVES and not found.has_lists and found.examples.count > 1:
            for name, texts in zip(("query", "positive"), found.examples["texts"].values.reshape(-1, 2).T, strict=True):
                if not np.ptp(texts):
                    raise UserError(
                        f"all rows of {found.name} have the same {name}, so no document competes with another; "
                        "check data.text_column and data.pair_column"
                    )
        scores = found.examples["scores"].values
        if trains and found.signal != Signal.MARGINS and (np.abs(scores) <= 1).all():
            self.report(
                f"{found.name}: all scores lie between -1 and 1, and are taken for logits. Cosines or probabilities "
                "teach little so; `bert-engine mine` with task.teacher gives logits"
            )
        return found

    @abstractmethod
    def losses_for(self, found: DataSet) -> Fitting: ...

    def arranged(self, found: DataSet) -> DataSet:
        """Returns the examples as their loss takes them."""
        return found

    @abstractmethod
    def tokenize(self, rows: Sequence[QueryRow], numbers: dict[bytes, int]) -> Examples: ...

    @abstractmethod
    def take_on(self, sets: Sequence[DataSet], prompts: set[str | None]) -> None:
        """Sets what a new copy of the task has learned of its training data."""

    @abstractmethod
    def read_corpus(self, corpus: JudgedCorpus) -> Any: ...

    def classes(self, examples: Examples) -> Ragged:
        return examples.get("sets") or super().classes(examples)

    def groups(self, examples: Examples) -> Ragged:
        """Rows of one query stay together, and so do a pair and the same two texts in the other order."""
        texts = examples["texts"]
        queries, firsts = (texts.values[texts.offsets[:-1] + place] for place in (0, 1))
        pairs = -1 - (np.minimum(queries, firsts) << 32 | np.maximum(queries, firsts))
        return Ragged.cut(np.column_stack([queries, pairs]).ravel(), 2).beside(examples.get("groups"))

    def identities(self, examples: Examples) -> Ragged | None:
        """A row is known by its query and first document, whatever negatives it has."""
        if is_corpus(examples):
            return None
        sequences = examples["lengths"]
        lengths = sum(sequences.values[sequences.offsets[:-1] + place] for place in range(self.sequences_a_pair))
        return copy_keys(examples["ids"], np.asarray(lengths), self.tokenizer.special.unk).beside(
            examples.get("groups")
        )

    def check_keys(self, parts: Sequence[Part], given: Collection[str]) -> None:
        """A file may lack the columns that a model was trained with, but not those that are named for it."""
        tables = [part for part in parts if not isinstance(part, Qrels)]
        if not tables and (idle := [key for key in _TABLE_KEYS if key in given]):
            raise UserError(f"{idle[0]} has no effect on {name_parts(parts)}; leave it out")
        named = {"data.label_column": [self.data.label_column], "task.negative_columns": self.config.negative_columns}
        for key, part in itertools.product([key for key in named if key in given], tables):
            table = open_pairs(part, self.data)[0]
            table.all_columns()
            for name in named[key] or ():
                table.find(str(name), key)

    def check_keys_on(self, data: Any, given: Collection[str]) -> None:
        """The loss that a model was trained with gives way to that of other rows, but one that is asked for may not."""
        if "task.loss" in given and self.config.loss != "auto" and not has_only_loss(data, self.config.loss):
            raise UserError(
                f"task.loss={self.config.loss} cannot use these rows; leave it out, to get their usual loss"
            )
        if "task.negatives" in given and self.config.negatives and data["texts"].lengths.max() <= 2:
            raise UserError("task.negatives has no effect on rows without negatives; leave it out")

    def idle_keys(self) -> dict[str, str]:
        has_tables = self._has_tables or getattr(self.data, "valid_sources", None)
        idle = {} if has_tables else dict.fromkeys(_COLUMN_KEYS, "on a corpus")
        return super().idle_keys() | idle | ({} if self._has_negatives else {"task.negatives": "without negatives"})

    def lowered(self, texts: Sequence[str]) -> Sequence[str]:
        return [text.lower() for text in texts] if self.recipe.encoder.get("do_lower_case") else texts

    def with_skipped(self, sequences: Examples, prompts: Sequence[str], prompt_of: np.ndarray) -> Examples:
        """Adds each sequence's tokens of its prompt, where the pooling leaves those out."""
        if not self.recipe.pools_prompt:
            lengths = self.framer.lead + self.framer.encode(self.lowered(prompts)).lengths
            skipped = (lengths * np.array(list(map(bool, prompts))))[prompt_of]
            sequences["skipped"] = Ragged.cut(np.minimum(skipped, sequences["lengths"].values - 1))
        return sequences

    def output_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        return {"skipped": Padded(examples["skipped"].values, shape.sequences, 0)} if "skipped" in examples else {}

    # The metrics

    def metric_for(self, valid: Examples) -> str:
        if is_corpus(valid):
            return "ndcg_at_10"
        names = {self.metric_of(valid.take(rows), signal) for _, rows, signal in split_sets(valid)}
        return names.pop() if len(names) == 1 else _MEAN

    def tie_margin(self, valid: Examples) -> float:
        """Returns one row's share of a mean over ranks. A smaller difference may be a single row's luck."""
        return 1 / valid.count if self.metric_for(valid) in ("mrr", "ndcg_at_10") and not is_corpus(valid) else 0

    @abstractmethod
    def metric_of(self, examples: Examples, signal: Signal) -> str: ...

    @abstractmethod
    def score_set(self, examples: Examples, outputs: Tensor, signal: Signal) -> Scores: ...

    def score(self, data: Examples, outputs: Tensor) -> Scores:
        """With several data sets, each metric is the mean over those that have it."""
        (_, _, signal), *others = sets = split_sets(data)
        if not others:
            return self.score_set(data, outputs, signal)
        values, own, details, sequences = dict[str, list[float]](), {}, [], data["lengths"]
        for number, rows, signal in sets:
            examples = data.take(rows)
            found = self.score_set(examples, outputs[runs(sequences.offsets[rows], sequences.lengths[rows])], signal)
            for name, value in found.metrics.items():
                values.setdefault(name, []).append(value)
            own[number] = found.metrics[self.metric_of(examples, signal)]
            details += [f"Data set {number + 1}: {describe_metrics(found.metrics)}", *found.details]
        values |= {_MEAN: list(own.values())}
        return Scores({name: float(np.mean(some)) for name, some in values.items()}, details)

    def score_found(self, run: Run, judgements: Judgements, scale: float) -> Scores:
        if self.config.run_file:
            write_run(self.config.run_file, run)
        return Scores({"loss": run_loss(run, judgements, scale), **score_run(run, judgements)})


def describe_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())


def number_texts(tokens: Ragged, numbers: dict[bytes, int]) -> np.ndarray:
    """Returns a number for each text, which is the same for those that the model cannot tell apart."""
    return np.array([numbers.setdefault(tokens[row].tobytes(), len(numbers)) for row in range(len(tokens))], np.int64)


def grades_of(examples: Examples, signal: Signal) -> np.ndarray:
    """Returns how relevant each document is. Where only a teacher tells, its best of each list has grade 1."""
    if signal != Signal.SCORED:
        return examples["labels"].values
    scores = examples["scores"]
    return (scores.values == np.maximum.reduceat(scores.values, scores.offsets[:-1])[scores.owners]).astype(np.float32)
