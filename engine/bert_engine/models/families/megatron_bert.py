"""MegatronBERT: BERT with pre-LN layers, which is what a pre-LN run of ours exports."""

from dataclasses import replace

from bert_engine.models.families.bert import Bert
from bert_engine.models.families.family import keys_with
from bert_engine.models.families.hooks import SwapHooks
from bert_engine.models.families.names import BERT_MODULES


class MegatronBert(Bert):
    model_type, title = "megatron-bert", "MegatronBERT"
    swap = SwapHooks(old_interface=True)
    layout = replace(Bert.layout, attention_norm="ln", outer_norm="attention.ln", pre_layer_norm=True)
    names = replace(Bert.names, classes="MegatronBert", modules={**BERT_MODULES, "norm": "encoder.ln"})
    keys = keys_with(hidden_size=1024, heads=16, intermediate_size=4096, num_hidden_layers=24, vocab_size=29056)
    extras = {}
