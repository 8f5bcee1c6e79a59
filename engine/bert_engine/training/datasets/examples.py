"""Fine-tuning's data: labelled examples in memory, in an order of their own for each epoch."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from bert_engine.config.run import RunConfig
from bert_engine.data.batches import PackedBatch
from bert_engine.data.examples.examples import Examples
from bert_engine.data.examples.mixing import MixedOrder
from bert_engine.data.examples.packing import Buckets, exact_shape
from bert_engine.data.examples.sampling import Order, shuffled
from bert_engine.data.fingerprints import Fingerprints
from bert_engine.data.inputs import Inputs, find_inputs
from bert_engine.data.tokenizers import Tokenizer, load_tokenizer
from bert_engine.inference.model import loader
from bert_engine.inference.predictor import Predictor
from bert_engine.migrations import first_examples
from bert_engine.runtime.distributed.world import World
from bert_engine.support.errors import UserError
from bert_engine.tasks import task_named
from bert_engine.tasks.base import SourceModel, Task
from bert_engine.training.datasets.base import Opening, TrainingData
from bert_engine.training.datasets.sizing import with_decoders_micro_batch, within_memory
from bert_engine.training.datasets.splits import SplitCache, Splits, read_splits

_SAMPLE_ROWS, _SAMPLE_TOKENS = 32, 8192  # A CPU computes these.


class ExampleData(TrainingData):
    unit = "examples"
    validation_batches = 4
    is_in_memory = True

    def __init__(self, opening: Opening) -> None:
        self.config = config = opening.config
        kind = task_named(config.task.name).for_model(opening.source.folder if opening.source else None)
        resuming, load = opening.resuming, loader(config.engine)
        inputs = find_inputs(config.data, [config.output], repeats=config.task.has_keys_by_entry)
        tokenizer = _tokenizer(opening)
        self._cache = SplitCache(config, inputs)
        cached = self._cache.load(resuming) if resuming else None
        source, batch_size = SourceModel.of(opening.source, kind.head), config.train.batch_size
        self._began_earlier = resuming is not None and resuming.version == 1
        learns = not cached and not self._began_earlier
        task = kind(config.task, config.data, tokenizer, source, opening.report, batch_size, learns, load)
        if learns:
            task, splits = read_splits(task, inputs, config)
        else:
            splits = cached or _read_as_release_2(task, inputs, opening)
        self._fingerprints = found = splits.fingerprints(tokenizer)
        if resuming and opening.source:
            has = opening.source.config
            if found.text != resuming.text or task.with_head(has).labels != has.labels:
                raise _changed(opening)
            self._fingerprints = resuming
        self.task, self._splits = task.fitted(splits.train), splits
        self._is_cached, train = bool(cached), self._splits.train
        self._order, self._weights = _order(train, config), self.task.weight(train)
        self._usual_metric = self.task.metric_for(splits.valid)
        if opening.source:
            config = with_decoders_micro_batch(config, opening.source.config, train)
        if not self._began_earlier:  # Other micro-batches would draw other dropout.
            self.config = config = within_memory(config, train)
        most = min(batch_size, config.train.micro_batch_size, train.count)
        # Filler is work, and only a graph repays it.
        self._shape_of = Buckets(train, most, config.data.seq_length) if config.train.cuda_graph else exact_shape

    @property
    def fingerprints(self) -> Fingerprints:
        return self._fingerprints

    @property
    def valid(self) -> Examples:
        return self._splits.valid

    @property
    def metric(self) -> str | None:
        earlier = first_examples.best_metric(self.task) if self._began_earlier else None
        return self.config.train.best_metric or earlier or self._usual_metric

    @property
    def tie_margin(self) -> float:
        return 0 if self.config.train.best_metric or self._began_earlier else self.task.tie_margin(self.valid)

    def keep(self) -> None:
        if not self._is_cached:
            self._cache.save(self._splits, self._fingerprints)

    def fit_kept_head(self, model: nn.Module) -> None:
        train = self._splits.train
        rows = shuffled(train.count, seed=0, epoch=0)[:_SAMPLE_ROWS]
        fitting = np.searchsorted(np.diff(train.token_offsets)[rows].cumsum(), _SAMPLE_TOKENS, side="right")
        predictor = Predictor(self.task, model.eval(), World(torch.device("cpu")), torch.no_grad)
        self.task.fit_kept_head(model, train.take(rows[: max(fitting, 2)]), predictor.outputs)

    def steps_for(self, epochs: float) -> int:
        return math.ceil(round(epochs * self._order.steps_per_epoch, 6))

    def rows(self, step: int) -> int:
        return self._order.size(step)

    def batch(self, step: int, rows: range) -> PackedBatch:
        of_step = self._order.rows(step)
        own = of_step[rows.start : rows.stop]
        examples = self._splits.train.take(own)
        share = self._weights[own].sum() / (self._weights[of_step].sum() or 1)
        return replace(self.task.pack_for_loss(examples, self._shape_of(examples)), share=float(share))

    def examples(self, step: int) -> Examples:
        return self._splits.train.take(self._order.rows(step))

    def describe_length(self) -> str:
        steps, rows = self.config.total_steps, self._order.size(0)
        return f"{steps:,} steps of {rows:,} examples, {steps / self._order.steps_per_epoch:,.2f} epochs"

    def opening_lines(self) -> Iterable[str]:
        yield f"Learning {self.task.describe()}"


def _order(train: Examples, config: RunConfig) -> Order | MixedOrder:
    if "sets" in train:
        return MixedOrder(train["sets"].values, config.data.weights, config.train.batch_size, config.engine.seed)
    return Order(train.count, config.train.batch_size, config.engine.seed)


def _read_as_release_2(task: Task[Any], inputs: Inputs, opening: Opening) -> Splits:
    if (found := first_examples.read_splits(task, inputs.train_parts, inputs.valid)) is None:
        raise _changed(opening)
    return Splits(*found)


def _changed(opening: Opening) -> UserError:
    return UserError(
        f"the examples of data.train or data.valid have changed since the run in {opening.folder} began; "
        "put the files back as they were, or choose another output"
    )


def _tokenizer(opening: Opening) -> Tokenizer:
    named = opening.source.folder if opening.source else opening.config.data.tokenizer
    if named is None:
        raise UserError(
            "fine-tuning needs a model: name one as model.init_from, such as answerdotai/ModernBERT-base or the folder "
            "of a run. To start from random weights, name only data.tokenizer"
        )
    return opening.tokenizer or load_tokenizer(named, masked_lm=False)
