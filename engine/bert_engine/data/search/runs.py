"""TREC's run files, which list the documents that a search has found for each query."""

import math
from pathlib import Path

from bert_engine.data.files import File
from bert_engine.support.atomic import replacing
from bert_engine.support.errors import UserError

Run = dict[str, dict[str, float]]  # the scores, by the id of the query and then of the document


def in_order(found: dict[str, float]) -> list[str]:
    """Returns the best first, and of equal scores the id that sorts last, as trec_eval does."""
    return sorted(found, key=lambda document: (found[document], document), reverse=True)


def check_run_file(path: Path) -> None:
    """Only a run is replaced, so that a slip cannot cost a corpus, its judgements or a model."""
    if path.exists() and (not path.is_file() or (path.stat().st_size and not _is_ours(path))):
        raise UserError(f"task.run_file: {path} exists, and is no run of bert-engine's; name another")


def write_run(path: Path, run: Run) -> None:
    """Nine digits tell any two fp32 scores apart, so that the file has the same ties."""
    with replacing(path.resolve()) as draft, draft.open("w", encoding="utf-8") as file:
        for query, found in run.items():
            for rank, document in enumerate(in_order(found), 1):
                if len((line := f"{query} Q0 {document} {rank} {found[document]:.9g} bert-engine\n").split()) != 6:
                    raise UserError(f"task.run_file: an id in a run file can have no blank; got {line!r:.80}")
                file.write(line)


def read_run(path: Path) -> Run:
    run: Run = {}
    for number, line in File(path).lines():
        try:
            if line.strip():
                query, _, document, _, score, _ = line.split()
                run.setdefault(query, {})[document] = value = float(score)
                math.floor(value)  # which refuses nan and inf
        except (ValueError, OverflowError):
            raise UserError(
                f"{path}, line {number}: a line of a run must be QUERY Q0 DOCUMENT RANK SCORE NAME; mend or remove it"
            ) from None
    return run


def _is_ours(path: Path) -> bool:
    with File(path).open() as file:
        return file.readline(1 << 12).endswith(b" bert-engine\n")
