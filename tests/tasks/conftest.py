import functools

import pytest

from tests.tasks.search.toys import with_negatives
from tests.tasks.toys import Run, labelled, paired, save_model, tagged, write
from tests.training.conftest import _no_plot  # noqa: F401


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny model, which tests leave as it is."""
    return functools.cache(
        lambda *arguments, **fields: save_model(tmp_path_factory.mktemp("model"), *arguments, **fields)
    )


@pytest.fixture(scope="session")
def bert(model_of):
    return model_of("Bert")


@pytest.fixture
def new_run(bert, tmp_path):
    def make(task, rows=None, name="run", model=bert, suffix=".jsonl", **settings):
        rows = rows or {"classify": labelled, "tag": tagged, "embed": paired, "rerank": with_negatives}[task](90)
        return Run(task, model, write(tmp_path / f"{name}-train{suffix}", rows), tmp_path / name, settings)

    return make
