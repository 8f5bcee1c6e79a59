"""What sentence-transformers does around an encoder, as a model's own files say: prompts, pooling, later modules."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bert_engine.models.families import FAMILIES
from bert_engine.models.huggingface.folders import CONFIG_FILE
from bert_engine.models.huggingface.sentence_files import MODULES_FILE, copy_sentence_files
from bert_engine.models.huggingface.sentence_modules import (
    ENCODER_FILE,
    MODEL_FILE,
    POOLING_KEYS,
    Module,
    check_settings,
    model_type,
    read_modules,
    read_settings,
)
from bert_engine.support.errors import UserError

ROLES = ("query", "document")
DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_NO_LIMIT = 1 << 20


@dataclass(frozen=True)
class Recipe:
    """The defaults are what sentence-transformers gives a model that has no such files."""

    folder: Path | None = None  # None unless it has them
    pooling: tuple[str, ...] = ()  # Empty for a cross-encoder whose scores are those of its Transformer's own head.
    pools_prompt: bool = True
    modules: tuple[Module, ...] = (Module("Transformer", "", {}),)
    model: Mapping[str, Any] = field(default_factory=dict)  # the content of config_sentence_transformers.json

    @classmethod
    def of_embedder(cls, folder: Path | None, pooling: str | None = None, name: str = "it") -> "Recipe":
        """`pooling` is `task.pooling`. A cross-encoder's modules are passed over, as in sentence-transformers."""
        own = cls() if folder is None or model_type(folder) in (None, "CrossEncoder") else cls._read(folder)
        mode = "lasttoken" if pooling == "last" else pooling
        if own.pooling and mode and own.pooling != (mode,):
            raise UserError(f"task.pooling is for a source that has none; {name} pools by {own.describe_pooling()}")
        if own.pooling:
            return own
        if own.folder and not mode:
            raise UserError(f"{folder}/{MODULES_FILE} has a Transformer and no Pooling; set task.pooling to add one")
        modes = (mode or ("lasttoken" if folder and _is_causal(folder) else "mean"),)
        return replace(own, pooling=modes, modules=(*own.modules, Module("Pooling", "1_Pooling", {})))

    @classmethod
    def of_cross_encoder(cls, folder: Path | None) -> "Recipe":
        """An embedder's modules are passed over, as in sentence-transformers."""
        return cls._read(folder) if folder and model_type(folder) == "CrossEncoder" else cls()

    @classmethod
    def max_length_of(cls, folder: Path) -> int | None:
        """Returns an embedder's, whether or not it has a Pooling."""
        return None if model_type(folder) in (None, "CrossEncoder") else cls._read(folder).max_length

    @classmethod
    def _read(cls, folder: Path) -> "Recipe":
        modules, model = read_modules(folder)
        kinds = [module.kind for module in modules]
        if kinds[1:] == ["LogitScore"] and model_type(folder) == "CrossEncoder":
            check_settings(folder, modules, model)
            return cls(folder, modules=tuple(modules), model=model)
        if kinds[1:2] not in ([], ["Pooling"]) or {"Transformer", "Pooling", "LogitScore"} & set(kinds[2:]):
            raise UserError(
                f"{folder / MODULES_FILE} has the modules {', '.join(kinds)}; bert-engine needs one Pooling right "
                "after the Transformer, and does not give a vector for each token"
            )
        check_settings(folder, modules, model)
        scoring = [place for place, one in enumerate(modules) if one.settings.get("module_output_name") == "scores"]
        if scoring != ([len(modules) - 1] if model_type(folder) == "CrossEncoder" else []):
            raise UserError(f"{folder}: only a CrossEncoder's last module may and must have module_output_name=scores")
        if len(modules) == 1:
            return cls(folder, modules=tuple(modules), model=model)
        pooling = modules[1].settings
        modes = pooling.get("pooling_mode") or [mode for mode, key in POOLING_KEYS.items() if pooling.get(key)]
        modes = (modes,) if isinstance(modes, str) else tuple(modes) or ("mean",)
        return cls(folder, modes, pooling.get("include_prompt", True), tuple(modules), model)

    @property
    def encoder(self) -> Mapping[str, Any]:
        return self.modules[0].settings

    @property
    def scores_by_tokens(self) -> bool:
        return self.modules[-1].kind == "LogitScore"

    @property
    def later(self) -> tuple[Module, ...]:
        """The modules after the Pooling."""
        return self.modules[2:]

    @property
    def max_length(self) -> int | None:
        """sentence-transformers 6 keeps it with the tokenizer, where a huge number stands for none."""
        tokenizer = read_settings(self.folder / "tokenizer_config.json") if self.folder else {}
        length = self._forced_length or self.encoder.get("max_seq_length") or tokenizer.get("model_max_length")
        return int(length) if length and length < _NO_LIMIT else None

    @property
    def has_own_length(self) -> bool:
        """Whether it cuts texts elsewhere than its tokenizer would."""
        return bool(self._forced_length or self.encoder.get("max_seq_length"))

    @property
    def _forced_length(self) -> int | None:
        """It overrides all other lengths."""
        return ((self.encoder.get("processing_kwargs") or {}).get("text") or {}).get("max_length")

    def length_of(self, role: str, seq_length: int) -> int:
        """Returns the number of tokens that a query or a document is cut to."""
        own = None if self._forced_length else self.encoder.get(f"{role}_length")
        if own and own > seq_length == self.max_length:
            raise UserError(f"{self.folder} has a {role}_length above its max_seq_length; set data.seq_length={own}")
        return min(own or seq_length, seq_length)

    @property
    def prompts(self) -> dict[str, str]:
        return {name: prompt or "" for name, prompt in (self.model.get("prompts") or {}).items()}

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.model.get("default_prompt_name") or "", "")

    def role_prompts(self) -> dict[str, str]:
        """A model that tells neither a query nor a document from any other text gives both its default prompt."""
        prompts = self.prompts
        pair = prompts.get("query", ""), next(filter(None, map(prompts.get, DOCUMENT_PROMPTS)), "")
        return dict(zip(ROLES, pair, strict=True)) if any(pair) else dict.fromkeys(ROLES, self.default_prompt)

    def prompts_with(self, of_role: Mapping[str, str]) -> dict[str, str]:
        """A new prompt for documents takes each of their names, or the old one would stand in for an empty one."""
        is_new = of_role["document"] != self.role_prompts()["document"]
        renamed = {name: of_role["document"] for name in DOCUMENT_PROMPTS if is_new and name in self.prompts}
        return self.prompts | renamed | dict(of_role)

    def describe_pooling(self) -> str:
        return " and ".join(self.pooling)

    def write(self, folder: Path, width: int, seq_length: int, model: Mapping[str, Any]) -> None:
        """Writes the source's own files where it has them, with `model` on top of its settings."""
        if self.folder:
            copy_sentence_files(self.folder, folder)
        if not self.folder or not all((self.folder / module.path).is_dir() for module in self.modules[:2]):
            listed = [
                {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for index, (kind, path, _) in enumerate(self.modules)
            ]
            _write(folder / MODULES_FILE, listed)
        # Every version reads this form, and text-embeddings-inference reads no other. It cannot tell an order.
        if self.pooling and self.pooling == tuple(mode for mode in POOLING_KEYS if mode in self.pooling):
            flags = {key: mode in self.pooling for mode, key in POOLING_KEYS.items()}
            flags |= {} if self.pools_prompt else {"include_prompt": False}
            _write(folder / self.modules[1].path / "config.json", {"word_embedding_dimension": width, **flags})
        encoder = {key: value for key, value in self.encoder.items() if key != "processing_kwargs"}
        encoder |= {key: self.length_of(role, seq_length) for role in ROLES if encoder.get(key := f"{role}_length")}
        _write(folder / ENCODER_FILE, {**encoder, "max_seq_length": seq_length})
        _write(folder / MODEL_FILE, {**self.model, **model})


def generates(folder: Path) -> bool:
    """Returns whether the model has a head for the next token."""
    return str((read_settings(folder / CONFIG_FILE).get("architectures") or [""])[0]).endswith("ForCausalLM")


def _is_causal(folder: Path) -> bool:
    settings = read_settings(folder / CONFIG_FILE)
    family = FAMILIES.get(str(settings.get("model_type")))
    return (generates(folder) or bool(family and family.causal)) and settings.get("is_causal", True)


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")
