"""ViT, for the swap alone."""

from bert_engine.models.families.family import Family
from bert_engine.models.families.hooks import SwapHooks
from bert_engine.models.families.layout import Layout
from bert_engine.models.families.names import Names


class Vit(Family):
    model_type, title = "vit", "ViT"
    names = Names("ViT", "vit")
    has_text, swap = False, SwapHooks(stack_class=None)  # It has no padding to drop.
    layout = Layout(
        attention="attention",
        qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        attention_output="attention.o_proj",
        attention_norm="layernorm_after",
        intermediate=("mlp.fc1",),
        output="mlp.fc2",
        outer_norm="layernorm_before",
        activation="mlp.activation_fn",
        pre_layer_norm=True,
        attention_output_dropout="dropout",
        output_dropout="dropout",
        head_size="head_dim",
    )
