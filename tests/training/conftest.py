import pytest

from bert_engine.training.logging.plot import Plot
from tests.training.runs import Run, stop, write_corpus


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture
def new_run(corpus, tmp_path):
    def make(name="run", **settings):
        return Run(corpus, tmp_path / name, settings)

    return make


@pytest.fixture
def stopped(new_run, monkeypatch):
    """With checkpoints of steps 2 and 3."""
    return stop(new_run(), monkeypatch, micro_batch=4)


@pytest.fixture(autouse=True)
def _no_plot(request, monkeypatch):
    """Drawing takes longer than a whole run of this size."""
    if "plots" not in request.fixturenames:
        monkeypatch.setattr(Plot, "draw", lambda self: None)


@pytest.fixture
def plots():
    """A test that asks for it gets its loss.png."""
