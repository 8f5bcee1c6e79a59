from tests.training.conftest import corpus, new_run, plots, stopped  # noqa: F401
