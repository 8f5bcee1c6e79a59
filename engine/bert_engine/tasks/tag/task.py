"""Tags words."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bert_engine.data.batches import IGNORED, BatchShape, PackedBatch, Padded
from bert_engine.data.examples.cells import in_chunks
from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.labels import Labeller, Labels, Tally, as_number
from bert_engine.data.files import Part, name_some
from bert_engine.metrics import Scores
from bert_engine.models.config import EncoderConfig
from bert_engine.support.errors import UserError
from bert_engine.tasks.answers import Answers, Plain, rounded
from bert_engine.tasks.base import Row, Task, name_parts
from bert_engine.tasks.tag import words as wording
from bert_engine.tasks.tag.config import TagConfig
from bert_engine.tasks.tag.entities import OUTSIDE, Scheme, find_entities, parse_tag, score_entities
from bert_engine.tasks.tag.sentences import Sentences

_AN_ENTITY = {"label": "", "text": "", "start": 0, "end": 0, "score": 0.0}
_LONE_WORDS = 20  # So many sentences of one word each, and no other, are a file's layout and not its content.


class Tagging(Task[TagConfig]):
    """An example is a window of a sentence. Its `targets` have one id a word, in the `Scheme` of the labels."""

    head = "tag"
    metric = "f1"
    prediction_keys = ("task.labels",)
    evaluation_keys = ("data.label_column",)

    def __post_init__(self) -> None:
        super().__post_init__()
        source = self.source
        self._labeller = Labeller(self.config.labels, Labels(source.labels, source.name), self.trains, self.report)
        self._scheme = Scheme(self._labeller.labels.names)

    def learn(self, parts: Sequence[Part]) -> tuple["Tagging", Examples]:
        reader = Sentences(self.data, self._labeller)
        examples, tags = self._scan(reader, parts)
        task = self._learned(tags, reader.class_names, parts)
        return task, task._with_ids(examples, tags)

    def read(self, parts: Sequence[Part]) -> Examples:
        return self._with_ids(*self._scan(Sentences(self.data, self._labeller), parts))

    def _scan(self, reader: Sentences, parts: Sequence[Part]) -> tuple[Examples, Tally]:
        """Returns examples whose targets are codes of distinct tags, and those tags."""
        tags = Tally()
        sentences = (sentence for part in parts for sentence in reader.tagged(part, tags) if sentence[0])
        examples = self.join(map(self._tagged_windows, in_chunks(sentences)), parts)
        if len(examples["places"].values) == np.count_nonzero(examples["opens"].values) >= _LONE_WORDS:
            raise UserError(
                f"{name_parts(parts)}: every sentence has one word. A CoNLL file has empty lines between sentences "
                "only, and a table has a list of words and a list of tags in each row"
            )
        return examples, tags

    def _with_ids(self, examples: Examples, tags: Tally) -> Examples:
        ids = np.array(list(map(self._id_of, self._labeller.names(tags), (tag.place for tag in tags.values()))))
        return Examples(examples, targets=examples["targets"].holding(ids[examples["targets"].values].astype(np.int32)))

    def _tagged_windows(self, sentences: Sequence[Row]) -> Examples:
        codes = Ragged.of([tags for _, tags in sentences])
        tokens = wording.tokenize_words(self.framer, [words for words, _ in sentences])
        examples = wording.in_windows(self.framer, tokens, codes.lengths)
        return Examples(examples, targets=examples["places"].holding(codes.values))

    def _learned(self, tags: Tally, class_names: Sequence[str] | None, parts: Sequence[Part]) -> "Tagging":
        config, task = self.config, copy.copy(self)
        if not config.labels and all(as_number(name) is not None for name in tags) and config.entities:
            raise UserError(
                f"{next(iter(tags.values())).place}: the tags are numbers, and the file does not say what they stand "
                "for; name them in their order, as in task.labels=[O,B-PER,I-PER]"
            )
        labeller = self._labeller.learned(tags, class_names, lambda name: (name != "O", name[1:], name))
        for name in labeller.labels.names if config.entities else ():
            if parse_tag(name) is None:
                raise UserError(
                    f"{tags[name].place if name in tags else labeller.labels.origin}: the tag {name!r:.60} is neither "
                    "O nor like B-PER, I-PER, E-PER or S-PER; mend it, or set task.entities=false for tags such as "
                    "parts of speech"
                )
        task._labeller, task.keeps_head, task._scheme = labeller, labeller.keeps_head, Scheme(labeller.labels.names)
        if not task._scheme.kinds:
            raise UserError(f"{name_parts(parts)} has no tag but O, so there is nothing to learn; add some entities")
        return task

    def _id_of(self, name: str, place: str) -> int:
        labels = self._labeller.labels
        unseen = self._scheme.find(name) if labels.find(name) is None else None
        return labels.id_of(name, place) if unseen is None else unseen

    def classes(self, examples: Examples) -> Ragged:
        targets, kinds = examples["targets"], self._scheme.kinds
        kind_of = np.array([-1 if tag == OUTSIDE else kinds.index(tag.kind) for tag in self._scheme.tags])
        present = np.unique((targets.owners * len(kinds) + kind_of[targets.values])[kind_of[targets.values] >= 0])
        return Ragged.cut(present % len(kinds), np.bincount(present // len(kinds), minlength=examples.count))

    def describe(self) -> str:
        return f"{len(self._scheme.names):,} tags, for {name_some(self._scheme.kinds)}"

    def with_head(self, config: EncoderConfig) -> EncoderConfig:
        return config.with_head("tag", self._scheme.names)

    def saved_length(self, config: EncoderConfig) -> int:
        """Tags are found in windows, however long the text."""
        return config.max_length

    def loss_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        firsts, has_token = _first_tokens(examples)
        targets = np.full(examples.tokens, IGNORED)
        targets[firsts] = self._learnable(examples)[has_token]
        return {"targets": Padded(targets, shape.tokens)}

    def output_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        firsts, _ = _first_tokens(examples)
        return {"firsts": Padded(firsts, len(firsts))}

    def _learnable(self, examples: Examples) -> np.ndarray:
        targets = examples["targets"].values.astype(np.int64)
        return np.where(targets < len(self._scheme.names), targets, IGNORED)

    def weight(self, examples: Examples) -> np.ndarray:
        places = examples["places"]
        return np.bincount(places.owners[places.values != wording.NO_TOKEN], minlength=examples.count)

    def outputs(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        """A row for each word that has a token."""
        return batch.through(model)[batch["firsts"]]

    @property
    def chance_loss(self) -> float:
        return math.log(len(self._scheme.names))

    def loss(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        return _mean_loss(batch.through(model), batch["targets"])

    def score(self, examples: Examples, outputs: Tensor) -> Scores:
        logits, lengths = outputs.cpu(), wording.sentence_lengths(examples)
        has_token = examples["places"].values != wording.NO_TOKEN
        actual = Ragged.cut(examples["targets"].values, lengths)
        guessed = actual.holding(self._guesses(examples, logits))
        tags = self._scheme.tags
        scores = score_entities(
            ([tags[one] for one in actual[row]], self._scheme.read(guessed[row])) for row in range(len(actual))
        )
        loss = _mean_loss(logits.double(), torch.from_numpy(self._learnable(examples)[has_token])).item()
        return scores._replace(metrics={"loss": loss, **scores.metrics})

    def _guesses(self, examples: Examples, logits: Tensor) -> np.ndarray:
        guesses = np.full(len(examples["places"].values), wording.NO_TOKEN)
        guesses[examples["places"].values != wording.NO_TOKEN] = logits.argmax(1).numpy()
        return guesses

    def rows_to_predict(self, part: Part, keep: Sequence[str] = ()) -> Iterator[Row]:
        return Sentences(self.data, self._labeller).to_predict(part, keep)

    def prepare(self, rows: Sequence[Row]) -> Examples:
        tokens, spans = wording.find_words(self.framer, [row[0] for row in rows])
        examples = wording.in_windows(self.framer, tokens, spans.lengths)
        return Examples(examples, spans=examples["places"].holding(spans.values))

    def answers(self, rows: Sequence[Row], examples: Examples, outputs: Tensor) -> Answers:
        guesses = Ragged.cut(self._guesses(examples, outputs), wording.sentence_lengths(examples))
        chances = np.full(len(guesses.values), np.nan)
        chances[guesses.values != wording.NO_TOKEN] = rounded(outputs.softmax(1).amax(1))
        spans, chances_of = guesses.holding(examples["spans"].values), guesses.holding(chances)
        all_tags, all_entities = [], []
        for row, (given, *_) in enumerate(rows):
            text, tags = given if isinstance(given, str) else " ".join(given), self._scheme.read(guesses[row])
            entities = []
            for kind, first, stop in find_entities(tags):
                start, end = int(spans[row][first, 0]), int(spans[row][stop - 1, 1])
                start, end = end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip())
                score = round(float(np.nanmean(chances_of[row][first:stop])), 7)
                if start < end:
                    entities.append(
                        {"label": kind, "text": text[start:end], "start": start, "end": end, "score": score}
                    )
            all_tags.append(None if isinstance(given, str) else [self._scheme.spell(tag) for tag in tags])
            all_entities.append(entities)
        return {"tags": Plain(all_tags, [""]), "entities": Plain(all_entities, [_AN_ENTITY])}


def _first_tokens(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Where each word that has a token begins among all tokens, and which words have one."""
    places = examples["places"]
    has_token = places.values != wording.NO_TOKEN
    return (places.values + examples["ids"].offsets[places.owners])[has_token], has_token


def _mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """0 where no word counts."""
    return F.cross_entropy(logits, targets, reduction="sum") / (targets != IGNORED).sum().clamp(min=1)


TASK = Tagging
