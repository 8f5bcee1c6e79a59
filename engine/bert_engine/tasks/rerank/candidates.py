"""The documents that a first stage finds in a corpus, as the pairs that a reranker scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bert_engine.data.examples.examples import Examples
from bert_engine.data.search.corpus import JudgedCorpus, Judgements
from bert_engine.data.search.runs import Run, in_order, read_run
from bert_engine.metrics.ranking import DEPTH, score_run
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Task
from bert_engine.tasks.embed.searching import Searchable
from bert_engine.tasks.embed.task import Embed
from bert_engine.tasks.search.base import describe_metrics
from bert_engine.tasks.search.judged import judgements_of, names_of, with_ids

_QUERIES_AT_ONCE = 32


def read_candidates(task: Task[Any], corpus: JudgedCorpus) -> Examples:
    """Returns an example for each pair, a query's one after the other. Its first has the query's judgements."""
    run = _first_stage(task, corpus)
    task.report(f"The first stage alone: {describe_metrics(score_run(run, corpus.judgements))}")
    wanted = {document for found in run.values() for document in found}
    texts = {name: text for name, text in corpus.documents() if name in wanted}
    if missing := wanted - texts.keys():
        raise UserError(f"task.first_stage has the document {min(missing)!r:.60}, which the corpus lacks; check it")
    queries, chunks = [query for query, found in run.items() if found], []
    # A query for which nothing was found has no pair, so the first pair carries its judgements too.
    others = {query: grades for query, grades in corpus.judgements.items() if not run[query]}
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        pairs, names, judged = [], list[str](), list[Judgements]()
        for query in queries[start : start + _QUERIES_AT_ONCE]:
            pairs += [(corpus.queries[query], texts[name]) for name in run[query]]
            names += run[query]
            judged += [{query: corpus.judgements[query], **others}, *[{}] * (len(run[query]) - 1)]
            others = {}
        chunks.append(with_ids(task.prepare(pairs), names, judged))
    examples = Examples.join(chunks)
    task.report_cuts(corpus.name, int(examples.pop("cut").values.sum()))
    return examples


def reranked(examples: Examples, scores: Sequence[float]) -> tuple[Run, Judgements]:
    """Takes a score for each example of `read_candidates`."""
    entries, names = judgements_of(examples), names_of(examples)
    stops = [row for row, _ in entries[1:]] + [examples.count]
    run = {
        next(iter(judged)): dict(zip(names[start:stop], scores[start:stop], strict=True))
        for (start, judged), stop in zip(entries, stops, strict=True)
    }
    return run, {query: grades for _, judged in entries for query, grades in judged.items()}


def _first_stage(task: Task[Any], corpus: JudgedCorpus) -> Run:
    name, drops_itself = task.config.first_stage, task.config.ignore_identical_ids
    if name is None:
        raise UserError(
            f"a reranker reorders what a search has found in {corpus.name}; name an embedder, or a TREC run file, as "
            "in task.first_stage=sentence-transformers/all-MiniLM-L6-v2"
        )
    if not (path := Path(name).expanduser()).is_file():
        model = task.load_other("task.first_stage", name, {})
        if not isinstance(model.task, Embed):
            raise UserError(f"task.first_stage must be an embedder; {name} is a model of {model.task.config.name}")
        return model.task.search(Searchable.of_files(corpus, model.task.tokenize_as), model.outputs, drops_itself)[0]
    if (output := task.config.run_file) and output.exists() and output.samefile(path):
        raise UserError(f"task.run_file is the file of task.first_stage, {path}; name another")
    given, run = read_run(path), {}
    for query in corpus.judgements:
        best = [one for one in in_order(given.get(query, {})) if not drops_itself or one != query][:DEPTH]
        run[query] = {document: given[query][document] for document in best}
    if not any(run.values()):
        raise UserError(f"task.first_stage: {path} has none of the queries of {corpus.name}; check the split")
    if lacking := [query for query, found in run.items() if not found]:
        task.report(f"{path} lacks {len(lacking):,} of the {len(run):,} queries, as {lacking[0]!r:.60}. They score 0")
    return run
