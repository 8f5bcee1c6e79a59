"""Masked LM as a run's task."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bert_engine.data.batches import Batch, Batches, validation_batches
from bert_engine.data.corpus import Corpus, prepare_corpus
from bert_engine.data.fingerprints import Fingerprints
from bert_engine.models.config import EncoderConfig
from bert_engine.models.heads.masked_lm import Bert
from bert_engine.models.huggingface import hf_config
from bert_engine.models.huggingface.hf_weights import as_hugging_face
from bert_engine.models.huggingface.pretrained import CONFIG_FILE, WEIGHTS_FILE, Pretrained
from bert_engine.native import extension
from bert_engine.tasks.masked_lm import scoring
from bert_engine.tasks.masked_lm.config import Config
from bert_engine.tasks.masked_lm.fill_mask import describe_guesses
from bert_engine.tasks.masked_lm.sizing import with_micro_batch
from bert_engine.training import export, origin
from bert_engine.training.datasets.base import Report, Scores, Task, WeightFiles
from bert_engine.training.folder import RunFolder
from bert_engine.training.steps import Step, Validator


class MaskedLM(Task[Config]):
    def __init__(self, config: Config, corpus: Corpus, described: EncoderConfig) -> None:
        super().__init__(with_micro_batch(config), corpus.fingerprints)
        self._corpus, self._described = corpus, described
        self.chance_loss = math.log(corpus.tokenizer.vocab_size)
        # Two means cannot share one weight, so a step must then know its counts before it starts.
        self.looks_ahead = pairs = config.model.next_sentence
        self._valid = validation_batches(corpus.valid, corpus.tokenizer, config.data, next_sentence=pairs)
        self._train = Batches(
            corpus.train,
            corpus.tokenizer,
            config.data,
            batch_size=config.train.batch_size,
            seed=config.engine.seed,
            next_sentence=pairs,
        )

    @classmethod
    def begin(
        cls, config: Config, source: Pretrained | None, folder: RunFolder, report: Report
    ) -> tuple["MaskedLM", nn.Module]:
        model = None
        carried: dict[str, Tensor] = {}
        if source:
            described = origin.continued(config, source.config, origin.check_tokenizer(config, source))
            model, carried = origin.take_weights(source, _with_heads(config, described), report)
        tokenizer = source.folder if source else None
        corpus = prepare_corpus(
            config.data, folder.path, default_tokenizer=tokenizer, report=report, show_progress=True
        )
        model = model or from_nothing(config, corpus)
        if not hf_config.fits_transformers(model.config):
            report(
                f"transformers has no BERT with model.activation {config.model.activation}, so {folder.model} will be "
                "in bert-engine's own layout, which model.init_from and fill-mask read"
            )
        with folder.new_template() as template:
            settings = hf_config.to_json(model.config, source.settings if source else {})
            (template / CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n")
            corpus.tokenizer.save(template, model.config.max_length)
            export.carry(template, carried)
            if source:
                export.copy_sentence_transformers_files(source.folder, template)
        return cls(config, corpus, model.config), model

    @classmethod
    def reopen(cls, config: Config, folder: RunFolder, fingerprints: Fingerprints, report: Report) -> "MaskedLM":
        corpus = prepare_corpus(
            config.data,
            folder.path,
            default_tokenizer=folder.template,
            resuming=fingerprints,
            report=report,
            show_progress=True,
        )
        return cls(config, corpus, _with_heads(config, Pretrained.find(folder.template).config))

    def new_model(self) -> nn.Module:
        return Bert(self._described, draw=False)

    @classmethod
    def export(cls, template: Path, state: Mapping[str, Tensor]) -> WeightFiles:
        return {WEIGHTS_FILE: as_hugging_face(state, Pretrained.find(template).config)}

    def steps_for(self, epochs: float) -> int:
        return math.ceil(epochs * self._train.rows_per_epoch / self.config.train.batch_size)

    def batch(self, step: int, rows: range) -> Batch:
        batch = self._train.batch(step, rows)
        device = self.config.engine.device
        # torch's attention backward takes the memory of 128 tokens for each piece, also for an empty one.
        in_library = device.startswith("cuda") and not extension().uses_hopper(torch.device(device))
        return batch.with_few_empty_pieces() if in_library else batch

    def train(self, step: Step) -> None:
        if self.looks_ahead:
            self._train_with_pairs(step)
            return
        expected = step.rows * self.config.data.seq_length * self.config.data.mask_ratio
        for batch in step:
            step.learn(self.loss, batch, share=batch.masked_tokens / expected)

    def _train_with_pairs(self, step: Step) -> None:
        own = [(batch.masked_tokens, batch.pairs) for batch in step.batches]
        totals = [sum(counts) for counts in zip(*itertools.chain(*step.world.gather(own)), strict=True)]
        for batch in step:
            share, counts = batch.shape.tokens // batch.max_seqlen / step.rows, (batch.masked_tokens, batch.pairs)
            factors = [count / max(total, 1) / share for count, total in zip(counts, totals, strict=True)]
            step.learn(self.loss, batch, torch.tensor(factors, pin_memory=batch.buffer.is_pinned()), share=share)

    def loss(self, model: nn.Module, batch: Batch, factors: Tensor | None = None) -> Tensor:
        output = scoring.run_model(model, batch)
        if factors is None or output.next_sentence is None:
            return output.loss
        return output.masked_lm.loss * factors[0] + output.next_sentence.loss * factors[1]

    def validate(self, validator: Validator) -> Scores:
        return Scores(scoring.score(validator, self._valid))

    def describe_length(self) -> str:
        steps, rows = self.config.total_steps, self.config.train.batch_size
        epochs = steps * rows / self._train.rows_per_epoch
        return f"{steps:,} steps of {rows:,} x {self.config.data.seq_length} tokens, {epochs:,.2f} epochs"

    def describe_scores(self, metrics: Mapping[str, float]) -> str:
        text = f"validation loss {metrics['valid_loss']:.4f}  masked-token accuracy {metrics['valid_accuracy']:.1%}"
        if "valid_next_sentence_accuracy" in metrics:
            text += f"  next-sentence accuracy {metrics['valid_next_sentence_accuracy']:.1%}"
        return text

    def opening_lines(self) -> Iterable[str]:
        yield f"Guessing by word frequency alone has a validation loss of {self._corpus.frequency_loss():.4f}"

    def closing_lines(self, model: Any) -> Iterable[str]:
        return describe_guesses(model, self._corpus.tokenizer, self._valid)


def from_nothing(config: Config, corpus: Corpus) -> Bert:
    model = Bert(origin.from_scratch(config, corpus.tokenizer))
    if config.task.decoder_bias == "frequencies" and model.word_bias is not None:
        model.word_bias.detach()[: corpus.tokenizer.vocab_size] = torch.from_numpy(corpus.log_frequencies())
    return model


def _with_heads(config: Config, described: EncoderConfig) -> EncoderConfig:
    return replace(described.with_head("masked_lm"), next_sentence=config.model.next_sentence)


TASK = MaskedLM
