"""Reads the YAML of a config, and says where a broken one is wrong.

Scalars stay text, since only the schema knows what was meant: to YAML, 1e-4 is a string, 010 is 8, and a column
called `no` is false.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from bert_engine.support.errors import UserError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 16

# No parser takes the no-break spaces of a config from a web page for blanks, or a tab on a line of its own.
_PASTED_BLANKS = re.compile(r"(?<![ \t\xa0])[ \t\xa0]+(?![^\r\n])|(?<![^\r\n:])[ \xa0]+")
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


def read_mapping(path: Path) -> dict[str, Any]:
    """The keys of a YAML or JSON file, with text, None, lists and mappings as their values."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is larger than 1 MB, which no config is; is it the right file?")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    values = parse(text, str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold lines of `key: value`; got {values or 'an empty file'!s:.60}")
    return values


def parse(text: str, source: str) -> Any:
    text = _PASTED_BLANKS.sub(lambda blanks: " " * len(blanks[0]), text)
    try:
        return _Values(source).of(text)
    except yaml.MarkedYAMLError as error:
        line, column = (error.problem_mark.line, error.problem_mark.column) if error.problem_mark else (0, 0)
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "".join(text.split("\n")[line : line + 1])[column : column + 1] == "\t":
            problem = "YAML does not allow a tab here; use spaces"
        elif "nesting" in problem:
            raise _Values(source).too_large() from None
        elif "alias" in problem:
            problem += "; put a value that starts with * in quotes"
        elif error.context_mark and error.context_mark.line != line:
            problem += f" (from line {error.context_mark.line + 1} on)"
        raise UserError(f"{source}, line {line + 1}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise UserError(f"{source}, line {line}: a config cannot hold the character U+{error.character:04X}") from None
    except UnicodeEncodeError:
        raise UserError(f"{source} is not UTF-8") from None


class _Values:
    """Turns YAML's nodes into plain values, within limits that no real config comes near."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._values = 0

    def of(self, text: str) -> Any:
        """Through libyaml, which takes a tab wherever YAML and JSON allow one."""
        depth = 0
        for event in yaml.parse(text, yaml.CSafeLoader):  # Composing recurses in C, and older versions have no limit.
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise self.too_large()
        root = yaml.compose(text, yaml.CSafeLoader)
        return None if root is None else self._plain(root, "", 0)

    def _plain(self, node: yaml.Node, key: str, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise self.too_large()
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, key, depth + 1) for item in node.value]
        return None if node.tag == _NULL else node.value

    def _mapping(self, node: yaml.MappingNode, section: str, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for name, value in node.value:
            line = name.start_mark.line + 1
            where = f"{self._source}, line {line}"
            if not isinstance(name, yaml.ScalarNode):
                raise UserError(f"{where}: a key must be a plain name")
            key = f"{section}.{name.value}".lstrip(".")
            if key in lines:
                raise UserError(f"{where}: repeated key {key}; it is already set on line {lines[key]}")
            lines[key] = line
            plain = self._plain(value, key, depth)
            if name.tag != _MERGE:
                own[name.value] = plain
                continue
            for merged in plain if isinstance(plain, list) else [plain]:
                if not isinstance(merged, dict):
                    raise UserError(f"{where}: << takes keys with values")
                inherited = merged | inherited
        return inherited | own

    def too_large(self) -> UserError:
        return UserError(
            f"{self._source} expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels; "
            "look for aliases (*name) that repeat each other"
        )
