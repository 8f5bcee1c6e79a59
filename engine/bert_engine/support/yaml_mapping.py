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
_KEPT_TAGS = [f"tag:yaml.org,2002:{name}" for name in ("null", "map", "seq")]


def read_mapping(path: Path) -> dict[str, Any]:
    """Returns the keys of a YAML or JSON file, with text, None, lists and mappings as their values."""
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
        _check_size(text, source)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line, column = (error.problem_mark.line, error.problem_mark.column) if error.problem_mark else (0, 0)
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "".join(text.split("\n")[line : line + 1])[column : column + 1] == "\t":
            problem = "YAML does not allow a tab here; use spaces"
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


class _Loader(yaml.CSafeLoader):
    """libyaml takes a tab wherever YAML and JSON allow one."""

    yaml_constructors = {  # noqa: RUF012
        **{tag: yaml.CSafeLoader.yaml_constructors[tag] for tag in _KEPT_TAGS},
        None: yaml.CSafeLoader.construct_scalar,
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """PyYAML would let the last of two equal keys win."""
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if (name := str(key.value)) in lines:
                problem = f"repeated key {name}; it is already set on line {lines[name]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[name] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: Any) -> None:
        """Leaves each key once, with the value that wins, so that a merged one does not pass for a repeat."""
        super().flatten_mapping(node)
        node.value = list({str(key.value): (key, value) for key, value in node.value}.values())


def _check_size(text: str, source: str) -> None:
    """Counts before anything is built, since aliases can repeat each other without bound, and nesting recurses in C."""
    count, sizes, starts = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, _Loader):
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            starts.append((event.anchor, count))
            sizes[event.anchor] = MAX_VALUES  # While it is open, an alias of it is a loop.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = starts.pop()
            sizes[anchor] = count - start
        if count > MAX_VALUES or len(starts) > MAX_DEPTH:
            raise UserError(
                f"{source} expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels; "
                "look for aliases (*name) that repeat each other"
            )
