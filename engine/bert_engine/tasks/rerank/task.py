"""Scores a query and a document together."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from bert_engine.data.batches import BatchShape, PackedBatch, Padded
from bert_engine.data.config import DataConfig
from bert_engine.data.examples.cells import as_text
from bert_engine.data.examples.examples import Examples, Ragged, offsets_of
from bert_engine.data.examples.unlabelled import kept_columns
from bert_engine.data.files import Part
from bert_engine.data.search.columns import open_pairs
from bert_engine.data.search.corpus import JudgedCorpus
from bert_engine.data.search.rows import QueryRow, Signal
from bert_engine.metrics import Scores
from bert_engine.models.config import EncoderConfig
from bert_engine.support.errors import UserError
from bert_engine.support.progress import progress
from bert_engine.tasks.answers import Answers, rounded
from bert_engine.tasks.base import Row, WeightFiles, name_parts
from bert_engine.tasks.rerank import candidates, objective, scoring
from bert_engine.tasks.rerank.chat import ChatFramer
from bert_engine.tasks.rerank.config import RerankConfig
from bert_engine.tasks.scale import Scale, has_bias
from bert_engine.tasks.search.base import FILE_KEYS, ROW_KEYS, SearchTask, number_texts
from bert_engine.tasks.search.cross_encoders import IDENTITY, SIGMOID, saved_activation
from bert_engine.tasks.search.head import SentenceHead, activation_named, split_state
from bert_engine.tasks.search.judged import is_corpus
from bert_engine.tasks.search.recipe import Recipe, generates
from bert_engine.tasks.search.sets import DataSet, Fitting

_PAIRS_AT_ONCE = 2048  # between two moves of the progress bar


class Rerank(SearchTask[RerankConfig]):
    """An example has a sequence for each of its documents, which begins with the query."""

    head = "classify"
    metric = "ndcg_at_10"
    takes_prompts, sequences_a_pair = False, 1
    prediction_keys = ("data.pair_column",)
    evaluation_keys = ROW_KEYS
    unstored_evaluation_keys = (*FILE_KEYS, "task.first_stage")
    _scale = Scale()  # of the head in a run under the squared error

    def __post_init__(self) -> None:
        super().__post_init__()
        self.recipe = Recipe.of_cross_encoder(self.source.folder)
        self.keeps_head = self._source_outputs() == 1
        self._outputs = 1 if self.trains else self._source_outputs()
        saved = saved_activation(self.source.folder) if self._outputs == self._source_outputs() else None
        self._activation = saved or (SIGMOID if self._outputs == 1 else IDENTITY)
        self.activate = activation_named(self._activation, self.source.name)

    def _source_outputs(self) -> int:
        return len(self.source.labels)

    @classmethod
    def for_model(cls, folder: Path | None) -> type["Rerank"]:
        recipe = Recipe.of_cross_encoder(folder)
        if recipe.scores_by_tokens or (folder and not recipe.folder and generates(folder)):
            return DecoderRerank
        return PooledRerank if recipe.pooling else Rerank

    @classmethod
    def default_seq_length(cls, folder: Path) -> int | None:
        return Recipe.of_cross_encoder(folder).max_length

    def tokenize(self, rows: Sequence[QueryRow], numbers: dict[bytes, int]) -> Examples:
        counts = np.array([len(row.documents) for row in rows])
        pairs = self._as_read([row.query for row in rows], [text for row in rows for text in row.documents])
        queries, documents = map(self.framer.encode_start, pairs)
        sequences = self._frame_lists(rows, queries.take(np.repeat(np.arange(len(rows)), counts)), documents)
        texts = np.insert(number_texts(documents, numbers), offsets_of(counts)[:-1], number_texts(queries, numbers))
        grouped = {name: column.grouped(counts) for name, column in sequences.items()}
        return Examples(grouped, texts=Ragged.cut(texts, counts + 1))

    def _frame_lists(self, rows: Sequence[QueryRow], queries: Ragged, documents: Ragged) -> Examples:
        """Takes the tokens of each pair that the rows have."""
        return self._marked(self.framer.frame(queries, documents))

    def _as_read(self, queries: Sequence[str], documents: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
        prompt = self.recipe.default_prompt
        return self.lowered([prompt + query for query in queries]), self.lowered(documents)

    def _marked(self, sequences: Examples) -> Examples:
        return self.with_skipped(sequences, [self.recipe.default_prompt], np.zeros(sequences.count, int))

    def losses_for(self, found: DataSet) -> Fitting:
        return objective.fitting(found)

    def arranged(self, found: DataSet) -> DataSet:
        return objective.arranged(found)

    def take_on(self, sets: Sequence[DataSet], prompts: set[str | None]) -> None:
        """The squared error trains the scores themselves, which no activation may then change."""
        if self.config.first_stage and not getattr(self.data, "valid_sources", None):
            raise UserError("task.first_stage is for validating on a corpus; name one as data.valid, or leave it out")
        if any(one.loss == "mse" for one in sets):
            self._activation, self.activate = IDENTITY, nn.Identity()

    def read(self, parts: Sequence[Part]) -> Examples:
        if self._outputs != 1:
            raise UserError(f"{self.source.name} has {self._outputs} outputs, and ranking needs one; use `predict`")
        examples = super().read(parts)
        if not is_corpus(examples) and not scoring.can_score(examples):
            raise UserError(
                f"all pairs of {name_parts(parts)} match equally well, so any order of them is right; name their "
                "labels as data.label_column, or add negatives with `bert-engine mine`"
            )
        return examples

    def read_corpus(self, corpus: JudgedCorpus) -> Examples:
        return candidates.read_candidates(self, corpus)

    def fitted(self, train: Examples) -> "Rerank":
        """The loss stays in the scores' own units, and only the head works in standard ones."""
        task, targets = copy.copy(self), objective.squared_targets(train)[1]
        if len(targets) and self.head == "classify":
            task._scale = Scale.of(targets, centred=has_bias(self.source.folder))
        return task

    def describe(self) -> str:
        return "a score for each pair of a query and a document"

    def with_head(self, config: EncoderConfig) -> EncoderConfig:
        """transformers' pipeline applies a sigmoid to a single output, unless that is a regression's."""
        labels = self.source.labels if self.keeps_head else ("score",)
        return config.with_head("classify", labels, "regression" if self._activation == IDENTITY else None)

    def complete(self, model: Any, hidden: int) -> nn.Module:
        if self.keeps_head and self._scale != Scale():
            self._scale.unfold(model.classifier)
        return model

    def fit_kept_head(self, model: Any, sample: Examples, outputs_of: Callable[[Any], Tensor]) -> None:
        chosen, targets = objective.squared_targets(sample)
        if self._scale != Scale() and len(chosen) > 1:
            outputs = (outputs_of(sample)[chosen, 0].numpy() - self._scale.mean) / self._scale.std
            self._scale.fit(model.classifier, outputs, targets, self.source.name, self.report)

    @classmethod
    def finished(cls, template: Path, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return Scale.read(template).folded(state)

    def write_files(self, folder: Path, config: EncoderConfig) -> Mapping[str, Any]:
        if self._scale != Scale():
            self._scale.write(folder)
        if self.recipe.folder:
            own = {"activation_fn": self._activation}
            self.recipe.write(folder, config.layer.hidden_size, self.data.seq_length, own)
        return {"sentence_transformers": {"activation_fn": self._activation}}

    @classmethod
    def export(cls, template: Path, state: Mapping[str, Tensor]) -> WeightFiles:
        encoder, later = split_state(Recipe.of_cross_encoder(template), state)
        return super().export(template, encoder) | later

    def loss_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        return {**objective.loss_tensors(examples, shape), **self.output_tensors(examples, shape)}

    def weight(self, examples: Examples) -> np.ndarray:
        return objective.weights(examples)

    def outputs(self, model: Any, batch: PackedBatch) -> Tensor:
        logits = batch.through(model)
        return logits if self._scale == Scale() else logits * self._scale.std + self._scale.mean

    def loss(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        return objective.loss(self.outputs(model, batch), batch)

    def metric_of(self, examples: Examples, signal: Signal) -> str:
        return "ndcg_at_10" if scoring.can_rank(examples, signal) else "spearman"

    def score_set(self, examples: Examples, outputs: Tensor, signal: Signal) -> Scores:
        logits = outputs.cpu()
        scores = scoring.score_rows(examples, logits[:, 0].numpy(), signal)
        return scores._replace(metrics={"loss": objective.mean_loss(examples, logits), **scores.metrics})

    def evaluate(self, data: Any, outputs_of: Callable[[Any], Tensor]) -> Scores:
        """On a corpus the logits rank, since a sigmoid would make ties of the best."""
        if not is_corpus(data):
            return super().evaluate(data, outputs_of)
        pairs, logits = data.without("names", "judged"), []
        with progress("Reranking", pairs.count, not isinstance(self.data, DataConfig), unit="pairs") as advance:
            for start in range(0, pairs.count, _PAIRS_AT_ONCE):
                own = range(start, min(start + _PAIRS_AT_ONCE, pairs.count))
                logits += outputs_of(pairs.take(own))[:, 0].nan_to_num().tolist()
                advance(len(own))
        return self.score_found(*candidates.reranked(data, logits), scale=1)

    def with_texts(self, count: int) -> "Rerank":
        if count != 2:
            raise UserError(f"{self.source.name} takes a query and a document, as a tuple, for each row; got {count}")
        return self

    def rows_to_predict(self, part: Part, keep: Sequence[str] = ()) -> Iterator[Row]:
        table, wanted = open_pairs(part, self.data, keep_blank=True)
        kept = kept_columns(table, keep)
        for record in table.records(wanted | kept, optional=kept):
            if record.values[1] is None:
                raise UserError(
                    f"{record.place}: the row has no second text, which a reranker needs; mend or remove it"
                )
            texts = (as_text(value, record, key) for value, key in zip(record.values, wanted, strict=False))
            yield [*texts, *record.values[2:]]

    def prepare(self, rows: Sequence[Row]) -> Examples:
        return self._marked(self.framer.frame_texts(*self._as_read([row[0] for row in rows], [row[1] for row in rows])))

    def answers(self, rows: Sequence[Row], examples: Examples, outputs: Tensor) -> Answers:
        scores = rounded(self.activate(outputs))
        return {"score": scores[:, 0]} if self._outputs == 1 else {"scores": scores}


class PooledRerank(Rerank):
    """A cross-encoder made of modules: a bare encoder, a Pooling, and a last Dense that gives the scores."""

    head = "none"

    def _source_outputs(self) -> int:
        return self.recipe.later[-1].settings["out_features"]

    def with_head(self, config: EncoderConfig) -> EncoderConfig:
        if not self.keeps_head:
            raise UserError(f"{self.source.name} has {self._source_outputs()} outputs; rerank trains models of one")
        return config.with_head("none")

    def complete(self, model: Any, hidden: int) -> nn.Module:
        model.sentence = SentenceHead(self.recipe)
        return model

    def outputs(self, model: Any, batch: PackedBatch) -> Tensor:
        return model.sentence.run(model, batch)


class DecoderRerank(Rerank):
    """A decoder that reads the pair in its prompt, and scores it by the logit of "yes" less that of "no"."""

    head = "logit_score"

    def __post_init__(self) -> None:
        super().__post_init__()
        may_chat = not self.recipe.folder or "message" in (self.recipe.encoder.get("modality_config") or ())
        self._chat = None
        if may_chat and self.tokenizer.transformers.chat_template:
            self._chat = ChatFramer(self.tokenizer, self.data.seq_length, self.recipe.default_prompt)

    def _source_outputs(self) -> int:
        return 1

    def _frame_lists(self, rows: Sequence[QueryRow], queries: Ragged, documents: Ragged) -> Examples:
        return self.prepare([(row.query, text) for row in rows for text in row.documents])

    def prepare(self, rows: Sequence[Row]) -> Examples:
        if self._chat is None:
            return super().prepare(rows)
        return self._chat.frame(self.lowered([row[0] for row in rows]), self.lowered([row[1] for row in rows]))

    def with_head(self, config: EncoderConfig) -> EncoderConfig:
        return config.with_head("logit_score")

    def complete(self, model: Any, hidden: int) -> nn.Module:
        model.score_by(*self.answer_tokens())
        return model

    def answer_tokens(self) -> Sequence[int | None]:
        """Returns the id of the token that speaks for a pair, and that of the one against it, if there is one."""
        if self.recipe.scores_by_tokens:
            return [self.recipe.modules[-1].settings.get(key) for key in ("true_token_id", "false_token_id")]
        vocabulary = self.tokenizer.get_vocab()
        if not {"yes", "no"} <= vocabulary.keys():
            raise UserError(f"{self.source.name} has no tokens `yes` and `no`; name its own in a LogitScore module")
        return vocabulary["yes"], vocabulary["no"]


TASK = Rerank
