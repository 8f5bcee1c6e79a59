from tests.tasks.conftest import bert, model_of  # noqa: F401
