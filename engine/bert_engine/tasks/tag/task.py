"""Tagging as a run's task."""

from bert_engine.tasks.tag.config import Config
from bert_engine.tasks.tag.problem import Tagging
from bert_engine.training.datasets.examples import FineTuning


class TagTask(FineTuning[Config]):
    problem_class = Tagging


TASK = TagTask
