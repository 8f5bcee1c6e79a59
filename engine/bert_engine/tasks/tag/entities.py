"""From tags in BIO, BIOES, BILOU or BMES to entities, and their scores."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bert_engine.metrics import Scores
from bert_engine.metrics.counts import Counts

_TAG = re.compile(r"([BIESLUM])(?:[-_](.+))?", re.IGNORECASE)
_SYNONYMS = {"L": "E", "U": "S", "M": "I"}


class Tag(NamedTuple):
    role: str  # Outside, Begins, Inside, Ends or Single
    kind: str


class Entity(NamedTuple):
    kind: str
    start: int  # in words, or in characters
    stop: int


OUTSIDE = Tag("O", "")


def parse_tag(name: str) -> Tag | None:
    if name in ("O", "o"):
        return OUTSIDE
    match = _TAG.fullmatch(name)
    if match is None:
        return None
    role = match[1].upper()
    return Tag(_SYNONYMS.get(role, role), match[2] or "entity")


class Scheme:
    """A model's tags by id. Further ids are for those that it cannot give, such as an I- of a kind that had only B-.

    A name that follows no scheme, such as PER or [PAD], is an I- of that kind, as in transformers' pipeline. Without
    `entities`, or where such names come without an O, as parts of speech do, each word is an entity by itself.
    """

    def __init__(self, names: Sequence[str], entities: bool = True) -> None:
        self.names = tuple(names)
        parsed = list(map(parse_tag, names))
        has_roles = entities and (OUTSIDE in parsed or all(parsed) or any(name[:2] == "B-" for name in names))
        if has_roles:
            own = [tag or Tag("I", name) for tag, name in zip(parsed, names, strict=True)]
        else:
            own = [OUTSIDE if name == "O" else Tag("S", name) for name in names]
        self.kinds = sorted({tag.kind for tag in own if tag != OUTSIDE})
        self.tags = [*own, OUTSIDE, *(Tag(role, kind) for kind in self.kinds for role in "BIES")]
        self._ids = {tag: index for index, tag in reversed(list(enumerate(self.tags)))} if has_roles else {}
        self._spelled = dict(zip(own, names, strict=True))

    def find(self, tag: Tag | None) -> int | None:
        return self._ids.get(tag) if tag else None

    def spell(self, tag: Tag) -> str:
        return self._spelled.get(tag) or ("O" if tag == OUTSIDE else f"{tag.role}-{tag.kind}")

    def read(self, ids: np.ndarray) -> list[Tag]:
        """A word without a token has a negative id. It is outside, unless an entity goes on across it."""
        tags = [self.tags[one] if one >= 0 else OUTSIDE for one in ids.tolist()]
        known = np.flatnonzero(ids >= 0)
        for gap in np.flatnonzero(np.diff(known) > 1):
            before, after = known[gap], known[gap + 1]
            if _goes_on(tags[before], tags[after]):
                tags[before + 1 : after] = [Tag("I", tags[after].kind)] * (after - before - 1)
        return tags


def _goes_on(before: Tag, tag: Tag) -> bool:
    return tag.role in "IE" and before.role in "BI" and tag.kind == before.kind


def find_entities(tags: Iterable[Tag]) -> list[Entity]:
    """A tag that cannot go on with the entity before it starts one, as in conlleval and seqeval."""
    entities: list[Entity] = []
    before = OUTSIDE
    for place, tag in enumerate(tags):
        if _goes_on(before, tag):
            entities[-1] = entities[-1]._replace(stop=place + 1)
        elif tag != OUTSIDE:
            entities.append(Entity(tag.kind, place, place + 1))
        before = tag
    return entities


def count_entities(sentences: Iterable[tuple[set[Entity], set[Entity]]]) -> Counts:
    """Takes each sentence's actual entities, and the model's."""
    tallies: tuple[Counter[str], ...] = (Counter(), Counter(), Counter())
    for actual, guessed in sentences:
        for tally, entities in zip(tallies, (actual, guessed, actual & guessed), strict=True):
            tally.update(entity.kind for entity in entities)
    kinds = sorted(tallies[0] | tallies[1])
    return Counts(kinds, *(np.array([tally[kind] for kind in kinds], np.int64) for tally in tallies))


def score_entities(
    sentences: Iterable[tuple[Sequence[Tag], Sequence[Entity], Sequence[Tag], Sequence[Entity]]],
) -> Scores:
    """Takes each sentence's actual tags and entities, and the model's. An entity is right if its kind and ends are."""
    sides, words, right_words = [], 0, 0
    for actual_tags, actual, guessed_tags, guessed in sentences:
        sides.append((set(actual), set(guessed)))
        words += len(actual_tags)
        right_words += sum(one == other for one, other in zip(actual_tags, guessed_tags, strict=True))
    counts = count_entities(sides)
    total = counts.pooled()
    metrics = {"precision": total.precision.item(), "recall": total.recall.item(), "f1": total.f1.item()}
    details = counts.weakest("Weakest entity types")
    if counts.actual.any() and not counts.guessed.any():
        details.append("Warning: the model finds no entity at all. Train for longer, or try task.class_weights")
    return Scores(metrics | {"accuracy": right_words / max(words, 1)}, details)
