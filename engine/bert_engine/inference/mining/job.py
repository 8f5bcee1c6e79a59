"""Mines a data set and writes its rows, which `finetune embed` and `finetune rerank` take as they are."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bert_engine.config.mining import MiningConfig, MiningKeys
from bert_engine.config.run import set_key
from bert_engine.data.files import File, Part, Qrels, check_dialect, find_source
from bert_engine.data.search.rows import QueryRow
from bert_engine.inference.corpus.paths import check_outputs
from bert_engine.inference.mining.negatives import Chooser, search
from bert_engine.inference.mining.pairs import read_pairs
from bert_engine.inference.model import Model
from bert_engine.support.atomic import replacing
from bert_engine.support.errors import UserError, say
from bert_engine.support.progress import progress
from bert_engine.support.validation import validate
from bert_engine.tasks.base import LoadedModel
from bert_engine.tasks.embed.task import Embed
from bert_engine.tasks.search.teacher import load_teacher, teacher_scores

_OF_THE_MODEL = ("name", "pooling", "truncate_dim", "query_prompt", "document_prompt", "negative_columns")
_ROWS_AT_ONCE = {"cuda": 1024, "cpu": 32}  # The progress bar moves after each lot.


def mine(name: str, data: str, output: Path, keys: Mapping[str, Any]) -> None:
    own, model = _settle(name, keys)
    if not isinstance(task := model.task, Embed):
        raise UserError(f"mining needs an embedder, and {name} is a model of {task.config.name}; name another")
    if output.suffix.lower() != ".jsonl" or (output.exists() and not output.is_file()):
        raise UserError(f"--output {output}: mined rows are JSON Lines; name a .jsonl file")
    parts = find_source(data, "DATA", "train", [output], encoding=task.data.encoding).parts
    check_dialect(parts, task.data.dialect)
    task.check_keys(parts, model.given_keys)
    check_outputs([output], _files_of(parts), model.found, task.data.tokenizer)
    teacher = load_teacher(task, own.teacher) if own.teacher else None
    pairs = read_pairs(task, parts)
    say(f"Mining for {len(pairs.matches):,} pairs in {len(pairs.documents):,} documents")
    chooser = Chooser(pairs, search(task, model.outputs, pairs, own.max_rank), own)
    with (
        replacing(output.resolve()) as draft,
        draft.open("w", encoding="utf-8") as file,
        progress("Scoring" if teacher else "Writing", len(pairs.matches), unit="rows") as advance,
    ):
        for lines in _lines(chooser, teacher, _ROWS_AT_ONCE[model.device.type]):
            file.writelines(lines)
            advance(len(lines))
    say(f"Left out as a known positive, a copy of one, or the query itself: {chooser.known:,} candidates")
    if own.margin is not None:
        say(f"Left out as likely matches, within task.margin of the positive or above it: {chooser.within_margin:,}")
    if chooser.short:
        say(f"{chooser.short:,} rows have fewer than {own.negatives} negatives; a larger task.max_rank may find more")
    say(f"Wrote {len(pairs.matches):,} rows to {output}")


def _settle(name: str, keys: Mapping[str, Any]) -> tuple[MiningKeys, Model]:
    own: dict[str, Any] = {}
    of_model = {}
    for key, value in keys.items():
        section, _, rest = key.partition(".")
        if section in ("data", "engine") or (section == "task" and rest in _OF_THE_MODEL):
            of_model[key] = value
        else:
            set_key(own, key, value)
    return validate(MiningConfig, own).task, Model(name, of_model, uses=("evaluate",))


def _files_of(parts: Sequence[Part]) -> list[Part]:
    corpora = [part for part in parts if isinstance(part, Qrels)]
    return [*parts, *(File(path) for one in corpora for path in (*one.corpus, *one.queries))]


def _lines(mined: Iterable[tuple[str, list[str]]], teacher: LoadedModel | None, count: int) -> Iterator[list[str]]:
    rows = (QueryRow(query, documents, (), ()) for query, documents in mined)
    while chunk := list(itertools.islice(rows, count)):
        records: list[dict[str, Any]] = [
            {"query": row.query, "positive": row.documents[0], "negatives": row.documents[1:]} for row in chunk
        ]
        if teacher:
            scores = iter(teacher_scores(teacher, chunk).astype(float).round(6).tolist())
            for record, row in zip(records, chunk, strict=True):
                record["scores"] = list(itertools.islice(scores, len(row.documents)))
        yield [json.dumps(record) + "\n" for record in records]
