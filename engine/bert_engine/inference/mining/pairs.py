"""What is mined: the distinct queries, the distinct documents, and the pairs that are known to match."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from bert_engine.data.examples.reading import Reader
from bert_engine.data.files import Part, Qrels
from bert_engine.data.search.columns import find_columns
from bert_engine.data.search.corpus import JudgedCorpus
from bert_engine.data.search.rows import TableRows
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Task, name_parts


@dataclass
class MiningPairs:
    """Each text has its number, in the order in which it was first seen."""

    queries: dict[str, int] = field(default_factory=dict)
    documents: dict[str, int] = field(default_factory=dict)
    matches: dict[tuple[int, int], None] = field(default_factory=dict)  # a set that keeps its order

    def add_document(self, text: str) -> int:
        return self.documents.setdefault(text, len(self.documents))

    def add_match(self, query: str, document: int) -> None:
        self.matches[self.queries.setdefault(query, len(self.queries)), document] = None


def read_pairs(task: Task[Any], parts: Sequence[Part]) -> MiningPairs:
    """All documents of all `parts` form one corpus. Those of a table are its positives and any negatives."""
    pairs, reader = MiningPairs(), Reader(task.data, task.report)
    for part in parts:
        if isinstance(part, Qrels):
            _add_corpus(pairs, JudgedCorpus(part, task.report))
            continue
        for row in TableRows(find_columns(part, task.data, task.config.negative_columns, False, False), reader):
            for text, label in zip(row.documents, row.labels, strict=True):
                if label not in (-1, 0, 1):
                    raise UserError(
                        f"{part.name} has grades, classes or scores, which do not tell the pairs that match; label "
                        "those 1 and the others 0, or keep only those rows and leave out that column"
                    )
                document = pairs.add_document(text)
                if label > 0:
                    pairs.add_match(row.query, document)
    reader.finish()
    if not pairs.matches:
        raise UserError(f"{name_parts(parts)} has no query with a positive; name a file with some")
    return pairs


def _add_corpus(pairs: MiningPairs, corpus: JudgedCorpus) -> None:
    numbers = {name: pairs.add_document(text) for name, text in corpus.documents() if text}
    for query, grades in corpus.judgements.items():
        for name, grade in grades.items():
            if grade > 0 and name in numbers:
                pairs.add_match(corpus.queries[query], numbers[name])
