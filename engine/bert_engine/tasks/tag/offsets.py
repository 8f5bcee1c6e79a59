"""Turns the offsets of a file's spans into characters. Tools count emoji and line breaks in several ways."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bert_engine.data.examples.cells import is_within_word
from bert_engine.data.examples.reading import Reader
from bert_engine.support.errors import UserError


class LabelledSpan(NamedTuple):
    start: int
    end: int
    kind: str
    text: str | None = None  # as the tool saw it


class LabelledText(NamedTuple):
    place: str
    text: str
    spans: list[LabelledSpan]


class _Counting(NamedTuple):
    """A browser counts an emoji as two and CRLF as one. A CSV's CRLF is read as one character, and was two."""

    emoji: int
    line_break: int | None  # None for as many as the text has

    def converted(self, row: LabelledText) -> list[LabelledSpan]:
        text = row.text
        if not row.spans or not ((self.line_break and "\n" in text) or (self.emoji > 1 and not text.isascii())):
            return row.spans
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
        widths = np.where(codes > 0xFFFF, self.emoji, 1)
        if self.line_break:
            widths[codes == ord("\n")] = self.line_break
            widths[:-1][(codes[:-1] == ord("\r")) & (codes[1:] == ord("\n"))] = 0
        units = np.concatenate([[0], widths.cumsum()])

        def place(offset: int) -> int:
            return int(units.searchsorted(offset)) if offset <= int(units[-1]) else len(text) + 1

        return [span._replace(start=place(span.start), end=place(span.end)) for span in row.spans]

    def describe(self) -> str:
        ways = ["an emoji as two characters"] * (self.emoji > 1)
        ways += [f"a line break as {'one character' if self.line_break == 1 else 'two'}"] * bool(self.line_break)
        return f"the spans count {' and '.join(ways)}, and are converted"


_COUNTINGS = [_Counting(emoji, line_break) for line_break, emoji in itertools.product((None, 1, 2), (1, 2))]


def in_characters(rows: Sequence[LabelledText], reader: Reader) -> Iterator[list[LabelledSpan]]:
    """Yields each row's spans, without blanks at their ends.

    One counting serves the file, since a few spans may end at the ends of words by chance. A row that does not fit it
    may take another that fits without a fault.
    """
    unclear = [row for row in rows if row.spans and ("\n" in row.text or max(row.text, default="") > "\uffff")]

    def faults_in_all(counting: _Counting) -> int:
        misfits, doubts = np.sum([(0, 0), *(_faults(row.text, counting.converted(row)) for row in unclear)], 0)
        return int(2 * misfits + doubts) * (2 if counting.line_break else 1)  # Line breaks need more evidence.

    usual = min(_COUNTINGS, key=faults_in_all)
    for row in rows:
        counting, spans = usual, usual.converted(row)
        if not all(_fits(row.text, span) for span in spans):
            faultless = (one for one in _COUNTINGS if not any(_faults(row.text, one.converted(row))))
            spans = (counting := next(faultless, _COUNTINGS[0])).converted(row)
        if spans != row.spans:
            reader.note(row.place, counting.describe())
        yield _trimmed(row._replace(spans=spans), reader)


def _trimmed(row: LabelledText, reader: Reader) -> list[LabelledSpan]:
    (place, text, spans), trimmed = row, []
    for span in spans:
        own = text[span.start : span.end]
        if not _fits(text, span):
            theirs = "" if span.text is None else f", which is to be {span.text!r:.60},"
            raise UserError(
                f"{place}: the span from {span.start} to {span.end}{theirs} does not fit the text, which has "
                f"{len(text):,} characters and there {own!r:.60}; mend the row"
            )
        start = span.end - len(own.lstrip())
        if own.strip():
            trimmed.append(LabelledSpan(start, start + len(own.strip()), span.kind))
        else:
            reader.note(place, "a span of nothing but blanks is not used")
    return list(dict.fromkeys(trimmed))


def _fits(text: str, span: LabelledSpan) -> bool:
    """Label Studio spells a line break within a span as two characters."""
    if not span.start < span.end <= len(text):
        return False
    own = text[span.start : span.end].replace("\\n", " ").split()
    return span.text is None or own == span.text.replace("\\n", " ").split()


def _faults(text: str, spans: list[LabelledSpan]) -> tuple[int, int]:
    """Returns how many spans do not fit, and how many of their ends lie within a word or on a blank."""
    within = sum(is_within_word(text, at) for span in spans for at in span[:2])
    on_blanks = sum((own := text[span.start : span.end]) != own.strip() for span in spans)
    return sum(not _fits(text, span) for span in spans), within + on_blanks
