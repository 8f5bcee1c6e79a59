"""What the first process settles before training: where the run starts, on which text, and for how long."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from engine.data.batches import Batches
from engine.data.corpus import Corpus, prepare_corpus
from engine.errors import UserError
from engine.models.bert import Bert, BertConfig
from engine.models.hf_config import fits_transformers
from engine.models.pretrained import Pretrained
from engine.pretrain import export, origin
from engine.pretrain.config import RunConfig
from engine.pretrain.folder import RunFolder
from engine.pretrain.resume import Notes, Resumption, find_resumption

Report = Callable[[str], None]


@dataclass(frozen=True)
class Plan:
    """Small enough to send to the other processes."""

    config: RunConfig  # with every value resolved
    model: BertConfig
    notes: Notes
    first_step: int = 0  # that of the checkpoint to load
    finished: bool = False


def training_batches(config: RunConfig, corpus: Corpus) -> Batches:
    return Batches(
        corpus.train,
        corpus.tokenizer,
        config.data,
        batch_size=config.train.batch_size,
        seed=config.engine.seed,
        next_sentence=config.model.next_sentence,
    )


def make_plan(config: RunConfig, folder: RunFolder, report: Report) -> tuple[Plan, Bert | None]:
    """With the model where `model.init_from` has just given it its weights. A refusal changes no file of the run."""
    export.check_destination(folder.model)
    if resumption := find_resumption(folder, report):
        return _plan_the_rest(config, folder, resumption, report), None
    if export.exported_step(folder.model) is not None:
        raise UserError(f"{folder.path} holds a finished model, but no checkpoint to go on from; choose another output")
    return _plan_from_the_start(config, folder, report)


def _plan_from_the_start(config: RunConfig, folder: RunFolder, report: Report) -> tuple[Plan, Bert | None]:
    source = origin.find_source(config.model.init_from) if config.model.init_from else None
    config = origin.with_architecture(config, source.config if source else None)
    model, carried, digest = None, {}, None
    if source:
        origin.check_tokenizer(config, source)
        model = origin.new_model(origin.continued(config, source.config), config.engine.seed)
        carried, digest = origin.take_weights(model, source, report), origin.digest_weights(source)
    tokenizer = source.folder if source else None
    corpus = prepare_corpus(config.data, folder.path, default_tokenizer=tokenizer, report=report, show_progress=True)
    config = _with_steps(config, corpus)
    described = model.config if model else origin.from_scratch(config, corpus.tokenizer)
    if not fits_transformers(described):
        report(
            f"transformers has no BERT with model.activation {config.model.activation}, so {folder.model} will be in "
            "bert-engine's own layout, which model.init_from and fill-mask read"
        )
    folder.adopt()
    export.write_template(folder, described, corpus.tokenizer, source, carried)
    return Plan(config, described, Notes(config.flat(), corpus.fingerprints, digest)), model


def _plan_the_rest(config: RunConfig, folder: RunFolder, resumption: Resumption, report: Report) -> Plan:
    then, described = resumption.notes, Pretrained.find(folder.template).config
    _check_source(config, resumption)
    config = origin.with_architecture(config, described if config.model.init_from else None)
    resumption.check_config(config)
    corpus = prepare_corpus(
        config.data,
        folder.path,
        default_tokenizer=folder.template,
        resuming=then.fingerprints,
        report=report,
        show_progress=True,
    )
    config = _with_steps(config, corpus)
    resumption.check_length(config, report)
    finished = export.exported_step(folder.model) == resumption.step == config.total_steps
    notes = Notes(config.flat(), then.fingerprints, then.source_weights)
    return Plan(config, origin.continued(config, described), notes, resumption.step, finished)


def _check_source(config: RunConfig, resumption: Resumption) -> None:
    """Under its old name the source is not read again, so it may be long gone."""
    before, now = resumption.notes.config["model.init_from"], config.model.init_from
    if now == before:
        return
    if not (now and before and origin.digest_weights(origin.find_source(now)) == resumption.notes.source_weights):
        raise resumption.refusal(config, f"model.init_from was {before} and is now {now}, which is another model")


def _with_steps(config: RunConfig, corpus: Corpus) -> RunConfig:
    if config.train.epochs is None:
        return config
    rows = config.train.epochs * training_batches(config, corpus).rows_per_epoch
    return config.updated({"train.steps": math.ceil(rows / config.train.batch_size), "train.epochs": None})
