from unittest.mock import Mock

import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from bert_engine.support.errors import UserError
from bert_engine.support.hub import download


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (GatedRepoError("401", response=Mock(headers={})), "is gated.*log in"),
        (RepositoryNotFoundError("401", response=Mock(headers={})), "if it is private, log in"),
        (ConnectionError("no route\nand more"), "hub gave: no route$"),
    ],
)
def test_a_refused_download_names_its_cause(monkeypatch, error, message):
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))
    with pytest.raises(UserError, match=message):
        download("someone/model", ["*.json"])
