import pytest

from tests.tasks.conftest import _no_plot, bert, model_of, new_run  # noqa: F401
from tests.tasks.search.conftest import embedder, reranker  # noqa: F401
from tests.tasks.toys import TOPICS


@pytest.fixture
def classifier(model_of):  # noqa: F811
    return model_of("Bert", "ForSequenceClassification", tuple(TOPICS))


@pytest.fixture
def small_chunks(monkeypatch):
    """So that a few rows take the threads."""
    monkeypatch.setattr("bert_engine.inference.pipeline._CHUNK", {"cpu": (4, 1000), "cuda": (4, 1000)})
    monkeypatch.setattr("bert_engine.inference.pipeline._ROWS_AT_ONCE", 2)
