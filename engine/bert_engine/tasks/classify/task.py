"""Classification as a run's task."""

from bert_engine.tasks.classify.config import Config
from bert_engine.tasks.classify.problem import Classify
from bert_engine.training.datasets.examples import FineTuning


class ClassifyTask(FineTuning[Config]):
    problem_class = Classify


TASK = ClassifyTask
