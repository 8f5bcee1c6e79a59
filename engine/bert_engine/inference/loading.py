"""Loads a model for use: its config, its task and its weights, with our layers or else with transformers'."""

import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from bert_engine.config.inference import InferenceConfig, inference_config
from bert_engine.data.files.records import JOIN
from bert_engine.data.tokenizers import has_tokenizer, load_tokenizer
from bert_engine.inference import foreign
from bert_engine.inference.finding import FoundModel
from bert_engine.inference.predictor import BATCH_TOKENS, Predictor
from bert_engine.inference.replay import Replayed
from bert_engine.inference.stored_keys import keys_of
from bert_engine.models.heads import HEADS
from bert_engine.models.huggingface.hf_config import UnsupportedModel
from bert_engine.models.huggingface.pretrained import Pretrained
from bert_engine.runtime.distributed.world import World
from bert_engine.runtime.precision import HALF_TYPES, set_precision
from bert_engine.support.errors import UserError, say
from bert_engine.tasks import task_named, task_schema
from bert_engine.tasks.base import LoadedModel, SourceModel, Task

_LOADING_KEYS = ("data.tokenizer", "engine.device", "engine.precision")
# These describe one file, so a model does not keep them.
FILE_KEYS = ("data.quoting", "data.header", "data.delimiter", "data.sheet", "data.encoding")
_WIDE = 1536  # a hidden size at which the usual batch keeps a GPU busy
_USUAL_LENGTH = 512  # for a model that names no limit


class Architecture(NamedTuple):
    native: Pretrained | None  # None where our layers do not compute it
    source: SourceModel
    hidden: int
    longest: int | None
    words: int | None


def settle_config(found: FoundModel, keys: Mapping[str, Any], uses: Sequence[str]) -> InferenceConfig:
    """Returns what the model was trained with, where `keys` do not say otherwise. Each must bear on one of `uses`."""
    task = str(keys.get("task.name") or ("rerank" if "task.first_stage" in keys else found.task())).lower()
    kind = task_named(task)
    known = (
        *keys_of(task, "evaluate" in uses),
        *kind.unstored_prediction_keys,
        *kind.unstored_evaluation_keys * ("evaluate" in uses),
        *_LOADING_KEYS,
        *FILE_KEYS,
        *["data.keep_columns"] * ("predict" in uses),
    )
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1, cutoff=0.9)
            hint = f"did you mean {close[0]}?" if close else f"leave it out. The keys are {', '.join(known)}"
            raise UserError(f"{key} has no effect here; {hint}")
    stored = {key: found.keys[key] for key in keys_of(task) if key in found.keys and found.task() == task}
    if stored.get("task.labels") and set(map(str, stored["task.labels"])) != found.label_names():
        del stored["task.labels"]  # They have been renamed in config.json, and would be given their old names.
    if task == "classify" and found.keys.get("task.name") == "rerank":  # as a teacher is, which still needs two texts
        stored["data.pair_column"] = "pair"
    if "data.mask_ratio" in keys:
        stored.pop("data.valid_mask_ratio", None)
    config = inference_config(task_schema(task), {**stored, **keys, "task.name": task})
    for key in () if config.data.header else keys.keys() & {"data.text_column", "data.pair_column"}:
        column = getattr(config.data, key.removeprefix("data."))
        if column and not all(map(str.isdecimal, column.split(JOIN))):
            raise UserError(f"{key} must be a number from 1, since data.header is false; got {column!r:.60}")
    return config


