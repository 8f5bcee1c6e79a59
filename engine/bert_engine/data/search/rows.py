"""Reads search data of every form as rows of one form: a query, its documents, their labels and a teacher's scores."""

import math
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

from bert_engine.data.examples.cells import as_list, as_text
from bert_engine.data.examples.reading import Reader
from bert_engine.data.files import Record
from bert_engine.data.files.records import fold
from bert_engine.data.search.columns import Columns, ask_about
from bert_engine.data.search.corpus import JudgedCorpus
from bert_engine.data.search.other_labels import refuse_other_labels
from bert_engine.data.search.values import Passage, read_numbers, read_passages
from bert_engine.support.errors import UserError

NONE = math.nan  # in place of a label or a score


class Signal(Enum):
    """What rows tell of their documents, which decides the losses that can learn from them."""

    POSITIVES = "positives"  # The first document is one, and any others are negatives. So it is with the next two.
    TAUGHT = "positives and negatives with a teacher's scores"
    MARGINS = "positives and negatives with a teacher's margins"  # They are kept as scores, with 0 for the positive.
    SCORED = "lists of documents with a teacher's scores"
    LABELLED = "pairs with graded labels"
    BINARY = "pairs with labels of 0 and 1"
    BOTH = "pairs with both a label and a score"


class QueryRow(NamedTuple):
    query: str
    documents: Sequence[str]
    labels: Sequence[float]
    scores: Sequence[float]
    prompt: str | None = None  # of this query, in place of the model's
    groups: Sequence[int] = ()  # keys that tie it to other rows in a split

    def with_negatives(self, most: int) -> "QueryRow":
        """Returns it with its relevant documents, and the first `most` of the others."""
        others = [place for place, label in enumerate(self.labels) if not label > 0]
        kept = sorted(set(range(len(self.labels))) - set(others[most:]))
        labels, scores = ([numbers[place] for place in kept] for numbers in (self.labels, self.scores))
        return self._replace(documents=[self.documents[place] for place in kept], labels=labels, scores=scores)


