"""Finds a tokenizer's special tokens by their roles, whatever they are called."""

from typing import Any, NamedTuple

from tokenizers.processors import BertProcessing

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
    """Only masked LM needs them all. Elsewhere, `pad` is any id to fill with, and stands for each role that lacks."""

    pad: int
    cls: int
    sep: int
    mask: int
    unk: int | None  # Byte-level tokenizers need none.

    @classmethod
    def of(cls, roles: dict[str, int]) -> "SpecialIds":
        pad = roles.get("pad", roles.get("sep", 0))
        return SpecialIds(pad, roles.get("cls", pad), roles.get("sep", pad), roles.get("mask", pad), roles.get("unk"))


def find_roles(tokenizer: Any, vocabulary: dict[str, int], name: str, masked_lm: bool) -> dict[str, int]:
    """Returns the id for each role that transformers' `tokenizer` has.

    For masked LM, and for a file that names no special token at all, the tokenizer is first completed: tokens with the
    usual names get their roles, and a text is put between cls and sep if it had nothing around it.
    """
    completes = masked_lm or not tokenizer.special_tokens_map
    roles: dict[str, int] = {}
    for role, usual in USUAL_NAMES.items():
        given = getattr(tokenizer, f"{role}_token")
        stand_in = getattr(tokenizer, _STAND_INS[role]) if role in _STAND_INS else None
        token = next((token for token in (given, *(usual * completes), stand_in) if token in vocabulary), None)
        if token is not None:
            roles[role] = vocabulary[token]
            if token not in (given, stand_in):
                known = tokenizer.added_tokens_decoder.get(roles[role], token)  # It may take the blank before it.
                tokenizer.add_special_tokens({f"{role}_token": known})
        elif masked_lm and role != "unk":
            raise UserError(
                f"the tokenizer {name} has no {role} token (such as {' or '.join(usual)}), which masked LM needs; "
                f"use another, or name one as {role}_token in its tokenizer_config.json"
            )
    if masked_lm and len({roles["cls"], roles["sep"], roles["mask"]}) < 3:
        raise UserError(f"the tokenizer {name} needs three different tokens as cls_token, sep_token and mask_token")
    if completes and tokenizer.is_fast and roles.keys() >= {"cls", "sep"} and not tokenizer.encode(""):
        ends = [(tokenizer.convert_ids_to_tokens(roles[role]), roles[role]) for role in ("sep", "cls")]
        tokenizer.backend_tokenizer.post_processor = BertProcessing(*ends)
    return roles
