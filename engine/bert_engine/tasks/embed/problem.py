"""Embeds texts."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bert_engine.data.examples import cells
from bert_engine.data.examples.examples import Examples, Ragged, runs
from bert_engine.data.examples.packing import Packed, Section, Shape
from bert_engine.data.examples.sampling import Order
from bert_engine.data.files import Part, Table
from bert_engine.losses.in_batch import ContrastiveLoss
from bert_engine.metrics.retrieval import score_retrieval
from bert_engine.models.config import EncoderConfig
from bert_engine.support.errors import UserError
from bert_engine.tasks.base import Problem, Row, join_examples, rounded
from bert_engine.tasks.embed.config import Config
from bert_engine.tasks.embed.head import TORCH_FILE, SentenceHead, dense_files
from bert_engine.tasks.embed.recipe import Recipe
from bert_engine.training import export
from bert_engine.training.datasets.base import Scores

_ANCHOR_COLUMNS = ("anchor", "query", "question", "text")
_POSITIVE_COLUMNS = ("positive", "document", "passage", "answer", "pair")
_NEGATIVE_COLUMN = re.compile(r"(hard_)?negatives?(_?[0-9]+)?", re.IGNORECASE)


class Embed(Problem[Config]):
    """An example's sequences are its anchor, its positive and its negatives. `texts` has a number for each."""

    head = "none"
    metric = "mrr"
    gives_arrays = True
    width: int  # of an embedding, once a model is complete

    def __post_init__(self) -> None:
        super().__post_init__()
        task, self._recipe = self.config.task, Recipe.read(self.start.folder)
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

    def read_examples(self, parts: Sequence[Part]) -> Examples:
        numbers: dict[bytes, int] = {}
        rows = (row for part in parts for row in self._pairs(part))
        examples = join_examples((self._examples(chunk, numbers) for chunk in cells.in_chunks(rows)), parts)
        if self.learns and self.config.train.batch_size < 2 and not self._negative_columns:
            raise UserError("train.batch_size must be at least 2, since a pair's negatives are the other pairs")
        return examples

    def _pairs(self, part: Part) -> Iterator[list[str]]:
        data = self.config.data
        pair = (
            cells.Column(data, "text_column", *_ANCHOR_COLUMNS),
            cells.Column(data, "pair_column", *_POSITIVE_COLUMNS),
        )
        found, wanted = cells.open_columns(part, data, *pair)
        table, empty = cells.require_table(found, part), []
        wanted |= {f"task.negative_columns[{index}]": name for index, name in enumerate(self._negatives_in(table))}
        for record in table.records(wanted):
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

    def _negatives_in(self, table: Table) -> Sequence[str]:
        """A validation file may lack those that training has."""
        given = self.config.task.negative_columns
        usual = [name for name in table.columns if _NEGATIVE_COLUMN.fullmatch(name.strip())]
        if self.learns:
            self._negative_columns = list(usual if given is None else given)
            return self._negative_columns
        return usual if given is None else [name for name in given if name in table.columns]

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
        self.width = width = model.sentence.width(hidden)
        if (largest := max(self.config.task.matryoshka, default=0)) > width:
            raise UserError(f"task.matryoshka must have sizes of up to {width}, as the embedding has; got {largest}")
        return model

    def write_files(self, folder: Path, config: EncoderConfig) -> Mapping[str, Any]:
        self._recipe.write(folder, config.layer.hidden_size, self.config.data.seq_length, self._given_prompts)
        # A file of the source's weights must not lie beside the trained ones.
        for name, weights in dense_files(self._recipe, SentenceHead(self._recipe).state_dict()).items():
            export.save_tensors(weights, folder / name)
            (folder / name).with_name(TORCH_FILE).unlink(missing_ok=True)
        return {}

    def output_sections(self, examples: Examples, shape: Shape) -> Mapping[str, Section]:
        return {"skipped": Section(examples["skipped"].values, shape.sequences, 0)} if "skipped" in examples else {}

    def loss_sections(self, examples: Examples, shape: Shape) -> Mapping[str, Section]:
        texts = examples["texts"]
        own = {"anchors": Section(texts.offsets[:-1], shape.examples), "texts": Section(texts.values, shape.sequences)}
        return {**own, **self.output_sections(examples, shape)}

    def outputs(self, model: Any, batch: Packed) -> Tensor:
        return model.sentence(batch.through(model), batch)

    def loss(self, model: nn.Module, batch: Packed) -> Tensor:
        return self.contrastive_loss(self.outputs(model, batch), batch["anchors"], batch["texts"])

    def score(self, examples: Examples, outputs: Tensor) -> Scores:
        """The loss is that of batches as large as the run's."""
        texts, total = examples["texts"], outputs.new_zeros(())
        order = Order(examples.count, self.config.train.batch_size, seed=0)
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

    def rows_to_predict(self, part: Part) -> Iterator[Row]:
        data = self.config.data
        return cells.cells_to_predict(part, data, cells.Column(data, "text_column", "text", *_ANCHOR_COLUMNS))

    def prepare(self, rows: Sequence[Row]) -> Examples:
        return self._sequences([text for (text,) in rows], [self._prompt_to_predict], np.zeros(len(rows), int))

    def arrays(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self._recipe.model.get("truncate_dim")]

    def answers(self, rows: Sequence[Row], examples: Examples, outputs: Tensor) -> Iterable[Mapping[str, Any]]:
        return ({"embedding": row} for row in rounded(self.arrays(outputs)))


def on_device(texts: Ragged, device: torch.device) -> tuple[Tensor, Tensor]:
    """The `anchors` and `texts` of the loss, for examples that are in no one batch."""
    anchors, numbers = (
        torch.from_numpy(one).to(device, non_blocking=True) for one in (texts.offsets[:-1], texts.values)
    )
    return anchors, numbers
