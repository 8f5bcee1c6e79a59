"""Embeds texts."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from bert_engine.data.batches import BatchShape, PackedBatch, Padded
from bert_engine.data.examples import cells
from bert_engine.data.examples.examples import Examples, Ragged, runs
from bert_engine.data.examples.unlabelled import cells_to_predict
from bert_engine.data.files import Part
from bert_engine.data.files.records import JOIN
from bert_engine.data.search.columns import DOCUMENT_NAMES, QUERY_NAMES
from bert_engine.data.search.corpus import JudgedCorpus
from bert_engine.data.search.rows import QueryRow, Signal
from bert_engine.data.search.runs import Run
from bert_engine.metrics import Scores
from bert_engine.metrics.ranking import score_run
from bert_engine.metrics.retrieval import POOL_ROWS
from bert_engine.models.config import EncoderConfig
from bert_engine.support.errors import UserError
from bert_engine.tasks.answers import Answers, rounded
from bert_engine.tasks.base import Row, WeightFiles
from bert_engine.tasks.embed import encoding, objective, scoring
from bert_engine.tasks.embed.config import EmbedConfig
from bert_engine.tasks.embed.searching import OutputsOf, Searchable
from bert_engine.tasks.search.base import FILE_KEYS, ROW_KEYS, SearchTask, describe_metrics, number_texts
from bert_engine.tasks.search.head import SentenceHead, split_state
from bert_engine.tasks.search.judged import is_corpus
from bert_engine.tasks.search.recipe import DOCUMENT_PROMPTS, ROLES, Recipe
from bert_engine.tasks.search.sets import DataSet, Fitting


class Embed(SearchTask[EmbedConfig]):
    """An example's sequences are its query and then its documents."""

    head = "none"
    metric = "mrr"
    takes_prompts, sequences_a_pair = True, 2
    prediction_keys = ("task.prompt_name", "task.pooling", "task.truncate_dim")
    evaluation_keys = (*ROW_KEYS, "data.pair_column", "task.scale", "task.matryoshka", "train.batch_size")
    unstored_prediction_keys = ("task.query_prompt", "task.document_prompt")  # The model's own files have them.
    unstored_evaluation_keys = FILE_KEYS

    def __post_init__(self) -> None:
        super().__post_init__()
        config, self.recipe = self.config, Recipe.of_embedder(self.source.folder, self.config.pooling, self.source.name)
        self.objective = objective.Objective(config.scale, sorted(set(config.matryoshka), reverse=True))
        self.prompts = encoding.Prompts(config, self.recipe)
        self.similarity = "cosine" if self.trains else self.recipe.model.get("similarity_fn_name") or "cosine"
        self._limits = {role: self.recipe.length_of(role, self.data.seq_length) for role in ROLES}
        self._truncate_dim = config.truncate_dim or self.recipe.model.get("truncate_dim")

    @classmethod
    def default_seq_length(cls, folder: Path) -> int | None:
        return Recipe.max_length_of(folder)

    def tokenize(self, rows: Sequence[QueryRow], numbers: dict[bytes, int]) -> Examples:
        texts = [text for row in rows for text in (row.query, *row.documents)]
        counts, usual = np.array([1 + len(row.documents) for row in rows]), self.prompts.of_role
        is_query, places = runs(0, counts) == 0, {usual["document"]: 0}
        prompt_of = np.zeros(len(texts), int)
        prompt_of[is_query] = [places.setdefault(row.prompt or usual["query"], len(places)) for row in rows]
        limits = np.where(is_query, self._limits["query"], self._limits["document"])
        sequences = self._sequences(texts, list(places), prompt_of, limits)
        # Texts are the same if the model cannot tell them apart, prompts aside.
        is_plain = usual["query"] == usual["document"] and not any(row.prompt for row in rows)
        bare = sequences["ids"] if is_plain else self.framer.encode_start(texts)
        sequences["texts"] = Ragged.cut(number_texts(bare, numbers))
        return Examples({name: column.grouped(counts) for name, column in sequences.items()})

    def tokenize_as(self, texts: Sequence[str], role: str) -> Examples:
        """Returns an example for each text, as a query or as a document."""
        limits = np.full(len(texts), self._limits[role])
        return self._sequences(texts, [self.prompts.of_role[role]], np.zeros(len(texts), int), limits)

    def _sequences(
        self, texts: Sequence[str], prompts: Sequence[str], prompt_of: np.ndarray, limits: np.ndarray
    ) -> Examples:
        tokens = self.framer.encode_start(self.lowered(encoding.prefixed(texts, prompts, prompt_of)))
        return self.with_skipped(encoding.frame(self.framer, tokens, limits), prompts, prompt_of)

    def losses_for(self, found: DataSet) -> Fitting:
        return objective.FITTING

    def take_on(self, sets: Sequence[DataSet], prompts: set[str | None]) -> None:
        """Where all rows bring the same prompt, it becomes the model's query prompt."""
        if prompts != {None} and self.config.query_prompt is not None:
            raise UserError("the rows have prompts; leave out task.query_prompt, or set data.ignore_columns=[prompt]")
        if len(prompts) == 1 and (prompt := next(iter(prompts))):
            self.prompts = encoding.Prompts(self.config.model_copy(update={"query_prompt": prompt}), self.recipe)

    def idle_keys(self) -> dict[str, str]:
        unscaled = {one.loss for one in self.learned} == {"contrastive"}
        return super().idle_keys() | ({"task.scale": "with the contrastive loss"} if unscaled else {})

    def check_keys(self, parts: Sequence[Part], given: Collection[str]) -> None:
        if "task.prompt_name" in given and self.config.prompt_name:
            raise UserError(
                "task.prompt_name has no effect on scores, for which queries and documents get their own prompts; "
                "leave it out, or set task.query_prompt and task.document_prompt"
            )
        super().check_keys(parts, given)

    def source_competes(self, metrics: Mapping[str, float]) -> bool:
        """Mined negatives are those that the source ranks below the positive, so their ranking would flatter it."""
        flattered = self._has_negatives and any(name.endswith("mrr") for name in metrics)
        return bool(self.recipe.folder) and not self.config.matryoshka and not flattered

    def read_corpus(self, corpus: JudgedCorpus) -> Searchable | Examples:
        """A run validates many times, so it tokenizes the documents once. Otherwise they are never all in memory."""
        searchable = Searchable.of_files(corpus, self.tokenize_as)
        if not self.trains:
            return searchable
        examples = searchable.as_examples()
        self.report_cuts(corpus.name, int(examples.pop("cut").values.sum()))
        return examples

    def describe(self) -> str:
        prompts = "".join(f", the {role} prompt {prompt!r}" for role, prompt in self.prompts.of_role.items() if prompt)
        return f"embeddings, by {self.recipe.describe_pooling()} pooling{prompts}"

    def with_head(self, config: EncoderConfig) -> EncoderConfig:
        return config.with_head("none")

    def complete(self, model: Any, hidden: int) -> nn.Module:
        model.sentence = SentenceHead(self.recipe)
        width, config = model.sentence.width(hidden), self.config
        for key, size in (("matryoshka", max(config.matryoshka, default=0)), ("truncate_dim", config.truncate_dim)):
            if size and size > width:
                raise UserError(f"task.{key} must have sizes of up to {width}, as the embedding has; got {size}")
        return model

    def write_files(self, folder: Path, config: EncoderConfig) -> Mapping[str, Any]:
        own: dict[str, Any] = {"prompts": self.prompts.named, "similarity_fn_name": "cosine"}
        if not any(self.prompts.of_role.values()):
            own["default_prompt_name"] = None  # It would stand in for them.
        own |= {"truncate_dim": self._truncate_dim} if self._truncate_dim else {}
        self.recipe.write(folder, config.layer.hidden_size, self.data.seq_length, own)
        return {}

    @classmethod
    def export(cls, template: Path, state: Mapping[str, Tensor]) -> WeightFiles:
        encoder, later = split_state(Recipe.of_embedder(template), state)
        return super().export(template, encoder) | later

    def loss_tensors(self, examples: Examples, shape: BatchShape) -> Mapping[str, Padded]:
        return {**objective.loss_tensors(examples, shape), **self.output_tensors(examples, shape)}

    def outputs(self, model: Any, batch: PackedBatch) -> Tensor:
        return model.sentence.run(model, batch)

    def loss(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        return self.objective(self.outputs(model, batch), batch)

    def joint_width(self, model: Any) -> int:
        return model.sentence.width(model.config.layer.hidden_size)

    def joint_loss(self, examples: Examples, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.objective.with_gradient(outputs, objective.on_device(examples, outputs.device))

    def metric_of(self, examples: Examples, signal: Signal) -> str:
        return "spearman" if signal in scoring.HAS_LABELS else "mrr"

    def score_set(self, examples: Examples, outputs: Tensor, signal: Signal) -> Scores:
        metrics, details = scoring.score_vectors(examples, self.arrays(outputs), signal, self.similarity), []
        if "mrr" in metrics and examples.count > POOL_ROWS:
            details.append(f"Each query is ranked among the documents of a pool of about {POOL_ROWS:,} rows or fewer")
        for size in self.objective.sizes:
            found = scoring.score_vectors(examples, outputs[:, :size], signal, self.similarity)
            details.append(_describe_size(size, found))
        return Scores(
            {"loss": scoring.mean_loss(self.objective, examples, outputs, self.batch_size), **metrics}, details
        )

    def evaluate(self, data: Any, outputs_of: OutputsOf) -> Scores:
        if isinstance(data, Examples) and not is_corpus(data):
            return super().evaluate(data, outputs_of)
        corpus = Searchable.of_examples(data) if isinstance(data, Examples) else data
        sizes, judged = self.objective.sizes, corpus.judgements
        run, *shorter = self.search(corpus, outputs_of, self.config.ignore_identical_ids, sizes)
        details = [_describe_size(size, score_run(one, judged)) for size, one in zip(sizes, shorter, strict=True)]
        scale = self.config.scale if self.similarity == "cosine" else 1
        return self.score_found(run, judged, scale)._replace(details=details)

    def search(
        self, corpus: Searchable, outputs_of: OutputsOf, ignore_identical_ids: bool, sizes: Sequence[int] = ()
    ) -> list[Run]:
        """Returns the run of the embedding as it is predicted, and one for each of `sizes`."""
        found = corpus.search(outputs_of, (self._truncate_dim, *sizes), self.similarity, ignore_identical_ids)
        self.report_cuts(f"The corpus of {len(corpus.names):,} documents", corpus.cut)
        return found

    def with_prompt(self, name: str) -> "Embed":
        """Returns a copy that predicts under the prompt of that name."""
        task = copy.copy(self)
        task.config = self.config.model_copy(update={"prompt_name": name})
        task.prompts = encoding.Prompts(task.config, self.recipe)
        return task

    def text_choices(self) -> Sequence[str]:
        """The model's `data.text_column` is that of its queries. A document has its title, as in a corpus."""
        queries = (self.data.text_column, "text", *QUERY_NAMES)
        documents = (*filter(None, [self.data.pair_column]), f"title{JOIN}text", *DOCUMENT_NAMES)
        return (*documents, *queries) if self.config.prompt_name in DOCUMENT_PROMPTS else (*queries, *documents)

    def rows_to_predict(self, part: Part, keep: Sequence[str] = ()) -> Iterator[Row]:
        self.prompts.check_all_used()
        return cells_to_predict(part, self.data, [cells.Column(self.data, "text_column")], keep)

    def prepare(self, rows: Sequence[Row]) -> Examples:
        limits = np.full(len(rows), self._limits.get(self.config.prompt_name or "", self.framer.limit))
        return self._sequences([row[0] for row in rows], [self.prompts.to_predict()], np.zeros(len(rows), int), limits)

    def arrays(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self._truncate_dim]

    def answers(self, rows: Sequence[Row], examples: Examples, outputs: Tensor) -> Answers:
        return {"embedding": rounded(self.arrays(outputs))}


def _describe_size(size: int, metrics: Mapping[str, float]) -> str:
    return f"The first {size} dimensions: {describe_metrics(metrics)}"


TASK = Embed