class TableRows:
    """A row with several positives gives one `QueryRow` for each. `signal` is known once they have been read."""

    def __init__(self, columns: Columns, reader: Reader) -> None:
        self.columns, self._reader = columns, reader
        self.signal: Signal | None = None
        self.target_columns = [name for role, name in columns.roles.items() if role != "prompt"]
        self._has_positives = bool(columns.negatives or {"positive_scores", "negative_scores"} & columns.roles.keys())
        self._classes = {name: columns.table.class_names(name) for name in self.target_columns}
        if self._has_positives and {"label", "score"} <= columns.roles.keys():
            raise ask_about(columns.table, columns.roles["label"])

    def __iter__(self) -> Iterator[QueryRow]:
        columns, has_words = self.columns, False
        wanted = {"data.text_column": columns.query, "data.pair_column": columns.document}
        wanted |= {f"task.negative_columns[{index}]": name for index, name in enumerate(columns.negatives)}
        wanted |= columns.roles
        refuse_other_labels(columns)
        for record in self._reader.records(columns.table, wanted, optional=list(wanted)[2:]):
            cells = dict(zip(wanted, record.values, strict=False))
            rows = self._rows(cells, record)
            has_words = has_words or any(not (row.query + row.documents[0]).isdecimal() for row in rows)
            if not rows:
                self._reader.leave_out(record.place, "a text of the pair is empty")
            yield from rows
        if self.signal and not has_words:
            raise UserError(f"{columns.table.name} has ids in place of texts; name the folder of its corpus instead")

    def _rows(self, cells: dict[str, Any], record: Record) -> list[QueryRow]:
        if as_list(cells["data.text_column"], quoted=True):
            raise UserError(f"{record.place}: the query must be one text, and is a list; give each a row of its own")
        query = as_text(cells["data.text_column"], record, "data.text_column")
        documents, is_list = read_passages(cells["data.pair_column"], record, "data.pair_column")
        if not query.strip() or not any(one.text.strip() for one in documents):
            return []
        numbers = {
            role: read_numbers(cells[role], record, name, self._classes[name])
            for role, name in self.columns.roles.items()
            if role != "prompt"
        }
        prompt = as_text(cells.get("prompt"), record, "prompt") or None
        if numbers and not self._has_positives:
            signal, lists = self._labelled(documents, is_list, numbers, record)
        else:
            keys = (key for key in cells if key.startswith("task.negative_columns"))
            negatives = [one for key in keys for one in read_passages(cells[key], record, key)[0]]
            signal, lists = self._with_positives(documents, negatives, numbers, record)
        if signal != (self.signal or signal):
            assert self.signal
            raise UserError(
                f"{record.place}: this row has {signal.value}, and those before it {self.signal.value}; give every "
                "text a score, or put such rows into a file of their own"
            )
        self.signal = signal
        kept = ([one for one in entries if one[0].strip()] for entries in lists)
        columns, groups = (zip(*entries, strict=True) for entries in kept), self._reader.groups(record)
        return [QueryRow(query, texts, labels, scores, prompt, groups) for texts, labels, scores in columns]

    def _labelled(
        self, documents: list[Passage], is_list: bool, numbers: dict[str, list[float]], record: Record
    ) -> tuple[Signal, list[list[tuple[str, float, float]]]]:
        for role, values in numbers.items():
            self._check_count(role, values, len(documents), record)
        none = [NONE] * len(documents)
        if len(numbers) == 2:
            signal, labels, scores = Signal.BOTH, numbers["label"], numbers["score"]
        elif is_list and "score" in numbers:
            signal, labels, scores = Signal.SCORED, none, numbers["score"]
        else:
            signal, labels, scores = Signal.LABELLED, next(iter(numbers.values())), none
        return signal, [list(zip((one.text for one in documents), labels, scores, strict=True))]

    def _with_positives(
        self, positives: list[Passage], negatives: list[Passage], numbers: dict[str, list[float]], record: Record
    ) -> tuple[Signal, list[list[tuple[str, float, float]]]]:
        role = "score" if "score" in numbers else "label"
        given = numbers.get(role) or numbers.get("negative_scores", [])
        if len(given) < len(negatives) + len(positives) * bool(numbers.get(role)):
            negatives = [one for one in negatives if one.text.strip()]  # An empty cell may have a score or none.
        passages, signal = positives + negatives, Signal.TAUGHT
        if scores := numbers.get(role):
            may_be_margins = not fold(self.columns.roles[role]).endswith("scores") and self.signal != Signal.TAUGHT
            if may_be_margins and len(positives) == 1 and len(scores) == len(negatives):
                signal, scores = Signal.MARGINS, [0.0, *(-margin for margin in scores)]
            self._check_count(role, scores, len(passages), record)
        elif any(numbers.values()):
            for role, texts in (("positive_scores", positives), ("negative_scores", negatives)):
                self._check_count(role, numbers.get(role, []), len(texts), record)
            scores = numbers["positive_scores"] + numbers.get("negative_scores", [])
        elif self._takes_own_scores(passages):
            self.target_columns = list(dict.fromkeys([*self.target_columns, "score"]))
            scores = read_numbers([one.score for one in passages if one.score is not None], record, "score")
            self._check_count("score", scores, len(passages), record)
        else:
            signal, scores = Signal.POSITIVES, [NONE] * len(passages)
        entries = [(one.text, float(at < len(positives)), scores[at]) for at, one in enumerate(passages)]
        return signal, [[entry, *entries[len(positives) :]] for entry in entries[: len(positives)] if entry[0].strip()]

    def _takes_own_scores(self, passages: Sequence[Passage]) -> bool:
        """Those in Tevatron's passages are a teacher's. Those in DPR's contexts only tell how BM25 found them."""
        if all(one.score is None for one in passages) or fold(self.columns.document).endswith("ctxs"):
            return False
        return not self._reader.ignores("score")

    def _check_count(self, role: str, values: Sequence[float], texts: int, record: Record) -> None:
        if len(values) != texts:
            column = self.columns.roles.get(role, role)
            raise UserError(
                f"{record.place}: {column!r:.60} must have a number for each of its {texts} texts; got {len(values)}. "
                f"Mend the row, or leave such columns out with data.ignore_columns=[{','.join(self.target_columns)}]"
            )


def rows_of_corpus(corpus: JudgedCorpus) -> Iterator[QueryRow]:
    """Yields a row for each relevant document. A query's documents of grade 0 are dealt out to them as negatives."""
    judged = {document for grades in corpus.judgements.values() for document in grades}
    texts = {name: text for name, text in corpus.documents() if name in judged}
    idle = []
    for query, grades in corpus.judgements.items():
        positives = [texts[one] for one, grade in grades.items() if grade > 0 and texts.get(one)]
        if not positives or not corpus.queries[query]:
            idle.append(query)
            continue
        negatives = [texts[one] for one, grade in grades.items() if grade <= 0 and texts.get(one)]
        for place, positive in enumerate(positives):
            own = negatives[place :: len(positives)]
            yield QueryRow(corpus.queries[query], [positive, *own], [1] + [0] * len(own), [NONE] * (1 + len(own)))
    if idle:
        corpus.report(f"{corpus.name}: left out {len(idle):,} queries without a positive or a text, as {idle[0]!r:.60}")
