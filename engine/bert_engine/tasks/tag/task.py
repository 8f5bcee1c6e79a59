"""Tagging as a run's task."""

from bert_engine.tasks.finetuning.task import FineTuning
from bert_engine.tasks.tag.config import Config
from bert_engine.tasks.tag.problem import Tagging


class TagTask(FineTuning[Config]):
    problem_class = Tagging


TASK = TagTask
