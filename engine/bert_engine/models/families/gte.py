"""GTE: post-LN, rotary and gated, with dropout on the activation too."""

from dataclasses import replace

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.family import Head, keys_with
from bert_engine.models.families.gated import GatedRotary
from bert_engine.models.families.names import Names


class Gte(GatedRotary):
    model_type, title = "gte", "GTE"
    default_theta = 160_000.0
    layout = replace(GatedRotary.layout, activation_dropout="mlp.dropout")
    absent = ("inter_b",)
    keys = keys_with(
        vocab_size=250048, attn_dropout_ratio=0.0, max_position_embeddings=8192, type_vocab_size=1, pad_token_id=1
    )
    fixed = {"position_embedding_type": "rope", "logn_attention_scale": False, "layer_norm_type": "layer_norm"}
    names = Names(
        "Gte",
        "gte",
        layers="layers",
        published={
            r"^new\.": "gte.",
            r"encoder\.layer\.": "layers.",
            r"\.attention\.o_proj": ".self_attn.o_proj",
            r"\.attn_ln": ".post_attention_layernorm",
            r"\.mlp_ln": ".post_mlp_layernorm",
            r"lm_head\.norm": "lm_head.layer_norm",
        },
        published_joins={"attention.qkv_proj": layout.qkv, "mlp.up_gate_proj": ("mlp.up_proj", "mlp.gate_proj")},
    )

    def masked_lm(self, config: EncoderConfig) -> Head:
        return Head("lm_head.decoder", "lm_head.dense", "gelu", "lm_head.layer_norm", word_bias="lm_head.decoder.bias")
