"""A corpus as examples, which a run can keep in its cache as it keeps any validation set.

Each example has an id under `names`. One example of each query has that query's id and judgements under `judged`.
"""

import json
from collections.abc import Iterable, Sequence

import numpy as np

from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.search.corpus import Judgements


def is_corpus(examples: Examples) -> bool:
    return "judged" in examples


def with_ids(examples: Examples, names: Sequence[str], judged: Iterable[Judgements] = ()) -> Examples:
    """`judged` has an entry for each example, which may be empty, or none at all."""
    texts = [json.dumps(one) if one else "" for one in judged] or [""] * len(names)
    return Examples(examples, names=Ragged.of_texts(names), judged=Ragged.of_texts(texts))


def names_of(examples: Examples) -> list[str]:
    return [examples["names"].text(row) for row in range(examples.count)]


def judgements_of(examples: Examples) -> list[tuple[int, Judgements]]:
    """Returns the entries that are not empty, each with its row."""
    judged = examples["judged"]
    return [(row, json.loads(judged.text(row))) for row in np.flatnonzero(judged.lengths).tolist()]
