"""All that is asked of transformers' tokenizer other than ids. It is asked once, so that it can be cached."""

import json
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from bert_engine.data.tokenizers.special import SpecialIds, find_roles

# The id and the token type of each special token in turn, with None for the id in a text's place.
Template = list[tuple[int | None, int]]


@dataclass(frozen=True)
class TokenizerSettings:
    vocab_size: int
    special: SpecialIds
    special_ids: list[int]
    reserved_ids: list[int]  # These give a batch its form, so a text that spells one must not become it.
    split_special_tokens: bool
    truncation_side: str
    padding_side: str
    model_max_length: int
    model_input_names: list[str]
    templates: list[Template]  # of one text, and of a pair

    @classmethod
    def of(cls, tokenizer: Any, name: str, masked_lm: bool) -> "TokenizerSettings":
        vocabulary: dict[str, int] = tokenizer.get_vocab()
        roles = find_roles(tokenizer, vocabulary, name, masked_lm)
        word = next(word for word in chain("a", vocabulary) if tokenizer.encode(word, add_special_tokens=False))
        templates = [_template(tokenizer, [word] * texts) for texts in (1, 2)]
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special} | {
            *roles.values()
        }
        reserved = {*roles.values(), *(special if tokenizer.split_special_tokens else ())} - {roles.get("unk")}
        has_cls = masked_lm or roles.get("cls", -1) in (index for index, _ in templates[0])
        return cls(
            vocab_size=max(vocabulary.values()) + 1,
            special=SpecialIds.of(roles),
            special_ids=sorted(special),
            reserved_ids=sorted(reserved) if has_cls else [],  # A decoder's prompts spell its special tokens.
            split_special_tokens=tokenizer.split_special_tokens,
            truncation_side=tokenizer.truncation_side,
            padding_side=tokenizer.padding_side,
            model_max_length=tokenizer.model_max_length,
            model_input_names=list(tokenizer.model_input_names),
            templates=templates,
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: bytes) -> "TokenizerSettings":
        fields = json.loads(text)
        templates = [list(map(tuple, template)) for template in fields["templates"]]
        return cls(**fields | {"special": SpecialIds(*fields["special"]), "templates": templates})


def _template(tokenizer: Any, texts: list[str]) -> Template:
    probe = tokenizer(*texts, return_special_tokens_mask=True, verbose=False)
    types = probe.get("token_type_ids") or [0] * len(probe["input_ids"])
    template: Template = []
    seen, per_text = 0, probe["special_tokens_mask"].count(0) // len(texts)
    for token, token_type, special in zip(probe["input_ids"], types, probe["special_tokens_mask"], strict=True):
        if special or seen % per_text == 0:
            template.append((token if special else None, token_type))
        seen += not special
    return template
