"""Guesses masked tokens."""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bert_engine.data.batches import Batches, BatchShape, PackedBatch, Padded, validation_batches
from bert_engine.data.examples.cells import Column
from bert_engine.data.examples.examples import Examples, Ragged
from bert_engine.data.examples.unlabelled import cells_to_predict
from bert_engine.data.files import Part, Text, TextOptions
from bert_engine.data.store.spool import Spool
from bert_engine.data.store.tokenizing import ChunkReader, tokenize
from bert_engine.data.store.tokens import TokenStore, write_store
from bert_engine.metrics import Scores
from bert_engine.models.config import EncoderConfig
from bert_engine.models.encoder import Tokens
from bert_engine.models.heads.masked_lm import BertOutput
from bert_engine.models.huggingface import hf_config
from bert_engine.models.huggingface.sentence_files import copy_sentence_files
from bert_engine.support.errors import UserError
from bert_engine.tasks.answers import Answers, Plain
from bert_engine.tasks.base import PRETRAINING_KEYS, Row, Task, name_parts
from bert_engine.tasks.masked_lm.config import MaskedLMConfig

_LABELS = ("masked_positions", "labels", "piece_starts", "next_sentence_labels")


@dataclass(eq=False)
class MaskedLM(Task[MaskedLMConfig]):
    """It scores `Batches`, which are masked at random, and predicts for texts with typed masks."""

    next_sentence: bool = False
    top: int = 5  # guesses for each mask

    head = "masked_lm"
    metric = None
    data_keys = PRETRAINING_KEYS
    evaluation_keys = ("data.documents", "data.mask_ratio", "data.valid_mask_ratio", "data.whole_word_mask")

    def read(self, parts: Sequence[Part]) -> Batches:
        options = TextOptions(self.data.text_column, self.data.documents, self.data.dialect)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # The store's maps outlive its files.
            spool = Spool(Path(scratch, "spool"), self.tokenizer)
            tokenize(
                ChunkReader([[Text(part, options) for part in parts]], lambda _: None), self.tokenizer, spool, True
            )
            if not spool.tokens:
                raise UserError(f"there is no text in {name_parts(parts)}")
            spans = ((np.zeros_like(records["length"]), records["length"]) for records in spool.records())
            write_store(Path(scratch), self.tokenizer.vocab_size, spool.select(spans))
            return validation_batches(TokenStore(Path(scratch)), self.tokenizer, self.data)

    def describe(self) -> str:
        return "masked tokens"

    def with_head(self, config: EncoderConfig) -> EncoderConfig:
        return replace(config.with_head("masked_lm"), next_sentence=self.next_sentence)

    def write_files(self, folder: Path, config: EncoderConfig) -> Mapping[str, Any]:
        if not hf_config.fits_transformers(config):
            self.report(
                f"transformers has no BERT with model.activation {config.layer.activation}, so the model will be "
                "in bert-engine's own layout, which model.init_from and fill-mask read"
            )
        if self.source.folder:
            copy_sentence_files(self.source.folder, folder)
        return {}

    def saved_length(self, config: EncoderConfig) -> int:
        return config.max_length

    @property
    def chance_loss(self) -> float:
        return math.log(self.tokenizer.vocab_size)

    def loss(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        output = run_model(model, batch)
        if output.next_sentence is None:
            return output.loss
        weights = batch["loss_weights"]
        return output.masked_lm.loss * weights[0] + output.next_sentence.loss * weights[1]

    def pack(self, data: Batches | Examples, rows: range, shape: BatchShape | None = None) -> PackedBatch:
        return data.batch(0, rows) if isinstance(data, Batches) else super().pack(data, rows, shape)

    def output_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        masks = np.flatnonzero(examples["ids"].values == self.tokenizer.special.mask)
        return {"masked_positions": Padded(masks, len(masks))}

    def outputs(self, model: Any, batch: PackedBatch) -> Tensor:
        """With labels, [1, heads, 3]: the summed loss, the right guesses and the labels. Else each mask's logits."""
        if "labels" not in batch:
            tokens = Tokens(batch["input_ids"], batch["position_ids"], None, batch["cu_seqlens"], batch.shape.longest)
            return model.run(tokens, batch["masked_positions"]).float()
        output = run_model(model, batch)
        heads = filter(None, (output.masked_lm, output.next_sentence))
        return torch.stack([torch.stack([one.loss * one.labelled, one.correct, one.labelled]) for one in heads])[None]

    def score(self, data: Batches, outputs: Tensor) -> Scores:
        """`loss` is the masked-LM loss alone."""
        total = outputs.cpu().double().sum(0)
        means = (total[:, :2] / total[:, 2:].clamp(min=1)).tolist()
        heads = zip(("", "next_sentence_"), means, strict=False)
        return Scores({head + name: pair[at] for head, pair in heads for at, name in enumerate(("loss", "accuracy"))})

    def rows_to_predict(self, part: Part, keep: Sequence[str] = ()) -> Iterator[Row]:
        return cells_to_predict(part, self.data, [Column(self.data, "text_column")], keep)

    def prepare(self, rows: Sequence[Row]) -> Examples:
        prompts = [self.tokenizer.encode_prompt(row[0]) for row in rows]
        for row, ids in zip(rows, prompts, strict=True):
            if self.tokenizer.special.mask not in ids:
                raise UserError(f"the text needs a [MASK] to fill in; got {row[0]!r:.80}")
            if len(ids) > self.data.seq_length:
                raise UserError(f"the model takes up to {self.data.seq_length} tokens; the text has {len(ids)}")
        return as_examples(prompts)

    def answers(self, rows: Sequence[Row], examples: Examples, outputs: Tensor) -> Answers:
        words, ids = self.tokenizer.vocab_size, examples["ids"]
        best = outputs.softmax(1)[:, :words].topk(min(self.top, words))
        masks: list[list[Any]] = [[] for _ in rows]
        owners = ids.owners[ids.values == self.tokenizer.special.mask]
        for row, tokens, chances in zip(owners, best.indices.tolist(), best.values.tolist(), strict=True):
            guesses = zip(tokens, chances, strict=True)
            masks[row].append([{"token": self.tokenizer.decode([one]), "score": round(p, 7)} for one, p in guesses])
        return {"masks": Plain(masks, [[{"token": "", "score": 0.0}]])}


def run_model(model: nn.Module, batch: PackedBatch) -> BertOutput:
    return batch.through(model, *(name for name in _LABELS if name in batch))


def as_examples(sequences: Sequence[Sequence[int]]) -> Examples:
    """From ids that have their special tokens already."""
    ids = Ragged.of(sequences)
    types, cut = ids.holding(np.zeros(len(ids.values), np.int8)), Ragged.cut(np.zeros(len(ids), bool))
    return Examples(ids=ids, types=types, lengths=Ragged.cut(ids.lengths), cut=cut)


def describe_guesses(guesses: Sequence[Mapping[str, Any]]) -> str:
    return "  ".join(f"{guess['token']} {guess['score']:.1%}" for guess in guesses)


TASK = MaskedLM
