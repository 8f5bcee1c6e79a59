"""DistilBERT: no token types, and no dropout after the attention output."""

from typing import Any

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.family import Family, Head, keys_with
from bert_engine.models.families.hooks import SwapHooks
from bert_engine.models.families.layout import Layout
from bert_engine.models.families.names import Names
from bert_engine.models.families.values import Values


class DistilBert(Family):
    model_type, title = "distilbert", "DistilBERT"
    names = Names("DistilBert", "distilbert", layers="transformer.layer", beside=())
    swap = SwapHooks(layer_class="TransformerBlock", stack_class="Transformer")
    layout = Layout(
        attention="attention",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        intermediate=("ffn.lin1",),
        output="ffn.lin2",
        outer_norm="output_layer_norm",
        activation="ffn.activation",
        attention_dropout="attention.dropout",
        output_dropout="ffn.dropout",
    )
    keys = keys_with(
        without=("type_vocab_size", "layer_norm_eps"),
        hidden_size=("dim", 768),
        heads=("n_heads", 12),
        intermediate_size=("hidden_dim", 3072),
        activation=("activation", "gelu"),
        attn_dropout_ratio=("attention_dropout", 0.1),
        hidden_dropout_ratio=("dropout", 0.1),
        num_hidden_layers=("n_layers", 6),
    )
    extras = {"seq_classif_dropout": 0.2, "qa_dropout": 0.1}

    def read(self, values: Values, fields: Values) -> dict[str, Any]:
        return {"type_vocab_size": 0, "layer_norm_eps": 1e-12}

    def masked_lm(self, config: EncoderConfig) -> Head:
        activation = config.layer.activation
        return Head(
            "vocab_projector", "vocab_transform", activation, "vocab_layer_norm", word_bias="vocab_projector.bias"
        )

    def answer(self, config: EncoderConfig) -> Head:
        return Head("qa_outputs", dropout=self.extra(config, "qa_dropout"))

    def classify(self, config: EncoderConfig) -> Head:
        return Head("classifier", "pre_classifier", "relu", dropout=self.extra(config, "seq_classif_dropout"))
