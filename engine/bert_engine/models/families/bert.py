"""BERT."""

from bert_engine.models.families.family import Family
from bert_engine.models.families.layout import Layout
from bert_engine.models.families.names import Names


class Bert(Family):
    model_type, title = "bert", "BERT"
    names = Names("Bert", "bert", next_sentence_head="cls.seq_relationship")
    layout = Layout(
        attention="attention.self",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_output="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        intermediate=("intermediate.dense",),
        output="output.dense",
        outer_norm="output.LayerNorm",
        activation="intermediate.intermediate_act_fn",
        attention_dropout="attention.self.dropout",
        attention_output_dropout="attention.output.dropout",
        output_dropout="output.dropout",
    )
