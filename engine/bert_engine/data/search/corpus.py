"""Reads a corpus with its queries and judgements. Ids are text, so 007 and 7 are two."""

import re
from collections.abc import Collection, Iterable, Iterator

from bert_engine.data.examples.cells import as_text, require_table
from bert_engine.data.examples.reading import text_key
from bert_engine.data.examples.unlabelled import texts_of
from bert_engine.data.files import Dialect, File, Qrels, open_table
from bert_engine.data.files.records import fold
from bert_engine.support.errors import Report, UserError

Judgements = dict[str, dict[str, int]]  # the grades, by the id of the query and then of the document

_ROWS_AT_ONCE = 512
_IDS = ("_id", "id", "docid", "doc_id", "pid", "query_id", "qid")
_TEXTS = ("text", "contents", "body", "passage", "query", "question")
_GRADE = re.compile(r"[+-]?[0-9]{1,9}(\.0*)?")
_QRELS_COLUMNS = (r"q(uery)?[-_ ]?id", r"(corpus|doc(ument)?|p(assage)?)[-_ ]?id", r"score|rel(evance)?|grade|label")


class JudgedCorpus:
    """It holds the judged queries. The documents are read anew by each pass, so they need not fit in memory."""

    def __init__(self, qrels: Qrels, report: Report) -> None:
        self.name, self._qrels, self.report = qrels.name, qrels, report
        self._files = [File(path, encoding=qrels.encoding) for path in qrels.corpus]
        self.size, self._read, self._file = sum(file.size for file in self._files), 0, self._files[0]
        judged, self.queries, unjudged = read_qrels(qrels), dict[str, str](), 0
        for query, text in self._entries(File(path, encoding=qrels.encoding) for path in qrels.queries):
            if query in judged:
                self.queries[query] = text
            else:
                unjudged += 1
        if not self.queries:
            raise UserError(f"{self.name}: {qrels.queries[0]} has none of its queries; check that their ids agree")
        if missing := [query for query in judged if query not in self.queries]:
            report(f"{self.name}: left out {len(missing):,} judged queries that have no text, as {missing[0]!r:.60}")
        report(f"{self.name}: {len(self.queries):,} queries; {unjudged:,} more have no judgement and are left out")
        self.judgements: Judgements = {query: judged[query] for query in self.queries}

    def leave_out_trained(self, trained: Collection[int]) -> None:
        """Takes the `text_key` of each query that a run trains on."""
        others = {query: text for query, text in self.queries.items() if text_key(text) not in trained}
        if not others:
            raise UserError(
                f"all queries of {self.name} are also in data.train; name another split as data.valid, or leave that "
                "key out to hold out a sample"
            )
        if shared := len(self.queries) - len(others):
            self.report(
                f"{self.name}: {shared:,} of its queries are also in data.train, so the score is that of the other "
                f"{len(others):,}"
            )
        self.queries, self.judgements = others, {query: self.judgements[query] for query in others}

    def documents(self) -> Iterator[tuple[str, str]]:
        """Yields each once, after its id. A document is its title, a space and its text."""
        judged = {document for grades in self.judgements.values() for document in grades}
        missing = set(judged)
        for document in self._entries(self._in_turn()):
            missing.discard(document[0])
            yield document
        if missing == judged:
            raise UserError(f"{self.name}: {self._qrels.corpus[0]} has none of its documents; check that the ids agree")
        if missing:
            self.report(
                f"{self.name}: the corpus lacks {len(missing):,} judged documents, as {min(missing)!r:.60}. "
                "They count as not found"
            )

    @property
    def position(self) -> int:
        """How many of the corpus's `size` bytes the present pass has read."""
        return self._read + self._file.position

    def _in_turn(self) -> Iterator[File]:
        before = 0
        for file in self._files:
            self._read, self._file, before = before, file, before + file.size
            yield file

    def _entries(self, files: Iterable[File]) -> Iterator[tuple[str, str]]:
        seen, copies = dict[str, int](), 0
        for file in files:
            for number, name, text in _read_entries(file):
                if name and name not in seen:
                    seen[name] = hash(text)
                    yield name, text
                elif name and seen[name] == hash(text):
                    copies += 1
                else:
                    fault = f"another text has the id {name!r:.60}" if name else "the id is empty"
                    raise UserError(f"{file.name}, line {number}: {fault}; give each text an id of its own")
        if copies:
            self.report(f"{self.name}: {copies:,} texts occur again under the same id, and count once")


