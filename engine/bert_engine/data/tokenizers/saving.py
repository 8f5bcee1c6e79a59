"""Writes a tokenizer of transformers, so that `AutoTokenizer` reads the same one back."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bert_engine.data.tokenizers.backend import backend_of, lift_limits, steps_digest
from bert_engine.support.errors import UserError

_PLAIN_CLASS = "PreTrainedTokenizerFast"  # It takes tokenizer.json as it is, in transformers 4 and 5.


def save_tokenizer(tokenizer: Any, folder: Path, reads_back: Callable[[], bool]) -> list[Path]:
    """Returns the files that it wrote. `reads_back` says whether the folder now gives the same tokenizer."""
    originals = {} if tokenizer.is_fast else _vocabulary_files(tokenizer)
    if tokenizer.is_fast:
        lift_limits(tokenizer.backend_tokenizer)
    try:
        written = tokenizer.save_pretrained(folder)
    except Exception as error:  # The Rust part reports a full disk as a bare Exception.
        raise error if isinstance(error, OSError) else OSError(str(error)) from None
    for name, content in originals.items():  # BERTweet's class writes a bpe.codes that it then misreads.
        (folder / name).write_bytes(content)
    if type(tokenizer).__name__ == "TokenizersBackend" or not reads_back():
        _pin(tokenizer, folder)
        if not tokenizer.is_fast and not reads_back():
            raise UserError(f"transformers cannot save a {type(tokenizer).__name__} so that it gives the same ids")
    return [Path(file) for file in written if Path(file).is_file()]


def update_settings(folder: Path, changes: dict[str, Any]) -> None:
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")


def _vocabulary_files(tokenizer: Any) -> dict[str, bytes]:
    paths = {name: getattr(tokenizer, key, None) for key, name in tokenizer.vocab_files_names.items()}
    return {
        name: Path(path).read_bytes() for name, path in paths.items() if isinstance(path, str) and Path(path).is_file()
    }


def _pin(tokenizer: Any, folder: Path) -> None:
    """transformers rebuilds a tokenizer by the rules of its class, or of its model's. This forbids other rules."""
    name = type(tokenizer).__name__
    if steps_digest(backend := backend_of(tokenizer)):
        typed = ["token_type_ids"] * any(backend.encode("a", "b").type_ids)
        inputs = tokenizer.init_kwargs.get("model_input_names", ["input_ids", *typed, "attention_mask"])
        update_settings(folder, {"tokenizer_class": _PLAIN_CLASS, "model_input_names": inputs})
    else:  # Beside a ModernBERT, only an auto_map makes it heed the class. It needs no trust for one of its own.
        update_settings(folder, {"auto_map": {"AutoTokenizer": [f"tokenization.{name}", None]}})
        # A subclass: trust marks a class as custom code, and transformers can then no longer save one of its own.
        code = f"import transformers\n\n\nclass {name}(transformers.{name}):\n    pass\n"
        (folder / "tokenization.py").write_text(code)
