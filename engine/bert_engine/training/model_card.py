"""A model's README.md, in the form of the Hugging Face hub. It holds no path and no row of the data."""

import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from bert_engine.models.huggingface.folders import CONFIG_FILE, read_json
from bert_engine.support.atomic import replacing
from bert_engine.training.checkpoints.notes import Notes

CARD_FILE = "README.md"
# For each task: the hub's name of it, and what the model does.
_TASKS = {
    "masked_lm": ("fill-mask", "predicts masked words"),
    "classify": ("text-classification", "classifies or scores texts"),
    "tag": ("token-classification", "tags the words of a text"),
    "answer": ("question-answering", "finds the answer to a question in a text"),
    "embed": ("sentence-similarity", "turns texts into vectors"),
    "rerank": ("text-ranking", "scores a document for a query"),
}
_RECIPE = ("task.", "model.lora.", "data.seq_length", "engine.optimizer.", "engine.schedule.")
_RECIPE_KEYS = ("engine.precision", "engine.gradient_clipping", "engine.seed", "train.steps", "train.batch_size")
_MAY_BE_PATHS = ("teacher", "first_stage", "_file")


def write_card(folder: Path, notes: Notes, metrics: Mapping[str, Any]) -> None:
    if is_edited(path := folder / CARD_FILE):
        return
    scores = {key.removeprefix("valid_"): round(value, 4) for key, value in _scores(metrics)}
    front = yaml.safe_dump(_front_matter(notes, scores), sort_keys=False)
    body = "\n\n".join(_paragraphs(notes, read_json(folder / CONFIG_FILE), scores, metrics.get("step")))
    with replacing(path) as draft:
        draft.write_text(_signed(f"---\n{front}---\n\n{body}\n\n"), encoding="utf-8", errors="replace")


def is_edited(card: Path) -> bool:
    """Returns whether someone else wrote it or has edited it, which its last line's checksum tells."""
    if not card.exists():
        return False
    text = card.read_text(encoding="utf-8", errors="replace")
    return text != _signed(text.rpartition("<!--")[0])


def _scores(metrics: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    return ((key, value) for key, value in metrics.items() if key.startswith("valid_") and value is not None)


def _signed(text: str) -> str:
    checksum = zlib.crc32(text.encode(errors="replace"))
    return f"{text}<!-- bert-engine rewrites this card unless you edit it: {checksum:08x} -->\n"


def _front_matter(notes: Notes, scores: Mapping[str, float]) -> dict[str, Any]:
    pipeline, is_search = _TASKS[notes.task][0], notes.task in ("embed", "rerank")
    front: dict[str, Any] = {"library_name": "sentence-transformers" if is_search else "transformers"}
    front |= {"pipeline_tag": pipeline, "tags": ["bert-engine"]}
    front |= {"base_model": notes.source_name} if notes.source_name else {}
    result = {"task": {"type": pipeline}, "dataset": {"name": "Validation data", "type": "unknown"}}
    result["metrics"] = [{"type": name, "value": value} for name, value in scores.items()]  # type: ignore[assignment]
    return front | ({"model-index": [{"name": f"{notes.task} model", "results": [result]}]} if scores else {})


def _paragraphs(notes: Notes, config: Mapping[str, Any], scores: Mapping[str, float], step: Any) -> Iterator[str]:
    """Users' text stands in code blocks, as JSON on one line, so that no page renders it."""
    source = "a local model" if notes.config["model.init_from"] else "random weights"
    if notes.source_name:
        source = f"[{notes.source_name}](https://huggingface.co/{notes.source_name})"
    yield f"# A model that {_TASKS[notes.task][1]}"
    yield f"bert-engine trained it from {source}. Its architecture is `{config.get('model_type')}`."
    call = "encode" if notes.task == "embed" else "predict"
    inputs = '[("A question?", "A text.")]' if notes.config.get("data.pair_column") else '["A text."]'
    if notes.task == "masked_lm":
        yield "```sh\nbert-engine fill-mask FOLDER 'Paris is the [MASK] of France.'\n```"
    elif notes.task in ("rerank", "answer"):
        yield '```python\nimport bert_engine\n\nbert_engine.load("FOLDER").predict([("A question?", "A text.")])\n```'
    else:
        inputs = '["A text."]' if notes.task == "embed" else inputs
        yield f'```python\nimport bert_engine\n\nbert_engine.load("FOLDER").{call}({inputs})\n```'
    if notes.task in ("classify", "tag"):
        labels = [name for _, name in sorted(config.get("id2label", {}).items(), key=lambda item: int(item[0]))]
        yield "## Labels\n\n```yaml\n" + "".join(f"{n}: {_one_line(name)}\n" for n, name in enumerate(labels)) + "```"
    if scores:
        yield f"## Scores\n\nThese are of step {step}, on the run's validation data. A test set may give lower ones."
        yield "```yaml\n" + "".join(f"{_one_line(name)}: {value}\n" for name, value in scores.items()) + "```"
    recipe = {key: value for key, value in (notes.config | notes.learned).items() if _is_of_recipe(key, value)}
    yield "## Recipe\n\n```yaml\n" + "".join(f"{key}: {_one_line(value)}\n" for key, value in recipe.items()) + "```"


def _is_of_recipe(key: str, value: Any) -> bool:
    is_listed = key.startswith(_RECIPE) or key in _RECIPE_KEYS
    return is_listed and not key.endswith(_MAY_BE_PATHS) and value not in (None, [], ())


def _one_line(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)
