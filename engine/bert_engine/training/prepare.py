"""`bert-engine prepare`: all of a run's start that needs a network or much time, and no GPU."""

import json
from pathlib import Path

from bert_engine.config.run import RunConfig
from bert_engine.data.corpus import prepare_corpus
from bert_engine.data.inputs import find_inputs
from bert_engine.data.summary import describe_inputs
from bert_engine.data.tokenizers import load_tokenizer
from bert_engine.training.logging.display import Display


def prepare(config: RunConfig) -> None:
    say, source = Display().say, _fetch(config.model.init_from, "model.init_from")
    if config.task.name == "masked_lm":
        corpus = prepare_corpus(
            config.data, config.output, default_tokenizer=source, report=say, show_progress=True, show_sample=True
        )
        say(json.dumps({"documents": corpus.train.documents, "tokens": corpus.train.tokens}))
        return
    # Fine-tuning tokenizes as it starts. Finding its tokenizer and its data sets downloads them.
    if config.data.tokenizer:
        load_tokenizer(config.data.tokenizer, masked_lm=False)
    for key in ("teacher", "first_stage"):
        name = getattr(config.task, key, None)
        if name and not Path(name).expanduser().is_file():  # A first stage may be a run file.
            _fetch(name, f"task.{key}")
    for line in describe_inputs(find_inputs(config.data, [config.output]), in_full=True):
        say(line)
    say("The model and the data are on this machine")


def _fetch(name: str | None, key: str) -> Path | None:
    if not name:
        return None
    from bert_engine.training import origin  # It imports torch, which tokenizing alone does not wait for.

    return origin.fetch(name, key)
