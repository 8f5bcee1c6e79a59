"""Tagging as a run's task."""

from engine.tasks.finetuning.task import FineTuning
from engine.tasks.tag.config import Config
from engine.tasks.tag.problem import Tagging


class TagTask(FineTuning[Config]):
    problem_class = Tagging


TASK = TagTask
