"""Puts each question beside overlapping windows of its context, where transformers' tokenizers put them."""

from collections.abc import Sequence

import numpy as np

from bert_engine.data.examples.examples import Examples, Ragged, runs
from bert_engine.data.examples.framing import Framer
from bert_engine.support.errors import UserError

_USUAL_STRIDE = 128


def in_windows(framer: Framer, stride: int | None, questions: Sequence[str], contexts: Sequence[str]) -> Examples:
    """Returns an example for each window, of which neighbours share `stride` tokens.

    Its `question` is the number of its row, `lead` the place of its first token of context, `spans` the characters of
    each such token, and `null` the place of the token that stands for no answer.
    """
    room, tokenizer = framer.room(2), framer.tokenizer
    stride = min(_USUAL_STRIDE, room // 2, framer.limit // 3) if stride is None else stride
    longest_question = room - stride - max(1, room // 8)  # so that each window moves on
    if longest_question < 1:
        raise UserError(f"data.seq_length ({framer.limit}) leaves no room for a question beside task.stride ({stride})")
    asked = framer.encode_start(questions)
    question_lengths = np.minimum(asked.lengths, longest_question)

    numbers = {context: number for number, context in enumerate(dict.fromkeys(contexts))}
    ids, spans, ends = tokenizer.encode_with_offsets(list(numbers))
    which = np.array([numbers[context] for context in contexts])
    lengths = np.diff(ends, prepend=0)[which]
    widths = room - question_lengths
    counts = 1 + np.maximum(0, -((widths - lengths) // (widths - stride)))

    rows = np.repeat(np.arange(len(counts)), counts)
    starts = runs(0, counts) * (widths - stride)[rows]
    kept = np.minimum(widths[rows], lengths[rows] - starts)
    places = runs((ends[which] - lengths)[rows] + starts, kept)
    question = Ragged.cut(asked.values[runs(asked.offsets[rows], question_lengths[rows])], question_lengths[rows])
    context = Ragged.cut(ids[places].astype(np.int32), kept)

    template = [index for index, _ in tokenizer.template(2)]
    first, second = (place for place, index in enumerate(template) if index is None)
    if tokenizer.padding_side == "right":
        examples, lead = framer.frame(question, context), second - 1 + question.lengths
    else:  # A model that reads from the end, such as XLNet, has the context first.
        examples, lead = framer.frame(context, question), np.full(len(rows), first)
    ends_in_cls = template[0] is None and template[-1] == tokenizer.special.cls
    return Examples(
        examples,
        cut=Ragged.cut((question_lengths < asked.lengths)[rows] & (starts == 0)),
        question=Ragged.cut(rows),
        lead=Ragged.cut(lead),
        null=Ragged.cut((examples["ids"].lengths - 1) * ends_in_cls),
        spans=context.holding(spans[places]),
    )


def find_targets(windows: Examples, answers: Sequence[tuple[int, int] | None]) -> np.ndarray:
    """Returns the places of the answer's first and last token in each window, or `null` unless it holds them all."""
    spans, rows = windows["spans"], windows["question"].values
    owners = spans.owners
    start, end = np.array([answer or (0, 0) for answer in answers])[rows[owners]].T
    inside = (spans.values[:, 1] > start) & (spans.values[:, 0] < end)
    before, held = (np.bincount(owners[which], minlength=len(rows)) for which in (spans.values[:, 1] <= start, inside))
    # The characters that each question's windows cover of its answer, which a window with all its tokens covers too.
    lows, highs = np.full(len(rows), np.iinfo(np.int32).max), np.zeros(len(rows), np.int64)
    np.minimum.at(lows, owners[inside], spans.values[inside, 0])
    np.maximum.at(highs, owners[inside], spans.values[inside, 1])
    firsts = np.flatnonzero(np.diff(rows, prepend=-1))
    is_whole = (held > 0) & (lows == np.minimum.reduceat(lows, firsts)[rows])
    is_whole &= highs == np.maximum.reduceat(highs, firsts)[rows]
    first = windows["lead"].values + before
    return np.where(is_whole[:, None], np.stack([first, first + held - 1], 1), windows["null"].values[:, None])
