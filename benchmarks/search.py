"""The speed of training a reranker, of `mine` and of `evaluate`, beside sentence-transformers.

python -m benchmarks.search --scifact FOLDER [--model NAME] [--documents 100000] [--rows rerank evaluate mine scaling]

FOLDER holds SciFact in BEIR's form. The large corpora are made of its sentences, three to a document. Searches are
timed from file to result, with the model loaded and warm. Each side takes the best of several batch sizes.
"""

import argparse
import contextlib
import functools
import io
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

import bert_engine
from benchmarks import search_peers as peers
from benchmarks.timing import default_device, hardware, print_header, print_row
from bert_engine.data.files import find_source
from bert_engine.data.search.corpus import JudgedCorpus
from bert_engine.inference.mining.job import mine as mine_file

_TEST_QUERIES, _TRAINING_QUERIES = 1000, 10_000
_RATE = "examples_per_second"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    with _quiet():
        work()
    return time.perf_counter() - start


def _write(path: Path, rows: Iterable[Any]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        scifact = JudgedCorpus(find_source(options.scifact, "--scifact").parts[0], lambda _: None)  # type: ignore[arg-type]
        self.claims, self.abstracts = list(scifact.queries.values()), [text for _, text in scifact.documents()]
        self.sentences = [one for text in self.abstracts for one in text.split(". ") if len(one) > 40]
        self.corpus = functools.cache(self._write_corpus)

    def _write_corpus(self, size: int) -> Path:
        """Each query is the start of its document's second sentence."""
        draw, folder = random.Random(0), self.scratch / str(size)
        documents = [draw.choices(self.sentences, k=3) for _ in range(size)]
        rows = ({"_id": f"d{at}", "title": one[0], "text": ". ".join(one[1:])} for at, one in enumerate(documents))
        (folder / "qrels").mkdir(parents=True)
        _write(folder / "corpus.jsonl", rows)
        asked = draw.sample(range(size), min(size // 5, _TEST_QUERIES + _TRAINING_QUERIES))
        _write(folder / "queries.jsonl", ({"_id": f"q{at}", "text": documents[at][1][:80]} for at in asked))
        tested = min(_TEST_QUERIES, len(asked) // 2)
        for split, own in (("test", asked[:tested]), ("train", asked[tested:])):
            lines = ["query-id\tcorpus-id\tscore", *(f"q{at}\td{at}\t1" for at in own)]
            (folder / f"qrels/{split}.tsv").write_text("\n".join(lines) + "\n")
        return folder

    @functools.cached_property
    def ours(self) -> Any:
        model = bert_engine.load(self.options.model, {"task.name": "embed"})
        seconds_of(lambda: model.evaluate(self.corpus(self.options.documents // 20)))
        return model

    @functools.cached_property
    def peer(self) -> tuple[Any, int]:
        """Its model, and the batch size at which that embeds the fastest."""
        model = peers.load_embedder(self.options.model)
        texts = peers.read_corpus(self.corpus(self.options.documents // 20), "test")[1]
        encode = functools.partial(model.encode, list(texts.values()), convert_to_tensor=True)
        encode(batch_size=512)
        return model, min((128, 512, 2048), key=lambda size: seconds_of(functools.partial(encode, batch_size=size)))


def rerank(bench: Bench) -> None:
    draw, options, theirs, ours = random.Random(0), bench.options, {}, {}
    pairs = [
        {"query": draw.choice(bench.claims), "passage": draw.choice(bench.abstracts), "label": float(at % 2)}
        for at in range(max(options.batch_sizes) * options.steps)
    ]
    file = _write(bench.scratch / "pairs.jsonl", pairs)
    for size in options.batch_sizes:
        keys = {"train.batch_size": size, "train.micro_batch_size": size, "train.steps": 4 * options.steps}
        keys |= {"model.init_from": options.model, "data.train": file, "output": bench.scratch / f"run-{size}"}
        with _quiet():
            step = peers.reranker_step(options.model, pairs, size, options.steps, bench.scratch / "peer")
            result = bert_engine.train("rerank", keys | {"train.valid_every": 10**6, "train.log_every": 4})
        lines = peers.read_lines(result.output / "metrics.jsonl")
        theirs[size], ours[size] = size / step, statistics.median(one[_RATE] for one in lines if _RATE in one)
    peer, own = (max(rates, key=rates.__getitem__) for rates in (theirs, ours))
    cells = f"{theirs[peer]:,.0f} (batch {peer})", f"{ours[own]:,.0f} (batch {own})", f"{ours[own] / theirs[peer]:.1f}x"
    print_row(["Training a reranker on claims with abstracts, pairs/s", *cells])


def evaluate(bench: Bench) -> None:
    folder, (model, size), loaded, found = bench.corpus(bench.options.documents), bench.peer, bench.ours, []
    theirs = seconds_of(lambda: found.append(peers.evaluate(model, folder, size)))
    ours = seconds_of(lambda: found.append(loaded.evaluate(folder)["ndcg_at_10"]))
    cells = f"{theirs:.2f} (batch {size}; nDCG {found[0]:.3f})", f"{ours:.2f} (nDCG {found[1]:.3f})"
    print_row([f"`evaluate` on {bench.options.documents:,} documents, s", *cells, f"{theirs / ours:.1f}x"])


def mine(bench: Bench) -> None:
    """Our time includes loading the model."""
    folder, (model, size), output = bench.corpus(bench.options.documents), bench.peer, bench.scratch / "mined.jsonl"
    bench.ours  # noqa: B018
    theirs = seconds_of(lambda: peers.mine(model, folder, size, output))
    ours = seconds_of(lambda: mine_file(bench.options.model, str(folder), output, {"task.name": "embed"}))
    cells = f"{theirs:.2f} (batch {size})", f"{ours:.2f}", f"{theirs / ours:.1f}x"
    print_row([f"`mine` in {bench.options.documents:,} documents, s", *cells])


def scaling(bench: Bench) -> None:
    for size in (bench.options.documents, 10 * bench.options.documents):
        work = functools.partial(bench.ours.evaluate, bench.corpus(size))
        if on_gpu := torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        seconds, peak = seconds_of(work), torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0
        print_row([f"`evaluate` on {size:,} documents, s", "", f"{seconds:.2f} ({peak:.2f} GiB of the GPU)", ""])


ROWS = {row.__name__: row for row in (rerank, evaluate, mine, scaling)}


def parser() -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=__doc__)
    found.add_argument("--scifact", type=Path, required=True)
    found.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    found.add_argument("--documents", type=int, default=100_000)
    found.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 128, 512], help="of the reranker")
    found.add_argument("--steps", type=int, default=9, help="of the peer's reranker; ours takes four times as many")
    found.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    return found


def main() -> None:
    options = parser().parse_args()
    print(hardware(default_device()))
    print_header(["", "sentence-transformers", "bert-engine", "Ratio"])
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        for name in options.rows:
            ROWS[name](bench)


if __name__ == "__main__":
    main()
