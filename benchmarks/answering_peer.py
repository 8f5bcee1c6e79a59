"""Question answering with transformers alone, one window and one span at a time, to compare with."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

Row = Mapping[str, Any]  # question, context, and answers as on the hub


def windows_of(tokenizer: Any, rows: Sequence[Row], length: int, stride: int) -> list[dict[str, Any]]:
    """Returns each window's `inputs`, with its targets among them, its `row`, and its context's `offsets` by place."""
    options = {"truncation": "only_second", "max_length": length, "stride": stride}
    texts = [row["question"] for row in rows], [row["context"] for row in rows]
    encoded = tokenizer(*texts, return_overflowing_tokens=True, return_offsets_mapping=True, **options)
    windows = []
    for index, number in enumerate(encoded["overflow_to_sample_mapping"]):
        pairs = zip(encoded["offset_mapping"][index], encoded.sequence_ids(index), strict=True)
        offsets = {place: span for place, (span, sequence) in enumerate(pairs) if sequence == 1}
        inputs = {name: encoded[name][index] for name in tokenizer.model_input_names}
        answers, first, last = rows[number]["answers"], 0, 0
        if answers["text"]:
            start = answers["answer_start"][0]
            end = start + len(answers["text"][0])
            held = [place for place, (low, high) in offsets.items() if high > start and low < end]
            if held and offsets[min(offsets)][0] <= start and offsets[max(offsets)][1] >= end:
                first, last = held[0], held[-1]
        targets = {"start_positions": first, "end_positions": last}
        windows.append({"inputs": inputs | targets, "row": number, "offsets": offsets})
    return windows


@torch.no_grad()
def answer(
    model: Any, tokenizer: Any, rows: Sequence[Row], length: int, stride: int, may_abstain: bool = False
) -> list[str]:
    """Takes the best pair of each window's 20 best starts and 20 best ends, of at most 30 tokens."""
    windows, collate = windows_of(tokenizer, rows, length, stride), transformers.DataCollatorWithPadding(tokenizer)
    windows.sort(key=lambda window: len(window["inputs"]["input_ids"]))
    best: dict[int, tuple[float, str]] = defaultdict(lambda: (-math.inf, ""))
    null: dict[int, float] = defaultdict(lambda: math.inf)
    for first in range(0, len(windows), 16):
        batch = windows[first : first + 16]
        output = model.eval()(**collate([window["inputs"] for window in batch]).to(model.device))
        for window, starts, ends in zip(batch, output.start_logits.tolist(), output.end_logits.tolist(), strict=True):
            row, offsets = window["row"], window["offsets"]
            null[row] = min(null[row], starts[0] + ends[0])
            likely_starts, likely_ends = (sorted(offsets, key=one.__getitem__)[-20:] for one in (starts, ends))
            for start, end in ((start, end) for start in likely_starts for end in likely_ends if 0 <= end - start < 30):
                if starts[start] + ends[end] > best[row][0]:
                    best[row] = starts[start] + ends[end], rows[row]["context"][offsets[start][0] : offsets[end][1]]
    return ["" if may_abstain and null[row] > best[row][0] else best[row][1].strip() for row in range(len(rows))]
