"""Reads labelled rows for any task, so that each column and each row is either used or accounted for."""

import hashlib
import itertools
from collections.abc import Collection, Iterator, Mapping

from bert_engine.data.config import ReadingConfig
from bert_engine.data.examples.cells import Column, open_columns, refuse_unused, require_table
from bert_engine.data.examples.labels import Tally, as_number, spell
from bert_engine.data.files import Part, Record, Table, name_some
from bert_engine.data.files.records import fold
from bert_engine.support.errors import Report, UserError

REJECTIONS = ("reject", "ignore")  # Prodigy writes one of these, or `accept`, under `answer`.

_GROUP, _WEIGHT, _VERDICT = "data.group_column", "data.weight_column", "whether it was accepted"
_HEAVIEST = 1e30
_COLUMNS_SHOWN = 20
_LONGEST_FOLDED = 1 << 20  # characters


def group_key(*parts: str) -> int:
    """Returns a number that only equal parts share."""
    content = "\0".join(parts).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def text_key(text: str) -> int:
    """Returns the key of a text and of its copies, whatever their letter case and their spaces."""
    return group_key(" ".join(text.casefold().split()) if len(text) < _LONGEST_FOLDED else text)


class Reader:
    """One pass over the training data (if `trains`), or over a file that is scored. It ends with `finish`."""

    def __init__(self, data: ReadingConfig, report: Report, trains: bool = False) -> None:
        self.data, self.report, self.trains = data, report, trains
        self._left_out, self._noted = Tally(), Tally()
        self._described: set[str] = set()
        self._unseen = {fold(name): name for name in data.ignore_columns}
        self._extra: dict[str, int] = {}  # where the present table's records have their group and their weight
        self._has_groups = False

    def open(self, part: Part, *columns: Column, keep_blank: bool = False) -> tuple[Table, dict[str, str]]:
        """Returns the table, and the column that each key names in it."""
        table, wanted = open_columns(part, self.data, *columns, keep_blank=keep_blank)
        for column in columns if self.trains and table and not table.has_header else ():
            if column.is_given and table and not column.found_in(table):
                raise UserError(
                    f"{part.name}: with data.header=false the columns go by number, from 1 to {len(table.columns)}; "
                    f"set {column.key} to one of those, and not to {column.names[0]!r:.60}"
                )
        return require_table(table, part), wanted

    def records(
        self,
        table: Table,
        wanted: Mapping[str, str],
        optional: Collection[str] = (),
        refused: Mapping[str, str] | None = None,
    ) -> Iterator[Record]:
        """Yields records whose values begin with the wanted ones, and says which columns are used.

        `refused` has the columns that would change the meaning of a row, each with the advice that puts it to use.
        A row of weight 0 is left out, and so is one that its annotator has rejected.
        """
        asked, present = dict(wanted), {fold(name): name for name in table.all_columns()}
        if (group := self.data.group_column) and (self.trains or fold(group) in present):
            asked[_GROUP] = group
        if self.data.weight_column and self.trains:
            asked[_WEIGHT] = self.data.weight_column
        if "answer" in present and self._has_verdicts(table, asked):
            asked[_VERDICT] = present["answer"]
        self._extra = {key: index for index, key in enumerate(asked) if key not in wanted}
        described = False
        for record in table.records(asked, [*optional, _VERDICT]):
            if not described:  # Only now, since a missing column has the better message.
                self._account_for(table, asked, present, refused or {})
                described = True
            if _VERDICT in asked and (verdict := record.values[-1]) in REJECTIONS:
                self.leave_out(record.place, f"its answer is {verdict}")
            elif self.weight(record):
                yield record
            else:
                self.leave_out(record.place, "the weight is 0")

    def refuse_columns(self, file: Part, kind: str, *more: str) -> None:
        """Refuses the keys that name further columns, for a file that is no table."""
        for key in ("group_column", "weight_column", *more) if self.trains else ():
            if getattr(self.data, key):
                raise UserError(f"data.{key} is for tables, and {file.name} is {kind}; leave it out")

    def groups(self, record: Record) -> list[int]:
        """Returns the keys of the record's cell under `data.group_column`. An empty cell ties no rows together."""
        if _GROUP not in self._extra:
            return []
        value = record.values[self._extra[_GROUP]]
        names = map(spell, value if isinstance(value, list) else [value])
        keys = [group_key(_GROUP, name) for name in names if name]
        self._has_groups = self._has_groups or bool(keys)
        return keys

    def weight(self, record: Record) -> float:
        if _WEIGHT not in self._extra:
            return 1.0
        cell = spell(record.values[self._extra[_WEIGHT]])
        number = as_number(cell)
        if number is None or not 0 <= number <= _HEAVIEST:
            raise UserError(
                f"{record.place}: the weight must be a number of 0 or more; got {cell!r:.60}. Mend the row, or check "
                f"{_WEIGHT}"
            )
        return float(number)

    def ignores(self, name: str) -> bool:
        """Takes the name of a field that the caller has found within a cell."""
        self._unseen.pop(fold(name), None)
        return fold(name) in map(fold, self.data.ignore_columns)

    def describe_columns(self, where: str, used: Collection[str], unused: Collection[str]) -> None:
        """Files that are read alike get one line."""
        line = f"using {name_some(list(used), _COLUMNS_SHOWN)}"
        line += f"; not using {name_some(list(unused), _COLUMNS_SHOWN)}" if unused else ""
        if line not in self._described:
            self._described.add(line)
            self.report(f"Columns of {where}: {line}")

    def leave_out(self, place: str, reason: str, rows: int = 1) -> None:
        """Counts a row that gives no example. `reason` follows "left out, as"."""
        self._left_out.code(reason, place, rows)

    def note(self, place: str, what: str) -> None:
        """Counts something about a row that is used."""
        self._noted.code(what, place)

    def times_noted(self, what: str) -> int:
        return self._noted[what].count if what in self._noted else 0

    def finish(self) -> None:
        if self.trains and self._unseen:
            raise UserError(
                f"data.ignore_columns names {name_some(list(self._unseen.values()))}, which data.train does not have; "
                "take that out"
            )
        if self.trains and _GROUP in self._extra and self._described and not self._has_groups:
            raise UserError(f"{_GROUP} ({self.data.group_column!r:.60}) is empty in every row; name another")
        for lead, tally in (("left out, as ", self._left_out), ("", self._noted)):
            for what, sighting in tally.items():
                self.report(f"{sighting.place}: {lead}{what} ({sighting.count:,} such in all)")

    def _has_verdicts(self, table: Table, asked: Mapping[str, str]) -> bool:
        taken = [own for name in asked.values() for own in table.sources_of(name)]
        if "answer" in map(fold, (*taken, *self.data.ignore_columns)):
            return False
        cells = (record.values[0] for record in table.records({_VERDICT: "answer"}, [_VERDICT]))
        return all(cell in ("accept", *REJECTIONS, "", None) for cell in cells)

    def _account_for(
        self, table: Table, asked: Mapping[str, str], present: Mapping[str, str], refused: Mapping[str, str]
    ) -> None:
        taken = {fold(own) for name in asked.values() for own in (name, *table.sources_of(name))}
        ignored = set(map(fold, self.data.ignore_columns))
        for key, name in asked.items():
            if fold(name) in ignored:
                raise UserError(f"{table.name}: data.ignore_columns has {name!r:.60}, which {key} needs; take it out")
        labels = [name for key, name in asked.items() if key.startswith("data.label_column")]
        for key, name in itertools.product(("data.text_column", "data.pair_column"), labels):
            if key in asked and set(table.sources_of(name)) & set(table.sources_of(asked[key])):
                raise UserError(f"{table.name}: {key} has {name!r:.60}, which is the label; name another column")
        refuse_unused(table, present.values(), refused, taken | ignored)
        self._unseen = {folded: name for folded, name in self._unseen.items() if folded not in present}
        used = [f"{name!r:.40} ({key.partition('[')[0]})" for key, name in asked.items()]
        unused = [f"{name!r:.40}" for folded, name in present.items() if folded not in taken]
        self.describe_columns(table.name, used, unused)
