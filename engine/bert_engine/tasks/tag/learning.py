"""Reads labelled files for a tagger, and learns from its training data the tags and how its words are split."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from bert_engine.data.examples.chunks import chunked
from bert_engine.data.examples.examples import Examples
from bert_engine.data.examples.framing import Framer
from bert_engine.data.examples.labels import Labeller, as_number
from bert_engine.data.examples.reading import Reader
from bert_engine.support.errors import UserError
from bert_engine.tasks.tag.config import TagConfig
from bert_engine.tasks.tag.entities import Scheme, parse_tag
from bert_engine.tasks.tag.examples import INSIDE_A_WORD, PARTS, make_examples, tag_of_part
from bert_engine.tasks.tag.sentences import Sentence, Sentences
from bert_engine.tasks.tag.splitting import WordRules, rules_for_spans, rules_for_words
from bert_engine.tasks.tag.words import find_words

_LEAST_MISFITS = 20  # spans. Fewer may be slips.


class TaggedFiles:
    """One pass over some files. Their examples hold codes until `with_ids`. Training data sets `rules`."""

    def __init__(self, config: TagConfig, framer: Framer, rules: WordRules, labeller: Labeller, reader: Reader) -> None:
        self._config, self._framer, self._labeller, self._reader = config, framer, labeller, reader
        self.sentences = Sentences(reader, labeller, config.entities)
        self.rules = WordRules("words").unless_given(config) if reader.trains else rules

    def chunks(self, sentences: Iterator[Sentence]) -> Iterator[Examples]:
        """Texts with spans come last in training, since their words follow from all of the data."""
        words: Counter[str] = Counter()
        texts: list[Sentence] = []

        def at_once() -> Iterator[Sentence]:
            for sentence in sentences:
                if not sentence.given:
                    self._reader.leave_out(sentence.place, "it has no words")
                elif self._reader.trains and isinstance(sentence.given, str):
                    texts.append(sentence)
                else:
                    words.update(sentence.given if self._reader.trains else ())
                    yield sentence

        yield from map(self._examples, chunked(at_once()))
        if self._reader.trains:
            rules = rules_for_words(words) if words else WordRules(whole_words=())
            spans = [(str(text.given), [span[:2] for span in text.codes]) for text in texts]
            self.rules = rules_for_spans(rules, spans).unless_given(self._config)
        yield from map(self._examples, chunked(texts))
        self._reader.finish()
        misfits, count = self._reader.times_noted(INSIDE_A_WORD), sum(len(text.codes) for text in texts)
        if texts and misfits >= max(_LEAST_MISFITS, count / 2):
            raise UserError(
                f"{misfits:,} of the {count:,} spans begin or end inside a word or token. Their offsets must count "
                "characters from 0, and not bytes or words, with the end just after the last character"
            )

    def learned_labels(self, examples: Examples) -> Labeller:
        config, tags = self._config, self.sentences.tags
        if not config.labels and all(as_number(name) is not None for name in tags) and config.entities:
            raise UserError(
                f"{next(iter(tags.values())).place}: the tags are numbers, and the file does not say what they stand "
                "for; name them in their order, as in task.labels=[O,B-PER,I-PER]"
            )
        names, present = list(tags), set(map(parse_tag, tags))
        for code, part in (divmod(int(target), PARTS) for target in np.unique(examples["targets"].values)):
            if (tag := parse_tag(names[code])) and (own := tag_of_part(tag, part)) not in present:
                self.sentences.code(f"{own.role}-{own.kind}", tags[names[code]].place, 0)
        labeller = self._labeller.learned(tags, self.sentences.class_names, lambda name: (name != "O", name[1:], name))
        for name in labeller.labels.names if config.entities else ():
            if parse_tag(name) is None and (name in tags or not labeller.keeps_head):
                raise UserError(
                    f"{tags[name].place if name in tags else labeller.labels.origin}: the tag {name!r:.60} is neither "
                    "O nor like B-PER, I-PER, E-PER or S-PER; mend it, or set task.entities=false for tags such as "
                    "parts of speech"
                )
        return labeller

    def with_ids(self, examples: Examples, labeller: Labeller, scheme: Scheme) -> Examples:
        """An id beyond the model's labels is that of a tag which it cannot give, though it knows the kind."""
        tags, labels = self.sentences.tags, labeller.labels
        table = np.empty((len(tags), PARTS), np.int32)
        for code, (name, seen) in enumerate(zip(labeller.names(tags), tags.values(), strict=True)):
            unseen = scheme.find(parse_tag(name)) if labels.find(name) is None else None
            table[code] = own = labels.id_of(name, seen.place) if unseen is None else unseen
            table[code, 1:] = [scheme.find(tag_of_part(scheme.tags[own], part)) or 0 for part in range(1, PARTS)]
        targets, entities = examples["targets"], examples["entities"]
        spans = np.column_stack([entities.values[:, :2], table[entities.values[:, 2], 0]])
        return Examples(
            examples, targets=targets.holding(table.ravel()[targets.values]), entities=entities.holding(spans)
        )

    def _examples(self, sentences: Sequence[Sentence]) -> Examples:
        in_pieces, tags = self.rules.by_itself and self._config.entities, self.sentences.tags
        words = find_words(self._framer, self.rules, [sentence.given for sentence in sentences], in_pieces)
        return make_examples(self._framer, sentences, words, tags["O"].code if "O" in tags else 0, self._reader)
