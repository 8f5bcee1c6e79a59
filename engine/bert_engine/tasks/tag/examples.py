"""Makes examples of labelled sentences: their words in windows, with the code of each word's tag."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.framing import Framer
from bert_engine.data.examples.reading import Reader, text_key
from bert_engine.tasks.tag.entities import OUTSIDE, Tag
from bert_engine.tasks.tag.sentences import Sentence
from bert_engine.tasks.tag.windows import in_windows, sentence_windows
from bert_engine.tasks.tag.words import FIRST, LAST, MIDDLE, WHOLE, Words, as_text

PARTS = 4  # A word's target is its tag's code times this, plus the part of the given word that it is.
INSIDE_A_WORD = "a span begins or ends inside a word or token, so the model cannot match it"
_ROLES = {"B": "BII", "I": "III", "E": "IIE", "S": "BIE"}  # of the first, middle and last part


def tag_of_part(tag: Tag, part: int) -> Tag:
    return (
        tag if tag == OUTSIDE or part == WHOLE else Tag(_ROLES[tag.role][(FIRST, MIDDLE, LAST).index(part)], tag.kind)
    )


def make_examples(
    framer: Framer, sentences: Sequence[Sentence], words: Words, outside: int, reader: Reader
) -> Examples:
    """`outside` is the code of O. `entities` has the start, end and code of each span that begins in a window."""
    examples, parts = in_windows(framer, words.tokens, words.spans.lengths), words.spans.holding(words.parts)
    spans, firsts = examples["places"].holding(words.spans.values), sentence_windows(examples)
    targets, entities, excerpts = [], [], []
    for row, sentence in enumerate(sentences):
        text, windows = as_text(sentence.given), range(firsts[row], firsts[row + 1])
        starts = [0, *(int(spans[window][0, 0]) for window in windows[1:]), len(text)]
        excerpts += [text[start:end] for start, end in pairwise(starts)]
        own: list[list[Sequence[int]]] = [[] for _ in windows]
        if isinstance(sentence.given, str):
            targets.append(_tags_of_spans(sentence, words.spans[row], outside, reader) * PARTS)
            for span in sentence.codes:
                own[int(np.searchsorted(starts, span[0], "right")) - 1].append(span[:3])
        else:
            given = np.cumsum(parts[row] <= FIRST) - 1
            targets.append(np.array(sentence.codes)[given] * PARTS + parts[row])
        entities += own
    of_window = [sentences[row] for row in np.repeat(np.arange(len(sentences)), np.diff(firsts)).tolist()]
    keys = np.repeat([text_key(as_text(sentence.given)) for sentence in sentences], np.diff(firsts))
    flat = np.array([span for some in entities for span in some], np.int32).reshape(-1, 3)
    weights = Ragged.cut(np.array([sentence.weight for sentence in of_window], np.float32))
    return Examples(
        examples,
        targets=spans.holding(np.concatenate(targets)),
        spans=spans,
        entities=Ragged.cut(flat, np.array(list(map(len, entities)), np.int64)),
        by_characters=Ragged.cut(np.array([isinstance(sentence.given, str) for sentence in of_window])),
        groups=Ragged.of(
            [[text_key(text), *one.groups] for text, one in zip(excerpts, of_window, strict=True)], np.int64
        ),
        ties=Ragged.cut(keys),
        origin=Ragged.of_texts([sentence.place for sentence in of_window]),
        excerpt=Ragged.of_texts(excerpts),
        **({"weights": weights} if reader.data.weight_column else {}),
    )


def _tags_of_spans(sentence: Sentence, words: np.ndarray, outside: int, reader: Reader) -> np.ndarray:
    """A span takes every word that it touches, and of two that overlap the longer does. Both are scored as given."""
    codes, taken = np.full(len(words), outside), np.zeros(len(words), bool)
    for start, end, begins, inside in sorted(sentence.codes, key=lambda span: span[0] - span[1]):
        first, stop = np.searchsorted(words[:, 1], start, "right"), np.searchsorted(words[:, 0], end)
        if taken[first:stop].any():
            reader.note(sentence.place, "a span overlaps a longer one, so it is scored but not trained on")
            continue
        if first >= stop or words[first, 0] != start or words[stop - 1, 1] != end:
            reader.note(sentence.place, INSIDE_A_WORD)
        if first < stop:
            codes[first:stop], taken[first:stop] = inside, True
            codes[first] = begins
    return codes
