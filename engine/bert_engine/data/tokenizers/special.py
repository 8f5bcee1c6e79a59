"""Finds a tokenizer's special tokens by their roles, whatever they are called."""

from typing import Any, NamedTuple

from bert_engine.support.errors import UserError

USUAL_NAMES = {
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<s>", "<cls>"),
    "sep": ("[SEP]", "</s>", "<sep>"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
}
_STAND_INS = {"cls": "bos_token", "sep": "eos_token"}


class SpecialIds(NamedTuple):
    pad: int
    cls: int
    sep: int
    mask: int  # The pad token, where none is needed and there is none.
    unk: int | None  # Byte-level tokenizers need none.


def settle_roles(tokenizer: Any, vocabulary: dict[str, int], name: str, masked_lm: bool) -> SpecialIds:
    """Tells transformers' `tokenizer` of the roles that its files left open."""
    ids: dict[str, int] = {}
    for role, usual in USUAL_NAMES.items():
        given = getattr(tokenizer, f"{role}_token")
        stand_in = getattr(tokenizer, _STAND_INS[role]) if role in _STAND_INS else None
        token = next((token for token in (given, *usual, stand_in) if token in vocabulary), None)
        if token is not None:
            ids[role] = vocabulary[token]
            if token not in (given, stand_in):
                known = tokenizer.added_tokens_decoder.get(ids[role], token)  # It may take the blank before it.
                tokenizer.add_special_tokens({f"{role}_token": known})
        elif role != "unk" and (masked_lm or role != "mask"):
            raise UserError(
                f"the tokenizer {name} has no {role} token (such as {' or '.join(usual)}), which training needs; "
                f"use another, or name one as {role}_token in its tokenizer_config.json"
            )
    if masked_lm and len({ids["cls"], ids["sep"], ids["mask"]}) < 3:
        raise UserError(f"the tokenizer {name} needs three different tokens as cls_token, sep_token and mask_token")
    return SpecialIds(ids["pad"], ids["cls"], ids["sep"], ids.get("mask", ids["pad"]), ids.get("unk"))
