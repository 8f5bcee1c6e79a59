"""What sentence-transformers does around an encoder, as a model's own files say: prompts, pooling, later modules."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bert_engine.models.huggingface.pretrained import read_json
from bert_engine.models.huggingface.sentence_files import copy_sentence_files
from bert_engine.support.errors import UserError

_MODULES, _ENCODER, _MODEL = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
# In the order in which several are joined.
POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_NO_LIMIT = 1 << 20


class Module(NamedTuple):
    kind: str  # the name of its class
    path: str
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Recipe:
    """The defaults are what sentence-transformers gives a model that has no such files."""

    folder: Path | None = None
    pooling: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    later: tuple[Module, ...] = ()  # Dense and Normalize
    encoder: Mapping[str, Any] = field(default_factory=dict)  # the content of sentence_bert_config.json
    model: Mapping[str, Any] = field(default_factory=dict)  # and of config_sentence_transformers.json

    @classmethod
    def read(cls, folder: Path | None) -> "Recipe":
        if folder is None or not has_recipe(folder):
            return cls()
        modules = _modules(folder)
        kinds = [module.kind for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
            raise UserError(
                f"{folder / _MODULES} has the modules {', '.join(kinds)}; embed computes a Transformer and a Pooling, "
                "with any Dense and Normalize after them"
            )
        pooling = modules[1].settings
        modes = pooling.get("pooling_mode") or [mode for mode, key in POOLING_KEYS.items() if pooling.get(key)]
        modes = (modes,) if isinstance(modes, str) else tuple(modes) or ("mean",)
        if unknown := set(modes) - set(POOLING_KEYS):
            raise UserError(f"{folder / modules[1].path} pools by {min(unknown)}; embed has {', '.join(POOLING_KEYS)}")
        encoder = _settings(min(folder.glob("sentence_*_config.json"), default=folder / _ENCODER))
        pools_prompt = pooling.get("include_prompt", True)
        return cls(folder, modes, pools_prompt, tuple(modules[2:]), encoder, _settings(folder / _MODEL))

    @property
    def max_length(self) -> int | None:
        """sentence-transformers 6 keeps it with the tokenizer, where a huge number stands for none."""
        tokenizer = _settings(self.folder / "tokenizer_config.json") if self.folder else {}
        length = self.encoder.get("max_seq_length") or tokenizer.get("model_max_length")
        return int(length) if length and length < _NO_LIMIT else None

    @property
    def prompts(self) -> dict[str, str]:
        return {name: prompt or "" for name, prompt in (self.model.get("prompts") or {}).items()}

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.model.get("default_prompt_name") or "", "")

    def pair_prompts(self) -> tuple[str, str]:
        """Of a query and of a document. A model that tells neither from any other text gives both its default."""
        prompts = self.prompts
        pair = prompts.get("query", ""), next(filter(None, map(prompts.get, _DOCUMENT_PROMPTS)), "")
        return pair if any(pair) else (self.default_prompt, self.default_prompt)

    def write(self, folder: Path, width: int, max_length: int, prompts: Mapping[str, str]) -> None:
        """The source's own files where it has them. New ones are in the form that every version reads."""
        if self.folder:
            copy_sentence_files(self.folder, folder)
        else:
            paths = {"Transformer": "", "Pooling": "1_Pooling"}
            modules = [
                {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for index, (kind, path) in enumerate(paths.items())
            ]
            _write(folder / _MODULES, modules)
            _write(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, POOLING_KEYS["mean"]: True})
        _write(folder / _ENCODER, {**self.encoder, "max_seq_length": max_length})
        _write(folder / _MODEL, {**self.model, "prompts": self.prompts | dict(prompts), "similarity_fn_name": "cosine"})


def has_recipe(folder: Path) -> bool:
    """A cross-encoder may list its modules too, and has no pooling among them."""
    return (folder / _MODULES).is_file() and any(module.kind.endswith("Pooling") for module in _modules(folder))


def _modules(folder: Path) -> list[Module]:
    try:
        listed = [(one["type"].rpartition(".")[2], Path(one["path"])) for one in read_json(folder / _MODULES)]
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{folder / _MODULES} must list each module with its type and its path") from None
    if any(len(path.parts) > 1 or path.name == ".." or path.is_absolute() for _, path in listed):
        raise UserError(f"{folder / _MODULES} must name folders that lie beside it")
    return [Module(kind, path.name, _settings(folder / path / "config.json")) for kind, path in listed]


def _settings(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")
