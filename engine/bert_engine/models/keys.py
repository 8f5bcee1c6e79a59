"""An EncoderConfig to and from the keys under `model` in a run's config."""

from collections.abc import Mapping
from typing import Any

from bert_engine.layer.config import TransformerConfig
from bert_engine.models.config import EncoderConfig
from bert_engine.models.families import FAMILIES, family_of
from bert_engine.models.families.modernbert import global_every
from bert_engine.models.families.values import GATED_ACTIVATIONS
from bert_engine.models.huggingface import hf_config
from bert_engine.support.errors import UserError

_BERT = {
    "hidden_size": 768,
    "heads": 12,
    "intermediate_size": None,  # 4 x hidden_size
    "activation": "gelu",
    "pre_layer_norm": False,
    "layer_norm_eps": 1e-12,
    "initializer_range": 0.02,
    "attn_dropout_ratio": 0.1,
    "hidden_dropout_ratio": 0.1,
}
_MODERNBERT = {
    **_BERT,  # with an intermediate_size of 1.5 x hidden_size
    "activation": "geglu",
    "pre_layer_norm": True,
    "layer_norm_eps": 1e-5,
    "attn_dropout_ratio": 0.0,
    "hidden_dropout_ratio": 0.0,
}
_ROTARY = {"window": 64, "global_every": 3, "rotary_theta": 160_000.0, "local_rotary_theta": 10_000.0}
DEFAULTS: dict[str, dict[str, Any]] = {
    "bert": {**_BERT, "num_hidden_layers": 12, "max_position_embeddings": 512},
    "modernbert": {**_MODERNBERT, "num_hidden_layers": 22, "max_position_embeddings": 8192, **_ROTARY},
}


def config_from_keys(keys: Mapping[str, Any], vocab_size: int, special_ids: Mapping[str, int]) -> EncoderConfig:
    """A new model for masked LM. A key that is missing or None has its family's default."""
    family = keys.get("family") or "bert"
    keys = DEFAULTS[family] | {key: value for key, value in keys.items() if value is not None}
    if family == "modernbert":
        return _modernbert(keys, vocab_size, special_ids)
    return EncoderConfig(
        layer=TransformerConfig(**{key: keys[key] for key in _BERT}),
        vocab_size=vocab_size,
        pad_token_id=special_ids["pad"],
        **{key: keys[key] for key in ("num_hidden_layers", "max_position_embeddings", "position_init") if key in keys},
        next_sentence=keys.get("next_sentence", False),
    )


def _modernbert(keys: Mapping[str, Any], vocab_size: int, special_ids: Mapping[str, int]) -> EncoderConfig:
    gate = next((theirs for theirs, ours in GATED_ACTIVATIONS.items() if ours == keys["activation"]), None)
    if gate is None:
        raise UserError(f"model.activation must be geglu, swiglu or glu in a ModernBERT; got {keys['activation']}")
    if not keys["pre_layer_norm"]:
        raise UserError("model.pre_layer_norm must be true in a ModernBERT")
    if keys.get("next_sentence"):
        raise UserError("model.next_sentence needs model.family bert, since ModernBERT has no such head")
    if keys["hidden_size"] % (2 * keys["heads"]):
        raise UserError(
            f"model.hidden_size must be a multiple of 2 x model.heads = {2 * keys['heads']} in a ModernBERT, whose "
            f"rotary positions turn pairs of columns; got {keys['hidden_size']}"
        )
    first, last = special_ids.get("cls"), special_ids.get("sep")
    values = {theirs: keys[ours] for ours, (theirs, _) in FAMILIES["modernbert"].keys.items() if ours in keys}
    values |= {
        "model_type": "modernbert",
        "intermediate_size": keys["intermediate_size"] or 3 * keys["hidden_size"] // 2,
        "hidden_activation": gate,
        "embedding_dropout": keys["hidden_dropout_ratio"],
        "local_attention": 2 * keys["window"],
        "global_attn_every_n_layers": keys["global_every"],
        "global_rope_theta": keys["rotary_theta"],
        "local_rope_theta": keys["local_rotary_theta"],
        "classifier_pooling": "mean",  # as the published models have it
        "vocab_size": vocab_size,
        "pad_token_id": special_ids["pad"],
        **{"cls_token_id": first, "bos_token_id": first, "sep_token_id": last, "eos_token_id": last},
    }
    return hf_config.from_json(values, "model")


def keys_of(config: EncoderConfig) -> dict[str, Any]:
    """Every family but ModernBERT counts as `bert`."""
    keys = {key: getattr(config.layer, key) for key in _BERT}
    keys |= {"num_hidden_layers": config.num_hidden_layers, "max_position_embeddings": config.max_position_embeddings}
    if config.family != "modernbert":
        return {"family": "bert", **keys}
    keys |= {"global_every": global_every(config), "rotary_theta": config.layer.rotary_theta}
    if config.local:
        keys |= {"window": config.local.window, "local_rotary_theta": config.local.rotary_theta}
    return {"family": "modernbert", **keys}


def takes_next_sentence(config: EncoderConfig) -> bool:
    return family_of(config).names.next_sentence_head is not None and config.type_vocab_size >= 2
