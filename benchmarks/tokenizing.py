"""Times the data path: encoding beside the tokenizers library, preparing, start-up on a large store, and batches.

python -m benchmarks.tokenizing TEXT [--encode-with NAME ...] [--megabytes 100 1000] [--store-tokens 1e9]
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bert_engine.data.batches import Batches
from bert_engine.data.config import DataConfig
from bert_engine.data.corpus import prepare_corpus
from bert_engine.data.files import Text, TextOptions, find_source
from bert_engine.data.store.tokens import FRAME, write_store
from bert_engine.data.tokenizers import load_tokenizer
from bert_engine.data.tokenizers.fast.library import build_library

PUBLISHED = ["google-bert/bert-base-uncased", "answerdotai/ModernBERT-base", "FacebookAI/xlm-roberta-base"]
R = TypeVar("R")


def in_new_process(function: Callable[..., R], *arguments: Any) -> R:
    """So that the peak memory is that call's own, and nothing is warm."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def documents(config: DataConfig) -> Iterator[str]:
    parts = []
    for part in find_source(config.train, "TEXT").parts:
        for chunk in Text(part, TextOptions(documents=config.documents)).chunks():
            parts.append(chunk.text)
            if chunk.ends_document:
                yield "".join(parts).replace("\n\n", "\n")
                parts = []


def write_text(source: DataConfig, path: Path, megabytes: int) -> None:
    """The source over and over, with each document numbered so that no two are copies."""
    with path.open("wb") as file:
        for number, document in enumerate(cycle(documents(source))):
            if file.tell() >= megabytes * 10**6:
                return
            file.write(f"{number} {document}\n\n".encode())


def time_encoding(name: str, texts: list[str]) -> tuple[float, float, int]:
    """Returns the CPU-seconds of `Tokenizer.encode`, its set-up included, and of the library's fastest call, whose ids
    are fetched only outside the timing, to be compared. The last is the number of tokens."""
    tokenizer, ours, theirs, tokens = load_tokenizer(name), 0.0, 0.0, 0
    for first in range(0, len(texts), 1000):
        batch, start = texts[first : first + 1000], time.process_time()
        ids, _ = tokenizer.encode(batch)
        middle = time.process_time()
        encodings = tokenizer.backend.encode_batch_fast(batch, add_special_tokens=False)
        ours, theirs, tokens = ours + middle - start, theirs + time.process_time() - middle, tokens + len(ids)
        expected = [index for encoding in encodings for index in encoding.ids]
        spells_special = np.isin(expected, tokenizer.special[:4]).any()  # A typed [SEP] stays text.
        if ids.tolist() != expected and not spells_special:
            raise AssertionError(f"{name} gives other ids than the library")
    return ours, theirs, tokens


def time_preparing(config: DataConfig, output: Path) -> tuple[float, float, float, int]:
    """Seconds, processor seconds and peak MiB from the files to the finished stores, and the tokens in them."""
    start, busy_start = time.perf_counter(), time.process_time()
    corpus = prepare_corpus(config, output)
    seconds, busy = time.perf_counter() - start, time.process_time() - busy_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return seconds, busy, peak, corpus.train.tokens + corpus.valid.tokens


def enlarge_store(config: DataConfig, output: Path, tokens: int) -> None:
    """Repeats the training store in place, which is far quicker than tokenizing that much."""
    corpus = prepare_corpus(config, output)
    block = corpus.train.ids.copy(), np.diff(corpus.train.offsets) - FRAME
    [folder] = output.glob("cache/tokens-*/train")
    write_store(folder, corpus.tokenizer.vocab_size, [block] * -(-tokens // corpus.train.tokens))


def time_start_up(config: DataConfig, output: Path, step: int) -> tuple[float, int]:
    """Seconds from the config to the first batch, with the store out of the page cache, and the store's tokens."""
    load_tokenizer(str(config.tokenizer))  # Its imports take the same time for any store.
    for path in output.rglob("*.bin"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    corpus = prepare_corpus(config, output)
    Batches(corpus.train, corpus.tokenizer, config, batch_size=256, seed=0).batch(step, range(32))
    return time.perf_counter() - start, corpus.train.tokens


def report_batches(config: DataConfig, output: Path) -> None:
    corpus = prepare_corpus(config, output)
    for rows, length, words, pairs in ((32, 512, 0, 0), (128, 128, 0, 0), (128, 128, 1, 0), (128, 128, 1, 1)):
        recipe = config.model_copy(update={"seq_length": length, "whole_word_mask": bool(words)})
        batches = Batches(corpus.train, corpus.tokenizer, recipe, batch_size=rows, seed=0, next_sentence=bool(pairs))
        start = time.thread_time()
        real = sum(batches.batch(step).real_tokens for step in range(500))
        speed, share = real / (time.thread_time() - start), real / (500 * rows * length)
        name = f"{rows} x {length}{', whole words' * words}{', pairs' * pairs}"
        print(f"Batches of {name}: {speed / 1e6:.1f}M tokens a second, {share:.3%} real", flush=True)


def report_encoding(source: DataConfig, names: list[str]) -> None:
    texts = [line for document in documents(source) for line in document.splitlines() if line]
    for name in names:
        ours, theirs, tokens = in_new_process(time_encoding, name, texts)
        times = f"{ours:.2f} CPU-seconds; the tokenizers library {theirs:.2f}, or {theirs / ours:.1f} times as long"
        print(f"Encoding {len(texts):,} lines with {name}, {tokens:,} tokens: {times}", flush=True)


def report_tokenizing(source: DataConfig, sizes: list[int], scratch: Path) -> None:
    for megabytes in sizes:
        config = DataConfig(train=(str(scratch / "text.txt"),), tokenizer=source.tokenizer, documents="blank_lines")
        in_new_process(write_text, source, scratch / "text.txt", megabytes)
        seconds, busy, peak, tokens = in_new_process(time_preparing, config, scratch / "run")
        cost = f"{seconds:.1f} s, {busy:.1f} CPU-seconds, {peak:.0f} MiB"
        print(f"Preparing {megabytes} MB, {tokens:,} tokens: {cost}", flush=True)
        shutil.rmtree(scratch / "run")


def report_start_up(source: DataConfig, store_tokens: int, scratch: Path) -> None:
    report_batches(source, scratch / "run")
    for large in (False, True):
        if large:
            in_new_process(enlarge_store, source, scratch / "run", store_tokens)
            seconds, _ = in_new_process(time_start_up, source, scratch / "run", 0)
            print(f"Start-up that checks the whole store: {seconds:.2f} s", flush=True)
        for step in (0, 100_000):
            seconds, tokens = in_new_process(time_start_up, source, scratch / "run", step)
            print(f"Start-up at step {step:,} on {tokens:,} tokens: {seconds:.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", help="a file, folder or glob of real text, which is repeated to the sizes needed")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--encode-with", nargs="*", default=PUBLISHED, help="the tokenizers to time beside the library")
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--store-tokens", type=float, default=1e9, help="0 leaves out start-up and batches")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        load_tokenizer(arguments.tokenizer).save(scratch / "tokenizer")  # No download inside a timing.
        source = DataConfig(train=(arguments.text,), tokenizer=str(scratch / "tokenizer"))
        print(f"{os.cpu_count()} cores")
        build_library()
        report_encoding(source, arguments.encode_with)
        report_tokenizing(source, arguments.megabytes, scratch)
        if arguments.store_tokens:
            report_start_up(source, int(arguments.store_tokens), scratch)


if __name__ == "__main__":
    main()
