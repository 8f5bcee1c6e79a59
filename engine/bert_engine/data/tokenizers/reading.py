"""Finds a tokenizer's files, and has transformers read them."""

import json
import re
import weakref
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers.normalizers import BertNormalizer

from bert_engine.data.files import File
from bert_engine.data.tokenizers.special import USUAL_NAMES
from bert_engine.support.errors import UserError
from bert_engine.support.hub import TOKENIZER_FILES, download, is_hub_name
from bert_engine.support.run_layout import RunLayout

_CLASS_OF_FILE = {"tokenizer.json": "TokenizersBackend", "vocab.txt": "BertTokenizer", "vocab.json": "RobertaTokenizer"}
_SETTINGS = "tokenizer_config.json"
_COMPANIONS = (_SETTINGS, "special_tokens_map.json", "added_tokens.json", "merges.txt", "bpe.codes")


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in (*_CLASS_OF_FILE, "*.model", "*.tokenizer"))


def find_tokenizer(source: str | Path) -> Path:
    """Returns the file or the folder to read, which for a name on the Hugging Face hub is downloaded."""
    path = Path(source).expanduser()
    if path.exists():
        model = RunLayout(path).model
        return model if path.is_dir() and not has_tokenizer(path) and has_tokenizer(model) else path
    if not is_hub_name(source) or path.suffix in (".txt", ".json"):
        raise UserError(f"cannot read the tokenizer {source}: it does not exist")
    return download(str(source), TOKENIZER_FILES, ignored=["*/*"])


def read_tokenizer(path: Path, name: str) -> Any:
    """Returns transformers' tokenizer of a folder, or of one vocabulary file."""
    try:
        return _read_folder(path) if path.is_dir() else _read_vocabulary(path)
    except Exception as error:  # The tokenizers library raises nothing narrower; an ImportError names the package.
        raise UserError(f"cannot read the tokenizer {name}: {' '.join(str(error).split()):.700}") from None


def auto_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _read_folder(folder: Path) -> Any:
    present = [name for name in (*_CLASS_OF_FILE, _SETTINGS) if (folder / name).is_file()]
    try:
        tokenizer = auto_tokenizer(folder)
        if tokenizer.vocab_size <= len(tokenizer.all_special_tokens) + 1:  # The model's class found none of its files.
            raise ValueError("it has no vocabulary")
    except ValueError as error:  # Nothing names a class that reads these files.
        if isinstance(error, json.JSONDecodeError):
            raise
        if present in ([], [_SETTINGS]) or ("custom code" in str(error) and "tokenizer.json" not in present):
            raise UserError(f"it has no tokenizer.json, nor other files that transformers reads: {error}") from None
        return _read_vocabulary(folder / present[0])
    lacks_its_case = present == ["vocab.txt"] and type(tokenizer).__name__ == "BertTokenizer"
    return _read_vocabulary(folder / "vocab.txt") if lacks_its_case else tokenizer


def _read_vocabulary(path: Path) -> Any:
    """Reads a copy of the file and its companions, in a folder whose settings name a class."""
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    main = path.name if path.name in _CLASS_OF_FILE else "tokenizer.json" if path.suffix == ".json" else "vocab.txt"
    files = {name: path.parent / name for name in _COMPANIONS} | {main: path}
    texts = {name: _read_text(file) for name, file in files.items() if file.is_file()}
    if main == "vocab.txt" and _SETTINGS not in texts:
        texts[main] = texts[main].rstrip(" \n")  # Blank lines at its end would be tokens.
    settings = json.loads(texts.get(_SETTINGS, "{}"))
    if main == "tokenizer.json" and settings.pop("auto_map", None):  # The file stands in for remote code.
        settings.pop("tokenizer_class", None)
    if settings.get("tokenizer_class") in (None, "TokenizersBackend", "PreTrainedTokenizerFast"):
        settings |= {"tokenizer_class": _CLASS_OF_FILE[main]}
        settings |= _wordpiece_settings(texts[main].split(), settings) if main == "vocab.txt" else {}
    if tokenizer_class_from_name(settings["tokenizer_class"]) is None and main != "tokenizer.json":
        raise UserError(f"its class {settings['tokenizer_class']} is not in transformers, and it has no tokenizer.json")
    copy = TemporaryDirectory()
    for name, text in (texts | {_SETTINGS: json.dumps(settings)}).items():
        Path(copy.name, name).write_text(text, encoding="utf-8")
    tokenizer = auto_tokenizer(Path(copy.name))
    weakref.finalize(tokenizer, copy.cleanup)  # Some copy their files when they are saved.
    return tokenizer


def _read_text(path: Path) -> str:
    with File(path).text() as text:
        return text.read()


def _wordpiece_settings(tokens: list[str], given: dict[str, Any]) -> dict[str, Any]:
    """transformers' defaults would take capitals and marks out of the text, even where the vocabulary has them."""
    settings: dict[str, Any] = {}
    for role, (bert, *others) in USUAL_NAMES.items():
        if f"{role}_token" not in given and bert not in tokens:
            settings |= {f"{role}_token": token for token in reversed(others) if token in tokens}
    if "[UNK]" not in tokens and "unk_token" not in given | settings:
        raise UserError("it has no line [UNK]; a WordPiece vocabulary lists one token a line")
    if "do_lower_case" not in given:
        words = " ".join(token for token in tokens if not re.fullmatch(r"\[.+\]|<.+>", token))
        marked = BertNormalizer(False, False, strip_accents=True, lowercase=False).normalize_str(words) != words
        settings["do_lower_case"] = words == words.lower()
        settings["strip_accents"] = given.get("strip_accents", False if marked else None)
    return settings
