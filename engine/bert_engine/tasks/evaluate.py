"""`bert-engine evaluate`: scores a model on a file."""

from collections.abc import Sequence

from bert_engine.config.files import parse_overrides
from bert_engine.data.files import find_source, name_some
from bert_engine.inference.finding import Opened
from bert_engine.inference.predictor import Inference, say
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.tasks.base import name_parts
from bert_engine.tasks.masked_lm import evaluation


def evaluate(model: str, file: str, overrides: Sequence[str] = ()) -> dict[str, float]:
    """Prints the report, and returns the metrics."""
    changes, opened = parse_overrides(overrides), Opened.find(model)
    if opened.task(changes) == "masked_lm":
        return evaluation.evaluate(Pretrained.find(model), file, changes)
    config, source = opened.config(file, changes), find_source(file, "FILE", "test")
    if source.passed_over:
        say(f"Not read: {name_some(source.passed_over)}")
    inference = Inference(opened, config)
    examples = inference.problem.read(source.parts)
    metrics, details = inference.problem.score(examples, inference.outputs(examples))
    say(f"Scored {examples.count:,} examples from {name_parts(source.parts)}")
    for line in details:
        print(line)
    return metrics
