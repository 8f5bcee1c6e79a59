"""`bert-engine evaluate`: scores a model on a file."""

from collections.abc import Sequence

from engine.data.files import find_source, name_some
from engine.models.pretrained import Pretrained
from engine.tasks.finetuning.inference import Inference, say
from engine.tasks.finetuning.opening import Opened
from engine.tasks.finetuning.problem import name_parts
from engine.tasks.masked_lm import evaluation
from engine.training.config_files import parse_overrides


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
