from tests.data.conftest import tokenizer_files  # noqa: F401
