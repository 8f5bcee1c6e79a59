"""NomicBERT: post-LN, rotary and gated, with biases in its norms alone."""

from typing import Any

from bert_engine.models.config import EncoderConfig
from bert_engine.models.families.family import Head, keys_with
from bert_engine.models.families.gated import GatedRotary
from bert_engine.models.families.names import Names
from bert_engine.models.families.values import Values

_HEAD_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu", "glu": "sigmoid"}


class NomicBert(GatedRotary):
    model_type, title = "nomic_bert", "NomicBERT"
    default_theta = 1000.0
    keys = keys_with(
        vocab_size=30528,
        activation="silu",
        attn_dropout_ratio=0.0,
        hidden_dropout_ratio=0.0,
        max_position_embeddings=2048,
    )
    # Keys of its authors' code, which transformers passes over.
    fixed = {"prenorm": False, "rotary_emb_interleaved": False, "rotary_emb_fraction": 1, "moe_every_n_layers": 0}
    names = Names(
        "NomicBert",
        "nomic_bert",
        layers="layers",
        published={
            r"^bert\.": "nomic_bert.",
            r"encoder\.layers": "layers",
            r"emb_ln": "embeddings.LayerNorm",
            r"\.attn\.out_proj": ".self_attn.o_proj",
            r"\.fc11": ".up_proj",
            r"\.fc12": ".gate_proj",
            r"\.fc2": ".down_proj",
            r"\.norm1": ".post_attention_layernorm",
            r"\.norm2": ".post_mlp_layernorm",
        },
        published_joins={"attn.Wqkv": GatedRotary.layout.qkv},
    )

    def read(self, values: Values, fields: Values) -> dict[str, Any]:
        return {**super().read(values, fields), "attention_bias": False, "mlp_bias": False}

    def masked_lm(self, config: EncoderConfig) -> Head:
        activation = _HEAD_ACTIVATIONS[config.layer.activation]
        return super().masked_lm(config)._replace(activation=activation, norm="cls.predictions.transform.layer_norm")
