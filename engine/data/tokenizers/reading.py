"""Reads the files in which tokenizers are kept, from a folder or from the Hugging Face hub."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from engine.data.files.decoding import open_text
from engine.errors import UserError

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_Finder = Callable[[str], Path | None]


def read_tokenizer(source: str) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The tokenizer, and the settings that were saved beside it."""
    path = Path(source).expanduser()
    find: _Finder
    if path.exists():
        folder = path if path.is_dir() else path.parent
        find = partial(_in_folders, [folder, folder / "model"])  # The second is for an earlier run.
    elif _HUB_NAME.fullmatch(source) and path.suffix not in (".txt", ".json"):
        find = partial(_on_hub, source)
    else:
        raise UserError(f"the tokenizer {source} does not exist")
    try:
        main = path if path.is_file() else find("tokenizer.json") or find("vocab.txt") or find("vocab.json")
        settings = _read_json(find("special_tokens_map.json")) | _read_json(find("tokenizer_config.json"))
        if main is None:
            raise UserError(
                f"the tokenizer {source} has no tokenizer.json, vocab.txt or vocab.json; if transformers loads it, "
                "AutoTokenizer.from_pretrained(...).save_pretrained(folder) writes one"
            )
        return _read_backend(main, find, settings), settings
    except UserError:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise UserError(f"cannot read the tokenizer {source}: {error}") from None


def wordpiece(vocabulary: Mapping[str, int], settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """BERT's tokenizer over a vocabulary."""
    unknown = settings.get("unk_token") if settings.get("unk_token") in list(vocabulary) else "[UNK]"
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(dict(vocabulary), unk_token=unknown))
    backend.normalizer = tokenizers.normalizers.BertNormalizer(
        lowercase=settings["do_lower_case"],
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    return backend


def _read_backend(main: Path, find: _Finder, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    if main.name == "vocab.json" and (merges := find("merges.txt")):
        prefix_space = settings.get("add_prefix_space", False)
        byte_level = tokenizers.ByteLevelBPETokenizer(str(main), str(merges), add_prefix_space=prefix_space)
        backend = tokenizers.Tokenizer.from_str(byte_level.to_str())
        backend.post_processor = None  # Its own adds no special tokens.
        return backend
    if main.suffix == ".json":
        return tokenizers.Tokenizer.from_str(_read_text(main))
    vocabulary = {token.rstrip(): index for index, token in enumerate(_read_text(main).rstrip("\n").split("\n"))}
    cased = any(re.fullmatch(r"[A-Z][A-Za-z]*", token) for token in vocabulary)
    settings.setdefault("do_lower_case", not cased)
    backend = wordpiece(vocabulary, settings)
    if backend.model.unk_token not in vocabulary:
        raise UserError(f"{main} has no line [UNK]; a WordPiece vocabulary lists one token a line")
    added = _read_json(find("added_tokens.json"))
    backend.add_tokens(sorted(added, key=added.__getitem__))
    return backend


def _read_text(path: Path) -> str:
    with path.open("rb") as file, open_text(file) as text:
        return text.read()


def _read_json(path: Path | None) -> dict[str, Any]:
    return json.loads(_read_text(path)) if path else {}


def _in_folders(folders: list[Path], name: str) -> Path | None:
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _on_hub(repository: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # Which HTTP library's errors come depends on the version of huggingface_hub.
        absent = isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError)
        # Offline, a file that is not in the cache beside the others was never needed.
        if absent or any(
            isinstance(try_to_load_from_cache(repository, n), str) for n in ("tokenizer.json", "vocab.txt")
        ):
            return None
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"the tokenizer {repository} is no file or folder, and Hugging Face did not give it: {reason}"
        ) from None