def _read_entries(file: File) -> Iterator[tuple[int, str, str]]:
    if file.suffix == ".tsv" and not set(map(fold, next(file.lines(), (0, ""))[1].split("\t"))) & set(_IDS):
        yield from _read_bare_entries(file)
        return
    table = require_table(open_table(file, {name: name for name in _IDS}, Dialect()), file)
    present = set(map(fold, table.columns))
    found = [next((name for name in names if name in present), None) for names in (_IDS, _TEXTS)]
    if not found[0] or not found[1]:
        raise UserError(f"{file.name} must have the columns _id and text; rename two of {table.columns!r:.200}")
    wanted = {"_id": found[0], "text": found[1]}
    wanted |= {"title": "title"} if "title" in present or table.format.startswith("JSON") else {}
    for batch in table.batches(wanted, _ROWS_AT_ONCE, optional=["title"]):  # A GPU leaves microseconds for each.
        columns = (column if isinstance(column, list) else column.to_pylist() for column in batch.columns)
        names, texts, *titles = (texts_of(batch, cells, key) for cells, key in zip(columns, wanted, strict=True))
        joined = map(" ".join, zip(*titles, texts, strict=True))
        yield from zip(batch.numbers, map(str.strip, names), map(str.strip, joined), strict=True)


def _read_bare_entries(file: File) -> Iterator[tuple[int, str, str]]:
    """MS MARCO's files have an id, a tab and a text on each line, and no quoting."""
    for number, line in file.lines():
        name, tab, text = line.partition("\t")
        if tab:
            yield number, name.strip(), text.replace("\t", " ").strip()
        elif line.strip():
            raise UserError(f"{file.name}, line {number}: a line must be an id, a tab and a text; mend or remove it")


def read_qrels(file: File) -> Judgements:
    """Takes BEIR's three columns, with or without their header, and TREC's four."""
    judged: Judgements = {}
    places: list[int] = []
    for number, cells in _cells_of(file):
        if not places:
            named = [
                place for name in _QRELS_COLUMNS for place, cell in enumerate(cells) if re.fullmatch(name, fold(cell))
            ]
            places, width = named if len(named) == 3 else [0, len(cells) - 2, len(cells) - 1], len(cells)
            if has_header := len(named) == 3:
                continue
        if len(cells) != width or not (has_header or width in (3, 4)) or not _GRADE.fullmatch(cells[places[2]]):
            raise UserError(
                f"{file.name}, line {number}: a judgement must be a query's id, a document's id and a whole grade, "
                f"under the header query-id, corpus-id, score, or TREC's four columns; got {cells!r:.80}. Mend it"
            )
        query, document, grade = cells[places[0]], cells[places[1]], int(float(cells[places[2]]))
        if judged.setdefault(query, {}).setdefault(document, grade) != grade:
            raise UserError(f"{file.name}, line {number}: an earlier line gives this pair another grade; remove one")
    if not judged:
        raise UserError(f"{file.name} holds no judgements; name the qrels of another split")
    return judged


def _cells_of(file: File) -> Iterator[tuple[int, list[str]]]:
    """Yields the fields of each line, or those of each record of a table in another format, after their names."""
    if file.suffix in (".csv", ".jsonl", ".parquet"):
        table = require_table(open_table(File(file.path, encoding=file.encoding), {}, Dialect()), file)
        yield 1, table.columns
        for record in table.records({name: name for name in table.columns}):
            yield record.number, [as_text(value, record, "qrels").strip() for value in record.values]
        return
    for number, line in file.lines():
        if line.strip():
            fields = line.strip().split("\t")
            yield number, [field.strip() for field in fields] if len(fields) > 2 else line.split()
