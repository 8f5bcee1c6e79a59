"""Classification as a run's task."""

from engine.tasks.classify.config import Config
from engine.tasks.classify.problem import Classify
from engine.tasks.finetuning.task import FineTuning


class ClassifyTask(FineTuning[Config]):
    problem_class = Classify


TASK = ClassifyTask