def read_architecture(found: FoundModel, task: str) -> Architecture:
    head = task_named(task).for_model(found.folder).head
    try:
        native = Pretrained.find(found.name, found.folder)
        has = native.config
        result = Architecture(
            native, SourceModel.of(native, head), has.layer.hidden_size, has.max_length, has.vocab_size
        )
    except UnsupportedModel as reason:
        if head in ("masked_lm", "logit_score"):
            raise
        say(f"{reason}. It runs through transformers instead, which is slower")
        theirs = foreign.read_config(found.folder, found.name)
        if not hasattr(theirs, "hidden_size"):  # as for CLIP, which has one for each tower
            raise UserError(f"{found.name} is a {theirs.model_type}, which is no model of text alone") from None
        labels = tuple(str(label) for _, label in sorted(theirs.id2label.items()))
        source = SourceModel(found.name, found.folder, labels, getattr(theirs, "problem_type", None))
        positions = max(getattr(theirs, "max_position_embeddings", None) or 0, 0)  # XLNet has -1, and T5 none.
        positions -= 2 * (positions % 8 == 2)  # A table of 514 is like RoBERTa's, whose positions begin at 2.
        result = Architecture(None, source, theirs.hidden_size, positions or None, getattr(theirs, "vocab_size", None))
    if HEADS[head].has_labels and not result.source.labels:
        raise UserError(f"{found.name} has no head for the task {task}; fine-tune it first")
    return result


def make_task(
    found: FoundModel,
    config: InferenceConfig,
    architecture: Architecture,
    load: Callable[[str, Mapping[str, Any]], LoadedModel],
) -> Task[Any]:
    kind, data, longest = task_named(config.task.name).for_model(found.folder), config.data, architecture.longest
    pretrains = kind.head == "masked_lm"
    tokenizer = load_tokenizer(data.tokenizer or found.folder, masked_lm=pretrains)
    if data.tokenizer and has_tokenizer(found.folder):
        own = load_tokenizer(found.folder, masked_lm=pretrains)
        if not own.get_vocab().items() <= tokenizer.get_vocab().items():
            raise UserError(f"data.tokenizer ({data.tokenizer}) has other ids than that of {found.name}; leave it out")
    if (pretrains or data.tokenizer) and tokenizer.vocab_size > (architecture.words or tokenizer.vocab_size):
        raise UserError(f"the tokenizer has {tokenizer.vocab_size} tokens; {found.name} has {architecture.words}")
    if "seq_length" not in data.model_fields_set:
        usual = kind.default_seq_length(found.folder) or (data.seq_length if pretrains else tokenizer.model_max_length)
        limit = longest or (usual if usual < 1 << 20 else _USUAL_LENGTH)
        data = data.model_copy(update={"seq_length": int(min(usual, limit))})
    elif longest and data.seq_length > longest:
        raise UserError(f"data.seq_length ({data.seq_length}) must be at most {longest}, as {found.name} has it")
    return kind(config.task, data, tokenizer, architecture.source, say, config.train.batch_size, load=load)


def make_predictor(
    found: FoundModel, architecture: Architecture, task: Task[Any], device: torch.device, precision: str
) -> Predictor:
    """Reads the weights."""
    model: nn.Module
    files = found.weight_files  # transformers needs them fetched too.
    if architecture.native:
        model = replace(architecture.native, files=files).load(task.head)
    else:
        model = foreign.Foreign(found.folder, task.head, "token_type_ids" in task.tokenizer.model_input_names)
    model = task.complete(model, architecture.hidden).to(device).eval().requires_grad_(False)
    set_precision(model, precision, device)
    half = HALF_TYPES.get(precision)
    for module in list(model.modules())[1:] if half else ():  # The model's own are its words, which stay in fp32.
        for parameter in getattr(module, "half_precision_parameters", list)():
            parameter.data = parameter.data.to(half)

    @contextmanager
    def evaluating() -> Iterator[None]:
        with torch.no_grad(), torch.autocast(device.type, half, enabled=half is not None):
            yield

    words = architecture.words if task.tokenizer.vocab_size > (architecture.words or 0) else None
    predictor = Predictor(task, model, World(device), evaluating, vocab_size=words)
    if not architecture.native:
        return replace(predictor, batch_tokens=foreign.BATCH_TOKENS[device.type])
    if device.type != "cuda":
        return predictor
    # A narrow model needs more tokens to hide its launches. A bias by distance takes memory for every pair of tokens.
    more = 1 if architecture.native.config.relative_buckets else min(max(_WIDE // architecture.hidden, 1), 4)
    return replace(predictor, model=Replayed(model, device), batch_tokens=more * BATCH_TOKENS["cuda"])
