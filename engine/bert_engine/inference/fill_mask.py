"""`bert-engine fill-mask`: shows what a model has learned, by its guesses for masked tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bert_engine.inference.model import Model
from bert_engine.support.errors import UserError
from bert_engine.tasks.answers import as_dicts
from bert_engine.tasks.masked_lm.task import MaskedLM, describe_guesses


def fill_mask(name: str, texts: Sequence[str], top: int) -> Iterator[str]:
    """Yields lines with the likeliest tokens for each mask of each text."""
    for text in texts:
        if text.encode(errors="replace").decode() != text:  # Python keeps an argument's bad bytes as surrogates
            raise UserError(f"the text must be UTF-8; got {text!a:.80}")
    model, rows = Model(name, {"task.name": "masked_lm", "engine.device": "cpu"}), [[text] for text in texts]
    assert isinstance(model.task, MaskedLM)
    model.task = replace(
        model.task, top=top, data=model.task.data.model_copy(update={"seq_length": model.architecture.longest})
    )
    examples = model.task.prepare(rows)
    for text, answer in zip(texts, as_dicts(model.predictor.answers(rows, examples)), strict=True):
        yield text
        yield from (f"  {describe_guesses(guesses)}" for guesses in answer["masks"])
