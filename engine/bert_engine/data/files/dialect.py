"""The keys of a config that say how a table is written, and the limit on the size of its records."""

from typing import Literal, NamedTuple

from bert_engine.support.errors import UserError

Quoting = Literal["auto", "double", "none"]

# Of a line, a record or a cell. The longest novels have about 10 million.
MAX_CHARS = 64_000_000


class Dialect(NamedTuple):
    quoting: Quoting = "auto"
    header: bool = True
    delimiter: str | None = None
    sheet: str | None = None


def too_long(place: str, what: str) -> UserError:
    return UserError(f"{place}: this {what} has more than {MAX_CHARS:,} characters, which is the limit; split it")
