"""Tells the user what is read, and what the model will see of it."""

from collections.abc import Iterator
from typing import Any

from bert_engine.data.files import name_some
from bert_engine.data.inputs import Inputs
from bert_engine.data.store import TokenStore
from bert_engine.data.tokenizers import Tokenizer

_LISTED = 30
_USUAL_LOSS = 0.02
_SAMPLE_TOKENS = 60


def describe_inputs(inputs: Inputs, in_full: bool = False) -> Iterator[str]:
    for key, parts in (("data.train", inputs.train_parts), ("data.valid", inputs.valid)):
        if parts:
            yield f"{key}: {name_some([part.name for part in parts], _LISTED)}"
    if inputs.passed_over:
        listed = len(inputs.passed_over) if in_full else _LISTED
        rest = ", which `bert-engine prepare` lists" * (len(inputs.passed_over) > listed)
        yield f"Passed over, as not part of the text: {name_some(inputs.passed_over, listed)}{rest}"


def describe_stores(inputs: Inputs, train: TokenStore, valid: TokenStore, notes: dict[str, Any]) -> Iterator[str]:
    """`notes` is the content of sources.json."""
    origin = "" if inputs.valid else ", held out of data.train"
    yield (
        f"Training text: {train.documents:,} documents, {train.tokens:,} tokens. "
        f"Validation text{origin}: {valid.documents:,} documents, {valid.tokens:,} tokens."
    )
    names = [*(source.name for source in inputs.train), "data.valid"]
    sources = list(zip(names, [*train.sections, *valid.sections], notes.get("lost", []), strict=False))
    for name, section, (share, _) in sources:
        sizes = f"{section.documents:,} documents, {section.tokens:,} tokens"
        yield f"  {name}: {sizes}, {share:.2%} of the characters lost"
    for name, _, (share, example) in sources:
        if share > _USUAL_LOSS:
            yield (
                f"Warning: {share:.0%} of the characters of {name} are unknown to the tokenizer or deleted by it, "
                f'as in "{example}"; set data.tokenizer to one that suits this text, or train one with a larger '
                "data.vocab_size or with data.vocab_type bpe"
            )
    if blank := notes.get("without_tokens"):
        yield f"Left out, since the tokenizer keeps nothing of them: {blank:,} documents"
    if copies := notes.get("left_out"):
        yield f"Left out of training, as copies of validation text: {copies:,} documents"


def describe_samples(inputs: Inputs, train: TokenStore, tokenizer: Tokenizer) -> Iterator[str]:
    """Yields the decoded start of the middle document of each source."""
    first = 0
    for source, section in zip(inputs.train[:_LISTED], train.sections, strict=False):
        if section.documents:
            start, end = train.offsets[first + section.documents // 2 :][:2]
            text = tokenizer.decode(train.ids[start : min(end, start + _SAMPLE_TOKENS)].tolist())
            yield f"A sample of {source.name}, decoded: {text}{' ...' * int(end - start > _SAMPLE_TOKENS)}"
        first += section.documents
