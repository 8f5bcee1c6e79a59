"""`bert-engine prepare`: all of a run's start that needs a network or much time, and no GPU."""

import json

from engine.data.corpus import prepare_corpus
from engine.errors import UserError
from engine.training.config import RunConfig
from engine.training.display import Display


def prepare(config: RunConfig) -> None:
    if config.task.name != "masked_lm":
        raise UserError(f"prepare tokenizes text for pretraining; {config.task.name} reads its data as the run starts")
    say, tokenizer = Display().say, None
    if config.model.init_from:
        from engine.training import origin  # It imports torch, which tokenizing alone does not wait for.

        tokenizer = origin.fetch(config.model.init_from)
    corpus = prepare_corpus(
        config.data, config.output, default_tokenizer=tokenizer, report=say, show_progress=True, show_sample=True
    )
    say(json.dumps({"documents": corpus.train.documents, "tokens": corpus.train.tokens}))
