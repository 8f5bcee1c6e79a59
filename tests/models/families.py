"""A tiny random model of each family, from transformers, and its batches in both forms."""

import json

import pytest
import torch
import transformers

VOCABULARY = 50
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 48}
BERT_RATES = ["hidden_dropout_prob", "attention_probs_dropout_prob"]

# One row a family, by how its class names start: its settings, and the keys of its dropout rates.
FAMILIES = {
    "Bert": (SIZES, BERT_RATES),
    "Roberta": (SIZES, BERT_RATES),
    "XLMRoberta": (SIZES, BERT_RATES),
    "Camembert": (SIZES, BERT_RATES),
    "Electra": ({**SIZES, "embedding_size": 16}, [*BERT_RATES, "summary_last_dropout"]),
    "DistilBert": (
        {"dim": 32, "n_heads": 2, "n_layers": 2, "hidden_dim": 48},
        ["dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"],
    ),
    "MegatronBert": (SIZES, BERT_RATES),
    "MPNet": (SIZES, BERT_RATES),
    "ModernBert": (
        {**SIZES, "local_attention": 4, "pad_token_id": 0}
        | dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1),
        ["attention_dropout", "mlp_dropout", "embedding_dropout", "classifier_dropout"],
    ),
    "Esm": (
        {**SIZES, "position_embedding_type": "rotary", "token_dropout": True, "pad_token_id": 1, "mask_token_id": 7},
        BERT_RATES,
    ),
    "NomicBert": (SIZES, BERT_RATES),
    "Gte": (SIZES, BERT_RATES),
    "EuroBert": (
        {**SIZES, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "mask_token_id": 2},
        ["attention_dropout"],
    ),
    "DebertaV2": (
        {**SIZES, "relative_attention": True, "position_buckets": 6, "max_relative_positions": 8, "share_att_key": True}
        | {"pos_att_type": "p2c|c2p", "norm_rel_ebd": "layer_norm", "position_biased_input": False},
        [*BERT_RATES, "pooler_dropout"],
    ),
    "Qwen3": (
        {**SIZES, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0},
        ["attention_dropout", "classifier_dropout"],
    ),
    "ViT": ({**SIZES, "image_size": 12, "patch_size": 4}, BERT_RATES),
}
TEXT_FAMILIES = [family for family in FAMILIES if family != "ViT"]


def tiny(family="Bert", head="ForSequenceClassification", dropout=0.0, **fields):
    if not hasattr(transformers, family + head):
        pytest.skip(f"transformers {transformers.__version__} has no {family}{head}")
    settings, rates = FAMILIES[family]
    vocabulary = {} if family == "ViT" else {"vocab_size": VOCABULARY}
    config = getattr(transformers, f"{family}Config")(**settings | vocabulary | dict.fromkeys(rates, dropout) | fields)
    model = getattr(transformers, family + head)(config)
    with torch.no_grad():
        for parameter in model.parameters():  # zeros and ones hide faults
            parameter.add_(0.15 * torch.randn_like(parameter))
    return model


def saved(folder, *arguments, **fields):
    model = tiny(*arguments, **fields)
    model.save_pretrained(folder)
    return model.eval()


def edit_config(folder, without=(), **changes):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))


def both_batches(lengths=(11, 4, 7), device="cpu", pad=1):
    """For transformers, padded; and for us, packed, with a sequence of filler and an empty one at its end."""
    keep = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids, filler = torch.randint(3, VOCABULARY, keep.shape), torch.zeros(2, dtype=torch.long)
    ids[0, 2] = 7  # ESM's mask
    packed = {
        "input_ids": torch.cat([ids[keep], filler]),
        "position_ids": torch.cat([torch.arange(max(lengths)).expand_as(keep)[keep], filler]),
        "cu_seqlens": torch.tensor([0, *lengths, 2, 0]).cumsum(0).int(),
    }
    padded = {"input_ids": ids.masked_fill(~keep, pad).to(device), "attention_mask": keep.long().to(device)}
    return padded, {name: tensor.to(device) for name, tensor in packed.items()} | {"max_seqlen": max(lengths)}
