"""The entities that a tagger misses, invents or gives another type."""

from collections import Counter

from torch import Tensor

from bert_engine.data.examples.examples import Examples
from bert_engine.metrics.mistakes import Analysis, Mistake, Pair
from bert_engine.tasks.tag.entities import Entity, Scheme, count_entities
from bert_engine.tasks.tag.finding import actual_entities, tag_sentences

_CONTEXT = 60  # characters on each side


def of_entities(scheme: Scheme, examples: Examples, logits: Tensor) -> Analysis:
    """Two entities are a pair if their ends are the same. One with other ends is two mistakes, as it is for the F1."""
    mistakes, pairs, sides = [], Counter[Pair](), []
    for sentence in tag_sentences(scheme, examples, logits):
        actual, guessed = set(actual_entities(scheme, examples, sentence)[1]), set(sentence.entities())
        sides.append((actual, guessed))
        pairs.update((entity.kind, entity.kind) for entity in actual & guessed)
        wrong = {entity[1:]: entity.kind for entity in guessed - actual}
        found: list[tuple[Pair, int, int]] = [
            ((e.kind, wrong.pop(e[1:], None)), e.start, e.stop) for e in sorted(actual - guessed)
        ]
        found += [((None, kind), start, stop) for (start, stop), kind in sorted(wrong.items())]
        first = sentence.windows[0]
        text = "".join(map(examples["excerpt"].text, sentence.windows)) if found else ""
        shift = 0 if examples["opens"].values[first] else int(sentence.spans[0, 0])
        for pair, start, stop in found:
            pairs[pair] += 1
            at, end = start - shift, stop - shift
            marked = f"{text[max(0, at - _CONTEXT) : at]}[[{text[at:end]}]]{text[end : end + _CONTEXT]}"
            chance = sentence.chance(Entity("", start, stop))
            mistakes.append(Mistake(examples["origin"].text(first), marked, pair[0] or "", pair[1] or "", chance))
    return Analysis(mistakes, count_entities(sides), pairs)
