"""Reads the modules and settings of a sentence-transformers model, and refuses by name any that is not listed here."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bert_engine.models.huggingface.folders import read_json
from bert_engine.models.huggingface.sentence_files import MODULES_FILE
from bert_engine.support.errors import UserError

ENCODER_FILE, MODEL_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
# In the order in which several are joined.
POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}

Check = Callable[[Any], bool]  # whether we compute a setting that has this value


def _any(_: Any) -> bool:
    return True


def _one_of(*values: Any) -> Check:
    return lambda value: value in values


def _is_size(value: Any) -> bool:
    return value is None or (isinstance(value, int) and value > 0)


def _only(known: Mapping[str, Check]) -> Check:
    return lambda value: not value or (isinstance(value, dict) and _first_unknown(value, known) is None)


def _are_prompts(value: Any) -> bool:
    return not value or (isinstance(value, dict) and all(isinstance(one, str | None) for one in value.values()))


def _are_modes(value: Any) -> bool:
    return all(mode in tuple(POOLING_KEYS) for mode in (value if isinstance(value, list) else [value or "mean"]))


_TOKENIZING = _only({"max_length": _is_size, "truncation": _one_of(True, "longest_first"), "padding": _any})
_CALL = {"method": _one_of("forward"), "method_output_name": _one_of("last_hidden_state", "logits")}
_FORWARD = _only(_CALL)
_LOADING = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")
_POOLED = _one_of(None, "sentence_embedding")
_MODULES: Mapping[str, Mapping[str, Check]] = {
    "Transformer": {
        **dict.fromkeys(("max_seq_length", "query_length", "document_length"), _is_size),
        **dict.fromkeys(("do_lower_case", "unpad_inputs"), _any),
        **dict.fromkeys(("query_expansion", "tokenizer_name_or_path"), _one_of(None)),
        **dict.fromkeys(_LOADING, _only({"trust_remote_code": _any})),
        "transformer_task": _one_of("feature-extraction", "sequence-classification"),
        "modality_config": _only({"text": _FORWARD}),
        "module_output_name": _one_of("token_embeddings", "scores"),
        "processing_kwargs": _only({"text": _TOKENIZING}),
    },
    "Pooling": {
        **dict.fromkeys(("word_embedding_dimension", "embedding_dimension", "include_prompt"), _any),
        **dict.fromkeys(POOLING_KEYS.values(), _any),
        "pooling_mode": _are_modes,
    },
    "Dense": {
        **dict.fromkeys(("in_features", "out_features"), _is_size),
        **dict.fromkeys(("bias", "activation_function"), _any),
        "use_residual": _one_of(False),
        "module_input_name": _POOLED,
        "module_output_name": _one_of(None, "sentence_embedding", "scores"),
    },
    "Normalize": dict.fromkeys(("module_input_name", "module_output_name"), _POOLED),
    "LayerNorm": {"dimension": _is_size},
    "LogitScore": {
        "true_token_id": lambda value: isinstance(value, int),
        "false_token_id": lambda value: isinstance(value, int | None),
        "module_input_name": _one_of("causal_logits"),
    },
}
_BEFORE_LOGIT_SCORE: Mapping[str, Check] = {
    **_MODULES["Transformer"],
    "transformer_task": _one_of("text-generation"),
    "modality_config": _only({"text": _FORWARD, "message": _only({**_CALL, "format": _one_of("flat")})}),
    "module_output_name": _one_of("causal_logits"),
}
_MODEL: Mapping[str, Check] = {
    **dict.fromkeys(("__version__", "requirements", "default_prompt_name"), _any),
    **dict.fromkeys(("activation_fn", "keep_in_fp32_modules"), _any),
    "model_type": _one_of("SentenceTransformer", "CrossEncoder"),
    "prompts": _are_prompts,
    "similarity_fn_name": _one_of(None, *SIMILARITIES),
    "truncate_dim": _is_size,
}


class Module(NamedTuple):
    kind: str  # the name of its class
    path: str
    settings: Mapping[str, Any]


def model_type(folder: Path | None) -> str | None:
    """Returns the class that saved the model in `folder`, or None where it lists no modules."""
    if folder is None or not (folder / MODULES_FILE).is_file():
        return None
    return str(read_settings(folder / MODEL_FILE).get("model_type", "SentenceTransformer"))


def read_modules(folder: Path) -> tuple[list[Module], dict[str, Any]]:
    """Returns the modules, of which the first is the Transformer, and the settings of the whole model."""
    file, modules = folder / MODULES_FILE, []
    try:
        listed = [(one["type"].split("."), Path(one["path"])) for one in read_json(file)]
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{file} must list each module with its type and its path") from None
    for names, _ in listed:
        if names[0] != "sentence_transformers" or names[-1] not in _MODULES:
            raise UserError(
                f"{file} has the module {'.'.join(names):.200}, which bert-engine lacks; it computes "
                f"sentence-transformers' {', '.join(_MODULES)}"
            )
    for (*_, kind), path in listed:
        if len(path.parts) > 1 or path.name == ".." or path.is_absolute():
            raise UserError(f"{file} must name folders that lie beside it")
        config = _encoder_file(folder) if kind == "Transformer" else folder / path / "config.json"
        modules.append(Module(kind, path.name, read_settings(config)))
    if not modules or modules[0][:2] != ("Transformer", ""):
        raise UserError(f"{file} must begin with a Transformer whose files lie beside it")
    return modules, read_settings(folder / MODEL_FILE)


def check_settings(folder: Path, modules: list[Module], model: Mapping[str, Any]) -> None:
    kinds = {**_MODULES, "Transformer": _BEFORE_LOGIT_SCORE} if modules[-1].kind == "LogitScore" else _MODULES
    owners = [(f"its {module.kind}", module.settings, kinds[module.kind]) for module in modules]
    for owner, settings, known in [*owners, (MODEL_FILE, model, _MODEL)]:
        if (key := _first_unknown(settings, known)) is not None:
            raise UserError(
                f"{folder}: {owner} has the setting {key:.80}={settings[key]!r:.200}, which bert-engine does not "
                "compute; use this model through sentence-transformers"
            )


def read_settings(path: Path) -> dict[str, Any]:
    settings = read_json(path) if path.is_file() else {}
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold a JSON object")
    return settings


def _encoder_file(folder: Path) -> Path:
    """Early versions named the file for the model's family."""
    usual = folder / ENCODER_FILE
    return usual if usual.is_file() else min(folder.glob("sentence_*_config.json"), default=usual)


def _first_unknown(settings: Mapping[str, Any], known: Mapping[str, Check]) -> str | None:
    return next((key for key, value in settings.items() if key not in known or not known[key](value)), None)
