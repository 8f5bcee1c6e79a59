"""Embeds texts."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bert_engine.data.batches import BatchShape, PackedBatch, Padded
from bert_engine.data.examples import cells
from bert_engine.data.examples.examples import Examples, Ragged, runs
from bert_engine.data.examples.sampling import Order
from bert_engine.data.examples.unlabelled import cells_to_predict
from bert_engine.data.files import Part, Table, text_columns
from bert_engine.losses.in_batch import ContrastiveLoss
from bert_engine.metrics import Scores
from bert_engine.metrics.retrieval import score_retrieval
from bert_engine.models.config import EncoderConfig
from bert_engine.support.errors import UserError
from bert_engine.tasks.answers import Answers, rounded
from bert_engine.tasks.base import Row, Task, WeightFiles
from bert_engine.tasks.embed.config import EmbedConfig
from bert_engine.tasks.embed.head import SentenceHead, dense_files
from bert_engine.tasks.embed.recipe import Recipe

_HEAD = "sentence."
_ANCHOR_COLUMNS = ("anchor", "query", "question", "text")
_POSITIVE_COLUMNS = ("positive", "document", "passage", "answer", "pair")
_NEGATIVE_COLUMN = re.compile(r"(hard_)?negatives?(_?[0-9]+)?", re.IGNORECASE)


class Embed(Task[EmbedConfig]):
    """An example's sequences are its anchor, its positive and its negatives. `texts` has a number for each."""

    head = "none"
    metric = "mrr"
    prediction_keys = ("task.query_prompt", "task.document_prompt", "task.prompt_name")
    evaluation_keys = ("data.pair_column", "task.negative_columns", "task.scale", "task.matryoshka", "train.batch_size")

    def __post_init__(self) -> None:
        super().__post_init__()
        task, self._recipe = self.config, Recipe.read(self.source.folder)
        self.contrastive_loss = ContrastiveLoss(task.scale, sorted(set(task.matryoshka), reverse=True))
        given = {"query": task.query_prompt, "document": task.document_prompt}
        self._given_prompts = {name: prompt for name, prompt in given.items() if prompt is not None}
        self._prompts = dict(zip(given, self._recipe.pair_prompts(), strict=True)) | self._given_prompts
        named = self._recipe.prompts | self._prompts
        if task.prompt_name is not None and task.prompt_name not in named:
            raise UserError(f"task.prompt_name must be one of {', '.join(named)}; got {task.prompt_name!r:.60}")
        self._prompt_to_predict = named[task.prompt_name] if task.prompt_name else self._recipe.default_prompt
        self._negative_columns: list[str] = []

    @classmethod
    def default_seq_length(cls, folder: Path) -> int | None:
        return Recipe.read(folder).max_length

    def learn(self, parts: Sequence[Part]) -> tuple["Embed", Examples]:
        task = copy.copy(self)
        examples = self._read(parts, required=self.config.negative_columns)
        task._negative_columns = list(self._negatives_in(self._open(parts[-1])[0], self.config.negative_columns))
        if self.batch_size < 2 and not task._negative_columns:
            raise UserError("train.batch_size must be at least 2, since a pair's negatives are the other pairs")
        return task, examples

    def read(self, parts: Sequence[Part]) -> Examples:
        return self._read(parts, required=None)

    def _read(self, parts: Sequence[Part], required: Sequence[str] | None) -> Examples:
        numbers: dict[bytes, int] = {}
        rows = (row for part in parts for row in self._pairs(part, required))
        return self.join((self._examples(chunk, numbers) for chunk in cells.in_chunks(rows)), parts)

    def _open(self, part: Part) -> tuple[Table, dict[str, str]]:
        data = self.data
        pair = (
            cells.Column(data, "text_column", *_ANCHOR_COLUMNS),
            cells.Column(data, "pair_column", *_POSITIVE_COLUMNS),
        )
        found, wanted = cells.open_columns(part, data, *pair)
        return cells.require_table(found, part), wanted

    def _pairs(self, part: Part, required: Sequence[str] | None) -> Iterator[list[str]]:
        (table, wanted), empty = self._open(part), []
        negatives = self._negatives_in(table, required)
        wanted |= {f"task.negative_columns[{index}]": name for index, name in enumerate(negatives)}
        for record in table.records(wanted, optional=list(wanted)[2:]):
            texts = []
            for place, (value, key) in enumerate(zip(record.values, wanted, strict=True)):
                several = cells.as_list(value, quoted=True) if place > 1 else None
                texts += [cells.as_text(one, record, key) for one in ([value] if several is None else several)]
            if texts[0].strip() and texts[1].strip():
                yield [text for text in texts if text.strip()]
            else:
                empty.append(record.place)
        if empty:
            self.report(f"{empty[0]}: left out, as a text of the pair is empty ({len(empty):,} such in all)")

    def _negatives_in(self, table: Table, required: Sequence[str] | None) -> Sequence[str]:
        """A validation file may lack those that training has."""
        if (given := self.config.negative_columns) is None and not table.has_header:
            pair = self.data.text_column, self.data.pair_column
            return [name for name in text_columns(table)[2:] if name not in pair]
        if given is None:
            return [name for name in table.columns if _NEGATIVE_COLUMN.fullmatch(name.strip())]
        return required or [name for name in given if name in table.columns]

    def _examples(self, rows: Sequence[Row], numbers: dict[bytes, int]) -> Examples:
        counts, texts = np.array([len(row) for row in rows]), [text for row in rows for text in row]
        roles = np.minimum(runs(0, counts), 1)
        sequences = self._sequences(texts, list(self._prompts.values()), roles)
        # Texts are the same if the model cannot tell them apart, prompts aside.
        bare = sequences["ids"] if len(set(self._prompts.values())) == 1 else self.framer.encode_start(texts)
        identities = [numbers.setdefault(bare[row].tobytes(), len(numbers)) for row in range(len(bare))]
        sequences["texts"] = Ragged.cut(np.array(identities, np.int64))
        return Examples({name: column.grouped(counts) for name, column in sequences.items()})

    def _sequences(self, texts: Sequence[str], prompts: Sequence[str], prompt_of: np.ndarray) -> Examples:
        texts = [prompts[which] + text for which, text in zip(prompt_of.tolist(), texts, strict=True)]
        if self._recipe.encoder.get("do_lower_case"):
            texts, prompts = [text.lower() for text in texts], [prompt.lower() for prompt in prompts]
        sequences = self.framer.frame(self.framer.encode_start(texts))
        if not self._recipe.pools_prompt:
            skipped = (self.framer.lead + self.framer.encode(prompts).lengths) * np.array(list(map(bool, prompts)))
            sequences["skipped"] = Ragged.cut(np.minimum(skipped[prompt_of], sequences["lengths"].values - 1))
        return sequences

    def describe(self) -> str:
        negatives = f" with negatives from {', '.join(self._negative_columns)}" if self._negative_columns else ""
        prompts = "".join(f", the {name} prompt {prompt!r}" for name, prompt in self._prompts.items() if prompt)
        return f"embeddings of pairs{negatives}, by {' and '.join(self._recipe.pooling)} pooling{prompts}"

    def with_head(self, config: EncoderConfig) -> EncoderConfig:
        return config.with_head("none")

    def complete(self, model: Any, hidden: int) -> nn.Module:
        model.sentence = SentenceHead(self._recipe)
        width = model.sentence.width(hidden)
        if (largest := max(self.config.matryoshka, default=0)) > width:
            raise UserError(f"task.matryoshka must have sizes of up to {width}, as the embedding has; got {largest}")
        return model

    def write_files(self, folder: Path, config: EncoderConfig) -> Mapping[str, Any]:
        self._recipe.write(folder, config.layer.hidden_size, self.data.seq_length, self._given_prompts)
        return {}

    @classmethod
    def export(cls, template: Path, state: Mapping[str, Tensor]) -> WeightFiles:
        head = {name.removeprefix(_HEAD): tensor for name, tensor in state.items() if name.startswith(_HEAD)}
        encoder = {name: tensor for name, tensor in state.items() if not name.startswith(_HEAD)}
        return super().export(template, encoder) | dense_files(Recipe.read(template), head)

    def output_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        return {"skipped": Padded(examples["skipped"].values, shape.sequences, 0)} if "skipped" in examples else {}

    def loss_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        texts = examples["texts"]
        own = {"anchors": Padded(texts.offsets[:-1], shape.examples), "texts": Padded(texts.values, shape.sequences)}
        return {**own, **self.output_tensors(examples, shape)}

    def outputs(self, model: Any, batch: PackedBatch) -> Tensor:
        return model.sentence(batch.through(model), batch)

    def loss(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        return self.contrastive_loss(self.outputs(model, batch), batch["anchors"], batch["texts"])

    def joint_width(self, model: Any) -> int:
        return model.sentence.width(model.config.layer.hidden_size)

    def joint_loss(self, examples: Examples, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.contrastive_loss.with_gradient(outputs, *on_device(examples["texts"], outputs.device))

    def score(self, examples: Examples, outputs: Tensor) -> Scores:
        """The loss is that of batches as large as the run's."""
        texts, total = examples["texts"], outputs.new_zeros(())
        order = Order(examples.count, self.batch_size, seed=0)
        for rows in map(order.rows, range(order.steps_per_epoch)):
            sequences = runs(texts.offsets[rows], texts.lengths[rows])
            total += len(rows) * self.contrastive_loss(outputs[sequences], *on_device(texts.take(rows), outputs.device))
        details = []
        for size in self.contrastive_loss.sizes:
            found = score_retrieval(outputs[:, :size], texts)
            details.append(
                f"The first {size} dimensions: recall_at_1 {found['recall_at_1']:.4f}  mrr {found['mrr']:.4f}"
            )
        return Scores({"loss": total.item() / examples.count, **score_retrieval(outputs, texts)}, details)

    def rows_to_predict(self, part: Part, keep: Sequence[str] = ()) -> Iterator[Row]:
        data = self.data
        return cells_to_predict(part, data, [cells.Column(data, "text_column", "text", *_ANCHOR_COLUMNS)], keep)

    def prepare(self, rows: Sequence[Row]) -> Examples:
        return self._sequences([row[0] for row in rows], [self._prompt_to_predict], np.zeros(len(rows), int))

    def arrays(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self._recipe.model.get("truncate_dim")]

    def answers(self, rows: Sequence[Row], examples: Examples, outputs: Tensor) -> Answers:
        return {"embedding": rounded(self.arrays(outputs))}


def on_device(texts: Ragged, device: torch.device) -> tuple[Tensor, Tensor]:
    """The `anchors` and `texts` of the loss, for examples that are in no one batch."""
    anchors, numbers = (
        torch.from_numpy(one).to(device, non_blocking=True) for one in (texts.offsets[:-1], texts.values)
    )
    return anchors, numbers


TASK = Embed
