"""Tells whether the quotes in a table enclose its fields or are part of its texts.

Commas come with quoting as a rule. Tabs come with it from libraries and spreadsheets, and without it from scripts, so
there the whole file is held against what a writer that quotes would have written.
"""

import re
from collections.abc import Iterable

from bert_engine.data.files.dialect import MAX_CHARS
from bert_engine.support.errors import UserError

_NO_COINCIDENCE = 8  # So many line ends within quotes, each before as many fields as a row has.
_QUOTED_COMMAS = 2
_KEPT_SHAPES = 10_000
_DIGITS = re.compile(r"\d+")


def is_quoted(lines: Iterable[tuple[int, str]], name: str, delimiter: str, width: int) -> bool:
    """Takes the numbered lines below the header."""
    tabs, seen = delimiter == "\t", _Evidence(delimiter, width)
    for number, line in lines:
        seen.add(number, line)
        if seen.uneven and not tabs:
            return True
    if not seen.first_opening:
        return False
    if not tabs:
        if seen.swallowed and (seen.stray or (width > 1 and seen.swallows_rows() and not seen.doubled)):
            raise _ambiguous(name, seen.first_swallowing)
        return True
    if seen.stray or seen.open_record or (not seen.uneven and seen.swallows_rows()):
        if not seen.doubled:
            return False
    elif (seen.uneven or seen.doubled or seen.follows_a_rule()) and not (seen.needless and seen.bare):
        return True
    raise _ambiguous(name, seen.first_opening)


def _ambiguous(name: str, line: int) -> UserError:
    return UserError(
        f"{name}, line {line}: the quote that opens a field here may enclose it, or be part of its text; set "
        "data.quoting to double if quotes enclose fields, as in a CSV, or to none if each line is a row as it stands"
    )


class _Evidence:
    def __init__(self, delimiter: str, width: int) -> None:
        self._delimiter, self._width = delimiter, width
        sign, quoted = re.escape(delimiter), '"[^"]*(?:""[^"]*)*"'
        self._enclosed = re.compile(f"(?<![^{sign}]){quoted}(?![^{sign}\n])")
        self._needs_quotes = re.compile(f'[{sign}\n",;]')  # Spreadsheets quote commas between tabs too.
        # For quoting:
        self.uneven = False  # A line has another number of fields than the header.
        self.doubled = False  # A quoted field has a quote in it, written twice.
        self.enclosed = 0  # Records with a quoted field.
        # Against it:
        self.bare_comma = False  # A comma stands outside quotes, where a spreadsheet leaves none.
        self.stray = False  # A quote stands where no writer that quotes leaves one.
        self.needless = self.bare = False  # A field is quoted for no reason; a row has no quotes.
        self.swallowed = 0  # Line ends within quotes.

        self.first_opening = self.first_swallowing = 0
        self.open_record: list[str] = []
        self._open_size = 0
        # Cells with their columns, and 0 for any number: of the records, and of the lines of those that have several.
        self._shapes: set[tuple[int, str]] = set()
        self._swallowed_shapes: set[tuple[int, str]] = set()

    def add(self, number: int, line: str) -> None:
        cells = line[:-1].split(self._delimiter)
        self.uneven |= len(cells) != self._width and bool(line.strip())
        quotes = line.count('"')
        if quotes and not self.first_opening and any(cell.lstrip(" ").startswith('"') for cell in cells):
            self.first_opening = number
        if not self.open_record and not quotes:
            self.bare |= bool(line.strip())
            self.bare_comma |= "," in line
            self._note(self._shapes, cells)
        elif bool(self.open_record) == bool(quotes % 2):
            self._close([*self.open_record, line], number)
        elif not self.open_record and not any(cell.startswith('"') for cell in cells):
            self.stray = True
        elif self._open_size > MAX_CHARS:  # A quote that stays open for so long encloses nothing.
            self.stray, self.open_record, self._open_size = True, [], 0
        else:
            self.open_record.append(line)
            self._open_size += len(line)

    def follows_a_rule(self) -> bool:
        """Returns whether every row has quotes, or just those with a comma have, too often for chance."""
        if self.bare:
            return self.enclosed >= _QUOTED_COMMAS and not (self.bare_comma or self.swallowed)
        return self.enclosed >= _NO_COINCIDENCE and not self.swallowed

    def swallows_rows(self) -> bool:
        """Returns whether the lines within quotes look like rows: there are many, or they have ids or labels."""
        if not self.swallowed or self._width == 1:
            return False
        unlike = {place for place, _ in self._swallowed_shapes - self._shapes}
        return self.swallowed >= _NO_COINCIDENCE or len(unlike) < self._width

    def _close(self, lines: list[str], number: int) -> None:
        self.open_record, self._open_size = [], 0
        record = "".join(lines)
        fields = [field[1:-1] for field in self._enclosed.findall(record)]
        outside = self._enclosed.sub("\0", record)
        self.stray |= '"' in outside
        self.bare_comma |= "," in outside
        self.enclosed += bool(fields)
        self.doubled |= any('"' in field or (not field and self._width == 1) for field in fields)
        self.needless |= any(not self._needs_quotes.search(field) and (field or self._width > 1) for field in fields)
        self._note(self._shapes, outside[:-1].split(self._delimiter))
        if any("\n" in field for field in fields):
            self.first_swallowing = self.first_swallowing or number + 1 - len(lines)
            self.swallowed += len(lines) - 1
            for line in lines:
                self._note(self._swallowed_shapes, line[:-1].split(self._delimiter))

    def _note(self, shapes: set[tuple[int, str]], cells: list[str]) -> None:
        if len(shapes) < _KEPT_SHAPES and len(cells) == self._width:
            shapes.update((place, _DIGITS.sub("0", cell[:100])) for place, cell in enumerate(cells))
