"""From a tagger's logits to the entities of each sentence, in characters."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.tasks.answers import Answers, Plain, rounded
from bert_engine.tasks.base import Row
from bert_engine.tasks.tag.entities import Entity, Scheme, Tag, find_entities
from bert_engine.tasks.tag.windows import NO_TOKEN, sentence_lengths, sentence_windows
from bert_engine.tasks.tag.words import FIRST, as_text

_AN_ENTITY = {"label": "", "text": "", "start": 0, "end": 0, "score": 0.0}


class Tagged(NamedTuple):
    """One sentence, as the model tags it."""

    windows: range
    words: slice  # among all words
    tags: list[Tag]
    spans: np.ndarray
    chances: np.ndarray  # of each word's tag; NaN where it has no token

    def entities(self, tags: Sequence[Tag] | None = None) -> list[Entity]:
        spans = self.spans
        found = find_entities(self.tags if tags is None else tags)
        return [Entity(kind, int(spans[first, 0]), int(spans[stop - 1, 1])) for kind, first, stop in found]

    def chance(self, entity: Entity) -> float:
        """Returns the mean probability of the tags that the model gives to the words there."""
        first, stop = (
            np.searchsorted(self.spans[:, 1], entity.start, "right"),
            np.searchsorted(self.spans[:, 0], entity.stop),
        )
        known = [one for one in self.chances[first:stop].tolist() if one == one]
        return round(sum(known) / max(len(known), 1), 7)


def tag_sentences(scheme: Scheme, examples: Examples, logits: Tensor) -> Iterator[Tagged]:
    has_token = examples["places"].values != NO_TOKEN
    ids, chances = np.full(len(has_token), NO_TOKEN), np.full(len(has_token), np.nan)
    ids[has_token], chances[has_token] = logits.argmax(1).numpy(), rounded(logits.softmax(1).amax(1))
    # A run of release 2 has no spans, and so counts in words.
    spans = examples["spans"].values if "spans" in examples else np.arange(len(ids))[:, None] + np.arange(2)
    firsts, offsets = sentence_windows(examples).tolist(), Ragged.cut(ids, sentence_lengths(examples)).offsets.tolist()
    for row, words in enumerate(map(slice, offsets, offsets[1:])):
        yield Tagged(range(firsts[row], firsts[row + 1]), words, scheme.read(ids[words]), spans[words], chances[words])


def actual_entities(scheme: Scheme, examples: Examples, sentence: Tagged) -> tuple[list[Tag], list[Entity]]:
    tags = [scheme.tags[one] for one in examples["targets"].values[sentence.words].tolist()]
    if "by_characters" not in examples or not examples["by_characters"].values[sentence.windows[0]]:
        return tags, sentence.entities(tags)
    spans = (span for window in sentence.windows for span in examples["entities"][window].tolist())
    return tags, [Entity(scheme.tags[tag].kind, start, end) for start, end, tag in spans]


def as_answers(scheme: Scheme, rows: Sequence[Row], examples: Examples, logits: Tensor) -> Answers:
    all_tags, all_entities = [], []
    for (given, *_), sentence in zip(rows, tag_sentences(scheme, examples, logits), strict=True):
        text, entities = as_text(given), []
        for entity in sentence.entities():
            own = text[entity.start : entity.stop]
            start = entity.stop - len(own.lstrip())
            if own := own.strip():
                found = {"label": entity.kind, "text": own, "start": start, "end": start + len(own)}
                entities.append(found | {"score": sentence.chance(entity)})
        all_entities.append(entities)
        firsts = np.flatnonzero(examples["parts"].values[sentence.words] <= FIRST)
        all_tags.append(None if isinstance(given, str) else [scheme.spell(sentence.tags[word]) for word in firsts])
    return {"tags": Plain(all_tags, [""]), "entities": Plain(all_entities, [_AN_ENTITY])}
