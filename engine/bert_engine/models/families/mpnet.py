"""MPNet: RoBERTa with a relative-position bias that all layers share."""

from dataclasses import replace
from typing import Any

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.family import keys_with
from bert_engine.models.families.hooks import SwapHooks
from bert_engine.models.families.names import BERT_MODULES, Names
from bert_engine.models.families.roberta import Roberta
from bert_engine.models.families.values import Values, whole_number
from bert_engine.models.relative import BUCKETS


class Mpnet(Roberta):
    model_type, title = "mpnet", "MPNet"
    swap = SwapHooks(old_interface=True, score_bias="position_bias")
    layout = replace(
        Roberta.layout,
        attention="attention.attn",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
        attention_dropout="attention.attn.dropout",
        attention_output_dropout="attention.dropout",
    )
    names = Names("MPNet", "mpnet", modules={**BERT_MODULES, "relative_bias": "encoder.relative_attention_bias.weight"})
    keys = keys_with(without=("type_vocab_size",), pad_token_id=1, vocab_size=30527)
    extras = {}

    def read(self, values: Values, fields: Values) -> dict[str, Any]:
        key = "relative_attention_num_buckets"
        buckets = whole_number(key, values.get(key, BUCKETS), BUCKETS)
        # transformers counts from 2 whatever the padding id, and uses 32 buckets however many the table has.
        return {"type_vocab_size": 0, "first_position": 2, "relative_buckets": buckets}

    def write(self, config: EncoderConfig) -> dict[str, Any]:
        return {"relative_attention_num_buckets": config.relative_buckets}
