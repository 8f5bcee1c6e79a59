"""The base class of every config section, and the wording of what is wrong with one."""

import difflib
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from bert_engine.support.errors import UserError

S = TypeVar("S", bound="Settings")

# By pydantic's error type, or its first word.
_NEEDS = {
    "int": "be a whole number",
    "float": "be a number",
    "bool": "be true or false",
    "string": "be text",
    "path": "be a path",
    "tuple": "be a list",
    "missing": "have more items",
    "too_long": "have fewer items",
    "model": "hold keys with values",
}


class Settings(BaseModel):
    """A section is immutable and has no unknown keys. `model_fields_set` holds the keys that were really given.

    A validator's ValueError is printed after its key or section, unless it starts with a key of that section.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if value is None and _is_section(annotation):
            return {}  # A heading with nothing under it.
        if value is None and get_origin(annotation) is tuple and _is_section(get_args(annotation)[0]):
            return ()
        return _as_meant(value, list(_alternatives(annotation)))


def validate(schema: type[S], values: Any, source: str = "") -> S:
    """Returns `values` as a `schema`, or raises one UserError that starts with `source` and names each bad key."""
    try:
        return schema.model_validate(values)
    except ValidationError as failure:
        # A misspelt key is the cause of the missing one, so it comes first.
        errors = sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        by_key: dict[str, list[Mapping[str, Any]]] = {}
        for error in errors:
            by_key.setdefault(_dotted_key(schema, error), []).append(error)
        problems = [_describe(schema, key, errors) for key, errors in list(by_key.items())[:5]]
        raise UserError((f"{source}: " if source else "") + "\n  ".join(problems)) from None


def dotted_keys(schema: type[Settings]) -> Iterator[str]:
    """Yields every key of `schema`, sections included."""
    for name, field in schema.model_fields.items():
        yield name
        for section in filter(_is_section, _alternatives(field.annotation)):
            yield from (f"{name}.{key}" for key in dotted_keys(section))


def _is_section(annotation: Any) -> bool:
    return get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Settings)


def _alternatives(annotation: Any) -> Iterator[Any]:
    """Yields the types and literal values in an annotation, however they are nested."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        yield from arguments
    elif arguments:
        for argument in arguments:
            yield from _alternatives(argument)
    else:
        yield annotation


def _as_meant(value: Any, allowed: list[Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_as_meant(item, allowed) for item in value]
    numeric = int in allowed or float in allowed
    if isinstance(value, bool) and numeric and bool not in allowed:
        raise ValueError(f"must be a number; got {str(value).lower()}")
    if not isinstance(value, str) or str in allowed:
        return value
    if value.lower() in allowed:
        return value.lower()
    return _number(value) if numeric else value


def _number(text: str) -> int | float | str:
    """Parses through Decimal, so that 1e4 is an integer and a 64-bit seed keeps its last digits."""
    try:
        number = Decimal(text)
    except InvalidOperation:
        return text
    if not number.is_finite():
        return text
    return int(number) if number.adjusted() < 20 and number == number.to_integral_value() else float(number)


def _dotted_key(schema: type[Settings], error: Mapping[str, Any]) -> str:
    """Returns the error's location, less the list indices and union members that pydantic puts in it."""
    known = set(dotted_keys(schema))
    parts: list[str] = []
    for part in map(str, error["loc"]):
        if ".".join([*parts, part]) in known:
            parts.append(part)
    if error["type"] in ("extra_forbidden", "invalid_key"):
        return ".".join(map(str, error["loc"]))
    return ".".join(parts)


def _describe(schema: type[Settings], key: str, errors: list[Mapping[str, Any]]) -> str:
    error = max(errors, key=lambda one: len(one["loc"]))  # Of a union, the member that came furthest.
    if error["type"] in ("extra_forbidden", "invalid_key"):
        return f"unknown key {key}; {_suggest(key, list(dotted_keys(schema)))}"
    if error["type"] == "missing" and isinstance(error["loc"][-1], str):
        return f"{key} is required"
    if error["type"] == "value_error":
        reason = str(error["ctx"]["error"])
        if not key or reason.startswith(f"{key}."):
            return reason
        return f"{key} {reason}" if reason.startswith("must ") else f"{key}: {reason}"
    # A union fails once for each of its members.
    needs = dict.fromkeys(_need(other) for other in errors if other["input"] is error["input"])
    return f"{key or 'the config'} must {' or '.join(needs)}; got {error['input']!r:.80}"


def _need(error: Mapping[str, Any]) -> str:
    """Returns the words after "must". For bounds and choices they are pydantic's, as in "be greater than 0"."""
    kind = error["type"]
    return _NEEDS.get(kind, _NEEDS.get(kind.split("_")[0])) or error["msg"].split(" should ", 1)[-1]


def _suggest(key: str, known: list[str]) -> str:
    section, _, name = re.sub(r"\.\d+(?=\.)", "", key.lower()).rpartition(".")  # without the indices of lists
    if key in known:
        return f"in a file, write {name} indented under {section}"
    siblings = {other.rpartition(".")[2]: other for other in known if other.rpartition(".")[0] == section}
    everywhere = {other.rpartition(".")[2]: other for other in sorted(known, key=_depth, reverse=True)} | siblings
    for names, cutoff in ((everywhere, 0.9), (siblings, 0.75), (everywhere, 0.8)):
        if close := difflib.get_close_matches(name, names, n=1, cutoff=cutoff):
            return f"did you mean {names[close[0]]}?"
    return f"the keys there are {', '.join(siblings.values())}"


def _depth(key: str) -> int:
    return key.count(".")
