"""ESM, for proteins: pre-LN, with rotary positions (ESM-2) or a table of them (ESM-1b)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.family import keys_with
from bert_engine.models.families.hooks import SwapHooks
from bert_engine.models.families.names import BERT_MODULES, Names, Weights
from bert_engine.models.families.roberta import Roberta
from bert_engine.models.families.values import Values, one_of, theta_of, whole_number
from bert_engine.models.pooling import sequence_of_tokens

_MASKED_IN_TRAINING = 0.15 * 0.8


class _Hooks(SwapHooks):
    def rotation(self, attention: Any) -> tuple[float | None, int | None]:
        rotates = attention.position_embedding_type == "rotary"
        return getattr(attention.config, "rope_theta", 10_000.0) if rotates else None, None

    def frequencies(self, model: Any) -> Tensor | None:
        """The published ones were rounded to fp16, and the model has learned with those."""
        rotary = getattr(model, "rotary_emb", None) or getattr(model, "rotary_embeddings", None)
        return None if rotary is None else rotary.inv_freq.float()


class Esm(Roberta):
    model_type, title = "esm", "ESM-2"
    swap = _Hooks(rotary=True)
    layout = replace(
        Roberta.layout,
        attention_norm="LayerNorm",
        outer_norm="attention.LayerNorm",
        activation=None,
        pre_layer_norm=True,
        attention_dropout=None,
        attention_rate="dropout",
        scales_queries=True,
    )
    names = Names(
        "Esm",
        "esm",
        modules={
            **BERT_MODULES,
            "embedding_norm": "embeddings.layer_norm",
            "norm": "encoder.emb_layer_norm_after",
            "frequencies": "rotary_embeddings.inv_freq",  # which later versions of transformers rename as they load
        },
        beside=("pooler", "contact_head"),
        decoder_has_bias=False,
    )
    keys = keys_with(
        without=("type_vocab_size", "activation"), pad_token_id=1, vocab_size=33, max_position_embeddings=1026
    )
    fixed = {"is_decoder": False, "add_cross_attention": False, "is_folding_model": False}
    extras = {"token_dropout": False, "mask_token_id": None}

    def read(self, values: Values, fields: Values) -> dict[str, Any]:
        if values.get("token_dropout"):
            whole_number("mask_token_id", values.get("mask_token_id"), 0)
        key = "position_embedding_type"
        if one_of(key, values.get(key, "absolute"), ("rotary", "absolute")) == "rotary":
            positions = {"rotary_theta": theta_of(values, 10_000), "stored_frequencies": True}
        else:
            positions = super().read(values, fields)
        norm = bool(values.get("emb_layer_norm_before"))
        return {**positions, "type_vocab_size": 0, "embedding_norm": norm, "fp32_residual": True}

    def write(self, config: EncoderConfig) -> dict[str, Any]:
        theta = config.layer.rotary_theta
        values = {"position_embedding_type": "rotary", "rope_theta": theta} if theta else {}
        return {**values, "emb_layer_norm_before": config.embedding_norm}

    def renamed(self, weights: Weights, config: EncoderConfig) -> Weights:
        """The published files repeat the frequencies for each layer, and hold a position table that nothing reads."""
        stored = sorted(name for name in weights if name.endswith(".inv_freq"))
        unused = () if config.has_position_table else (self.names.modules["positions"],)
        rest = {name: tensor for name, tensor in weights.items() if not name.endswith((".inv_freq", *unused))}
        return {**rest, self.names.modules["frequencies"]: weights[stored[0]]} if stored else rest

    def embedding_dropout(self, config: EncoderConfig) -> float:
        return 0.0

    def word_scales(self, config: EncoderConfig, ids: Tensor, cu_seqlens: Tensor) -> Tensor | None:
        """A mask is a row of zeros, and the rest of its sequence makes up for it as under dropout."""
        if not self.extra(config, "token_dropout"):
            return None
        kept = ids != self.extra(config, "mask_token_id")
        kept_before = torch.nn.functional.pad(kept.cumsum(0), (1, 0))
        scales = (1 - _MASKED_IN_TRAINING) * cu_seqlens.diff() / kept_before[cu_seqlens].diff().clamp(min=1)
        return kept * scales[sequence_of_tokens(cu_seqlens, len(ids))]
