"""Shows what a model has learned, by its guesses for masked tokens."""

from collections.abc import Iterator, Sequence

import torch

from bert_engine.data.batches import Batches
from bert_engine.data.tokenizers import Tokenizer, load_tokenizer
from bert_engine.models.heads.masked_lm import Bert
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.support.errors import UserError

_EXAMPLES, _CANDIDATE_ROWS = 5, 64
_CONTEXT = 8  # tokens shown on each side of an example's mask


def fill_mask(source: str, texts: Sequence[str], top: int) -> Iterator[str]:
    """Lines with the likeliest tokens for each mask of each text."""
    for text in texts:
        if text.encode(errors="replace").decode() != text:  # Python keeps an argument's bad bytes as surrogates
            raise UserError(f"the text must be UTF-8; got {text!a:.80}")
    pretrained = Pretrained.find(source)
    tokenizer = load_tokenizer(pretrained.folder)
    prompts = [tokenizer.encode_prompt(text) for text in texts]
    for text, ids in zip(texts, prompts, strict=True):
        if tokenizer.special.mask not in ids:
            raise UserError(f"the text needs a [MASK] to fill in; got {text!r:.80}")
        if len(ids) > pretrained.config.max_length:
            raise UserError(f"the model takes up to {pretrained.config.max_length} tokens; the text has {len(ids)}")
    model = pretrained.load()
    for text, ids in zip(texts, prompts, strict=True):
        yield text
        yield from (f"  {guesses}" for guesses in _guesses(model, tokenizer, ids, top))


def describe_guesses(model: Bert, tokenizer: Tokenizer, valid: Batches) -> Iterator[str]:
    """Lines with the model's guesses for the middle word of a few pieces of validation text, the most like prose."""
    batch = valid.batch(0, range(min(valid.batch_size, _CANDIDATE_ROWS)))
    batch.input_ids[batch.masked_positions[: batch.masked_tokens]] = batch.labels[: batch.masked_tokens]
    pieces = [piece.tolist() for piece in batch.input_ids.split(batch.cu_seqlens.diff().tolist())]
    words = {token for token in batch.input_ids.unique().tolist() if tokenizer.decode([token]).isalpha()}
    for ids in sorted(pieces, key=lambda piece: -sum(token in words for token in piece))[:_EXAMPLES]:
        if not (places := [place for place, token in enumerate(ids) if token in words]):
            return
        place = places[len(places) // 2]
        truth, ids[place] = ids[place], tokenizer.special.mask
        around = tokenizer.decode(ids[max(1, place - _CONTEXT) : min(len(ids) - 1, place + _CONTEXT + 1)])
        yield f"... {' '.join(around.split())} ..."
        yield f"  was {tokenizer.decode([truth])}; guessed {_guesses(model, tokenizer, ids, top=3)[0]}"


@torch.no_grad()
def _guesses(model: Bert, tokenizer: Tokenizer, ids: list[int], top: int) -> list[str]:
    """One line a mask."""
    tokens = torch.tensor(ids, device=model.words.device)
    logits = model.logits(tokens[None], (tokens == tokenizer.special.mask).nonzero()[:, 0])
    best = logits.float().softmax(-1)[:, : tokenizer.vocab_size].topk(min(top, tokenizer.vocab_size))
    return [
        "  ".join(f"{tokenizer.decode([token])} {chance:.1%}" for token, chance in zip(row, chances, strict=True))
        for row, chances in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]
