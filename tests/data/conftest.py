import pytest

from bert_engine.data.config import DataConfig
from bert_engine.data.corpus import prepare_corpus
from tests.data.samples import TRAINERS


@pytest.fixture(scope="session")
def tokenizer_files(tmp_path_factory):
    """The tokenizer.json of a small tokenizer of each family."""
    files = {family: tmp_path_factory.mktemp(family) / "tokenizer.json" for family in TRAINERS}
    for family, path in files.items():
        TRAINERS[family]().save(str(path))
    return files


@pytest.fixture(params=TRAINERS)
def any_tokenizer(request, tokenizer_files):
    return str(tokenizer_files[request.param])


@pytest.fixture
def prepare(tmp_path, tokenizer_files):
    """Prepares a corpus, by default with the byte-level tokenizer, which shows every stray blank."""
    valid = tmp_path / "validation.txt"
    valid.write_text("Nothing but this is for validation.")

    def prepare(train, resuming=None, report=None, **settings):
        settings = {"valid": valid, "tokenizer": str(tokenizer_files["byte_level"])} | settings
        return prepare_corpus(DataConfig(train=train, **settings), tmp_path / "run", resuming=resuming, report=report)

    return prepare
