import pytest

from tests.tasks.search.toys import with_recipe


@pytest.fixture(scope="session")
def embedder(bert, tmp_path_factory):
    return with_recipe(bert, tmp_path_factory.mktemp("embedder"), prompts={"query": "query: ", "document": "passage: "})


@pytest.fixture(scope="session")
def reranker(model_of):
    return model_of("Bert", "ForSequenceClassification", ("LABEL_0",))
