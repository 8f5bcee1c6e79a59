"""One tagged set gives the same words and tags in every form."""

import csv
import io
import json
import random

import pytest

from bert_engine.data.config import ReadingConfig
from bert_engine.data.examples.labels import Labeller, Labels
from bert_engine.data.examples.reading import Reader
from bert_engine.data.files import File
from bert_engine.tasks.tag.sentences import Sentences, to_predict

ODD = [
    "#",
    "#go",
    '"',
    "'",
    ",",
    ";",
    "1",
    "2",
    "O",
    "I",
    "B-12",
    "NA",
    "_",
    "-",
    "[",
    "]",
    "=",
    "text",
    "word",
    "é",
    "a:b",
]


def lines(line, above="", header=""):
    def make(sentences):
        blocks = ("".join(line.format(n, *pair) + "\n" for n, pair in enumerate(one, 1)) for one in sentences)
        return header + "\n".join(above + block for block in blocks)

    return make


def table(header, rows_of, **dialect):
    def make(sentences):
        rows = [row for number, one in enumerate(sentences) for row in rows_of(number, one)]
        csv.writer(text := io.StringIO(), **dialect).writerows([header, *rows])
        return text.getvalue()

    return make


def sides(sentence):
    return [list(side) for side in zip(*sentence, strict=True)]


FORMS = {
    "plain.conll": lines("{1} {2}"),
    "tabs.txt": lines("{1}\t{2}"),
    "tabs.tsv": lines("{1}\t{2}"),
    "header.tsv": lines("{1}\t{2}", header="token\tlabel\n"),
    "header.txt": lines("{1}\t{2}", header="word\ttag\n"),
    "eng.train": lines("{1} NN I-NP {2}", header="-DOCSTART- -X- -X- O\n\n"),
    "first.bio": lines("{2}\t{1}"),
    "numbered.tsv": lines("{0}\t{1}\t{2}\tO", "#\tsome source\t[2020]\n"),
    "universal.iob2": lines("{0}\t{1}\t{2}\t-\tann", "# sent_id = 1\n# text = a b\n"),
    "plus.conllu": lines("{0}\t{1}\t_\t{2}", header="# global.columns = ID FORM LEMMA NE\n"),
    "fillers.conll": lines("{1} _ _ {2}", "# id 12ab\tdomain=en\n"),
    "languages.txt": lines("de:{1}\t{2}"),
    "lists.jsonl": lambda some: "".join(
        json.dumps(dict(zip(("words", "ner"), sides(one), strict=True))) + "\n" for one in some
    ),
    "lists.csv": table(["tokens", "ner_tags"], lambda _, one: [sides(one)]),
    "lists.tsv": table(["tokens", "tags"], lambda _, one: [map(json.dumps, sides(one))], delimiter="\t"),
    "spaces.csv": table(["text", "labels"], lambda _, one: [map(" ".join, sides(one))]),
    "ids.csv": table(["sentence_id", "word", "tag"], lambda number, one: [(number, *pair) for pair in one]),
    "ids.tsv": table(
        ["Sentence #", "Word", "Tag"],
        lambda number, one: [("" if at else number, *pair) for at, pair in enumerate(one)],
        delimiter="\t",
    ),
    "gaps.csv": table(["word", "tag"], lambda _, one: [*one, ()]),
    "gaps-semicolons.csv": table(["word", "tag"], lambda _, one: [*one, ("", "")], delimiter=";"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_words_and_tags_that_were_written(tmp_path, name):
    for seed in range(60):
        draw, path, data = random.Random(seed), tmp_path / name, ReadingConfig()
        words, tags = ["ba", "be", "Bi"] * 2 + draw.sample(ODD, 4), ["O", "O", "O", "B-PER", "I-PER"]
        written = [
            [(draw.choice(words), draw.choice(tags)) for _ in range(draw.randint(1, 6))]
            for _ in range(draw.choice([5, 30]))
        ]
        written.append([("Ann", "B-PER"), ("sings", "O")])
        path.write_text(FORMS[name](written), encoding="utf-8", newline="")
        reader = Sentences(Reader(data, print, trains=True), Labeller(None, Labels((), ""), True, print), entities=True)
        found = list(reader.read([File(path)]))
        assert [
            list(zip(one.given, (list(reader.tags)[c] for c in one.codes), strict=True)) for one in found
        ] == written, seed
        if "gaps" not in name and "spaces" not in name:
            assert [row[0] for row in to_predict(File(path), data, (), False)] == [sides(one)[0] for one in written], (
                seed
            )
