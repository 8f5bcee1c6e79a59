"""Searches a corpus with an embedder, a piece at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from bert_engine.data.examples.chunks import cut
from bert_engine.data.examples.examples import Examples
from bert_engine.data.search.corpus import JudgedCorpus, Judgements
from bert_engine.data.search.runs import Run
from bert_engine.metrics.nearest import Nearest
from bert_engine.metrics.ranking import DEPTH
from bert_engine.support.ahead import map_ahead
from bert_engine.support.progress import progress
from bert_engine.tasks.search.judged import judgements_of, names_of, with_ids

OutputsOf = Callable[[Any], Tensor]
Tokenize = Callable[[Sequence[str], str], Examples]  # texts, and their role

_PIECE_TEXTS, _PIECE_CHARACTERS = 1 << 13, 1 << 21
_THREADS = 3


def in_pieces(texts: Iterable[str]) -> Iterator[list[str]]:
    return cut(texts, len, _PIECE_TEXTS, _PIECE_CHARACTERS)


def tokenized(tokenize: Tokenize, pieces: Iterable[list[str]], role: str) -> Iterator[Examples]:
    """Yields pieces, while threads tokenize the next ones."""
    with map_ahead(lambda piece: tokenize(piece, role), pieces, _THREADS, _THREADS) as ready:
        yield from ready


class Searchable:
    """The queries and the documents of a corpus, as pieces of examples. `names` fills up as the documents are read."""

    def __init__(self, judgements: Judgements, queries: Examples, documents: Iterable[Examples], names: list[str]):
        self.judgements, self._queries, self._documents, self.names = judgements, queries, documents, names
        self.cut = 0  # documents, once they have been searched

    @classmethod
    def of_files(cls, corpus: JudgedCorpus, tokenize: Tokenize) -> "Searchable":
        names, positions = list[str](), [0]

        def texts() -> Iterator[str]:
            for name, text in corpus.documents():
                names.append(name)
                yield text

        def pieces() -> Iterator[list[str]]:
            for piece in in_pieces(texts()):
                positions.append(corpus.position)
                yield piece

        def documents() -> Iterator[Examples]:
            with progress("Reading the corpus", corpus.size) as advance:
                for number, piece in enumerate(tokenized(tokenize, pieces(), "document")):
                    yield piece
                    advance(positions[number + 1] - positions[number])

        queries = tokenize([corpus.queries[query] for query in corpus.judgements], "query")
        return cls(corpus.judgements, queries, documents(), names)

    @classmethod
    def of_examples(cls, examples: Examples) -> "Searchable":
        """Takes the result of `as_examples`."""
        judgements = {query: grades for _, one in judgements_of(examples) for query, grades in one.items()}
        count, total, tokens = len(judgements), examples.count, examples.without("names", "judged")
        pieces = (tokens.take(range(at, min(at + _PIECE_TEXTS, total))) for at in range(count, total, _PIECE_TEXTS))
        return cls(judgements, tokens.take(range(count)), pieces, names_of(examples)[count:])

    def as_examples(self) -> Examples:
        """Returns the queries and then the documents, all in memory."""
        examples = Examples.join([self._queries, *self._documents])
        judged = [{query: grades} for query, grades in self.judgements.items()]
        return with_ids(examples, [*self.judgements, *self.names], judged + [{}] * len(self.names))

    def search(
        self, outputs_of: OutputsOf, widths: Sequence[int | None], similarity: str, ignore_identical_ids: bool
    ) -> list[Run]:
        """Returns a run for each number of leading dimensions, from one pass over the documents."""
        queries = outputs_of(self._queries).nan_to_num()
        searches = [Nearest(queries[:, :width], DEPTH + ignore_identical_ids, similarity) for width in widths]
        for piece in self._documents:
            self.cut += int(piece["cut"].values.sum()) if "cut" in piece else 0
            vectors = outputs_of(piece).nan_to_num()
            for width, search in zip(widths, searches, strict=True):
                search.add(vectors[:, :width])
        return [self._as_run(*search.result(), ignore_identical_ids) for search in searches]

    def _as_run(self, scores: Tensor, numbers: Tensor, ignore_identical_ids: bool) -> Run:
        run = {}
        for query, own_scores, own_numbers in zip(self.judgements, scores.tolist(), numbers.tolist(), strict=True):
            found = zip(map(self.names.__getitem__, own_numbers), own_scores, strict=True)
            run[query] = dict([pair for pair in found if not ignore_identical_ids or pair[0] != query][:DEPTH])
        return run
