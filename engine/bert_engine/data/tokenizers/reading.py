"""Hands a tokenizer's files to transformers, with a class to read them by where they name none."""

import re
import weakref
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers.normalizers import BertNormalizer

from bert_engine.data.files import File
from bert_engine.data.tokenizers.special import USUAL_NAMES
from bert_engine.support.errors import UserError

_CLASS_OF_FILE = {"tokenizer.json": "TokenizersBackend", "vocab.txt": "BertTokenizer", "vocab.json": "RobertaTokenizer"}
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
_TEXT_FILES = (*_CLASS_OF_FILE, *_SETTINGS)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _CLASS_OF_FILE) or any(folder.glob("*.model"))


def read_tokenizer(source: str) -> Any:
    path = Path(source).expanduser()
    try:
        if path.is_file():
            main = path.name if path.name in _CLASS_OF_FILE else "tokenizer.json" if path.suffix == ".json" else None
            return _from_files({name: path.parent / name for name in _SETTINGS} | {main or "vocab.txt": path})
        if path.is_dir():
            folder = path / "model" if has_tokenizer(path / "model") and not has_tokenizer(path) else path  # of a run
            return _from_files({file.name: file for file in folder.iterdir()})
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) or path.suffix in (".txt", ".json"):
            raise UserError("it does not exist")
        return _from_hub(source)
    except Exception as error:  # The tokenizers library raises nothing narrower; an ImportError names the package.
        raise UserError(f"cannot read the tokenizer {source}: {' '.join(str(error).split()):.700}") from None


def read_as_it_is(source: str | Path) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens) + 1:  # A model's class, which found none of its files.
        raise ValueError("it has no vocabulary")
    return tokenizer


def _from_hub(name: str) -> Any:
    from transformers.utils import cached_file

    try:
        return read_as_it_is(name)
    except (OSError, ValueError) as error:
        options = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        found = {file: path for file in _TEXT_FILES if (path := cached_file(name, file, **options))}
        if not found:
            raise UserError(f"it is no file or folder, and Hugging Face did not give it: {error}") from None
        return _from_files({file: Path(path) for file, path in found.items()})


def _from_files(files: dict[str, Path]) -> Any:
    """Through a folder that has them under their usual names and in UTF-8, which is all that transformers reads."""
    staged = TemporaryDirectory()
    folder = Path(staged.name)
    files = {name: path for name, path in files.items() if path.is_file()}
    bare = files.keys() & {*_CLASS_OF_FILE, "tokenizer_config.json"} == {"vocab.txt"}
    for name, path in files.items():
        if name in _TEXT_FILES:
            with File(path).text() as text:  # Blank lines at the end of a vocab.txt would be tokens.
                (folder / name).write_text(text.read().rstrip(" \n" if bare else ""), encoding="utf-8")
        else:
            (folder / name).symlink_to(path.absolute())
    try:
        tokenizer = read_as_it_is(folder)
        if bare and type(tokenizer).__name__ == "BertTokenizer":  # A config.json chose it, and with it lower case.
            tokenizer = type(tokenizer).from_pretrained(folder, **_guesses(folder / "vocab.txt", {}))
    except ValueError as error:
        tokenizer = _without_auto(folder, error)
    weakref.finalize(tokenizer, staged.cleanup)  # Some copy their files when they are saved.
    return tokenizer


def _without_auto(folder: Path, refusal: ValueError) -> Any:
    import transformers

    settings = transformers.models.auto.tokenization_auto.get_tokenizer_config(folder)
    present = [name for name in _CLASS_OF_FILE if (folder / name).exists()]
    if not present or ("auto_map" in settings and "tokenizer.json" not in present):
        raise UserError(f"it has no tokenizer.json, nor other files that transformers reads: {refusal}")
    main = present[0]
    named = getattr(transformers, settings.get("tokenizer_class") or "", None)
    if named and named is not transformers.TokenizersBackend:  # It was passed over for that of the model.
        return named.from_pretrained(folder)
    tokenizer = getattr(transformers, _CLASS_OF_FILE[main]).from_pretrained(folder, **_guesses(folder / main, settings))
    tokenizer.init_kwargs.pop("auto_map", None)
    return tokenizer


def _guesses(main: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """No capital and no mark that a vocabulary has is taken out of the text."""
    guesses = {
        key: value["content"] for key, value in settings.items() if key.endswith("_token") and type(value) is dict
    }
    if main.name != "vocab.txt":
        return guesses
    tokens = main.read_text(encoding="utf-8").split()
    for role, (bert, *others) in USUAL_NAMES.items():
        if f"{role}_token" not in settings and bert not in tokens:
            guesses |= {f"{role}_token": token for token in reversed(others) if token in tokens}
    if "[UNK]" not in tokens and "unk_token" not in settings | guesses:
        raise UserError("it has no line [UNK]; a WordPiece vocabulary lists one token a line")
    if "do_lower_case" not in settings:
        words = " ".join(token for token in tokens if not re.fullmatch(r"\[.+\]|<.+>", token))
        marked = BertNormalizer(False, False, strip_accents=True, lowercase=False).normalize_str(words) != words
        guesses["do_lower_case"] = words == words.lower()
        guesses["strip_accents"] = settings.get("strip_accents", False if marked else None)
    return guesses
