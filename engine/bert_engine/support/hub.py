"""Downloads files from the Hugging Face hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from bert_engine.support.errors import UserError, first_line

# What to download for any tokenizer of transformers. BERTweet has a bpe.codes, and chat templates are .jinja files.
TOKENIZER_FILES = ("*.json", "*.txt", "*.model", "*.codes", "*.spm", "*.tokenizer", "*.jinja")


def is_hub_name(name: str | Path) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(name)))


def download(name: str, patterns: Sequence[str], ignored: Sequence[str] = ()) -> Path:
    """Returns the folder in the hub's cache that has the repository's files that match `patterns`."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=list(ignored)))
    except GatedRepoError:
        raise UserError(
            f"{name} is gated: ask for access at https://huggingface.co/{name}, and log in with `hf auth login`"
        ) from None
    except RepositoryNotFoundError:
        raise UserError(
            f"{name} is no folder here, and the Hugging Face hub has no public model of that name; "
            "if it is private, log in with `hf auth login`"
        ) from None
    except Exception as error:  # The client raises its own errors, and those of whichever HTTP library it uses.
        raise UserError(f"{name} is no folder here, and the Hugging Face hub gave: {first_line(error)}") from None
