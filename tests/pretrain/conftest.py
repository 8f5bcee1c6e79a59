import pytest

from engine.training.metrics import Metrics
from tests.pretrain.runs import Run, write_corpus


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture
def new_run(corpus, tmp_path):
    def make(name="run", **settings):
        return Run(corpus, tmp_path / name, settings)

    return make


@pytest.fixture(autouse=True)
def _no_plot(request, monkeypatch):
    """Drawing takes longer than a whole run of this size."""
    if "plots" not in request.fixturenames:
        monkeypatch.setattr(Metrics, "plot", lambda self: None)


@pytest.fixture
def plots():
    """A test that asks for it gets its loss.png."""
