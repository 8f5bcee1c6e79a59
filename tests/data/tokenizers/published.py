"""Tokenizers from the Hugging Face hub."""

import functools

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

BERT, MODERNBERT, XLM_R = "google-bert/bert-base-uncased", "answerdotai/ModernBERT-base", "FacebookAI/xlm-roberta-base"


@functools.cache
def reachable(name):
    """Skips the test if the hub does not serve this model. No code of ours runs here, so none of its errors skips."""
    try:
        hf_hub_download(name, "config.json")
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(str(error))
    return name
