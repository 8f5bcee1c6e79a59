from tests.tasks.conftest import _no_plot, bert, model_of, new_run  # noqa: F401
from tests.tasks.search.conftest import embedder, reranker  # noqa: F401
