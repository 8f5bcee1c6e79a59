"""Another tagger labels the texts or the words of the training data, once."""

from collections.abc import Iterator, Sequence
from typing import Any

from bert_engine.data.examples.chunks import chunked
from bert_engine.data.files import Part
from bert_engine.tasks.answers import as_dicts
from bert_engine.tasks.base import Task
from bert_engine.tasks.tag.sentences import Sentence, Sentences


def taught_sentences(student: Task[Any], name: str, parts: Sequence[Part], sentences: Sentences) -> Iterator[Sentence]:
    """The teacher's entities are spans of characters, so the two models need not share a tokenizer."""
    teacher = student.load_other("task.teacher", name, {"task.name": "tag"})
    student.report(f"{name} labels the texts of data.train; any tags that they have are not used")
    for part in parts:
        for chunk in chunked(_rows(student, part)):
            examples = teacher.task.prepare(chunk)
            answers = as_dicts(teacher.task.answers(chunk, examples, teacher.outputs(examples).cpu()))
            for (given, place), answer in zip(chunk, answers, strict=True):
                if isinstance(given, str):
                    spans = [(one["start"], one["end"], one["label"]) for one in answer["entities"]]
                    yield Sentence(given if given.strip() else "", sentences.span_codes(spans, place), place)
                else:
                    yield Sentence(given, [sentences.code(tag, place) for tag in answer["tags"]], place)


def _rows(student: Task[Any], part: Part) -> Iterator[tuple[Any, str]]:
    return ((row[0], f"{part.name}, row {number}") for number, row in enumerate(student.rows_to_predict(part), 1))
