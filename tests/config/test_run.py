import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
import yaml

from bert_engine.config.files import dump_config, parse_overrides
from bert_engine.config.run import TrainConfig
from bert_engine.support.errors import UserError
from bert_engine.support.validation import validate
from bert_engine.tasks import load_config
from bert_engine.training.sweep.grid import plan_trials

MINIMAL = "data:\n  train: corpus\n"
CLEAN = MINIMAL + "engine:\n  optimizer:\n    lr: 0.0001\ntrain:\n  steps: 10000\nmodel:\n  pre_layer_norm: true\n"


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        (tmp_path / "run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / "run.yaml", overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("0.0001", "1e-4").replace("10000", "10_000"),
        CLEAN.replace("0.0001", '"1E-4"').replace("10000", "1e4").replace("true", "Yes"),
        CLEAN.replace("10000", "010000.0").replace("true", "TRUE"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", " \t\r\n").rstrip(),
        CLEAN.replace(" ", "\xa0"),
        "---\n# A comment\n" + CLEAN.replace("steps: 10000", "<<: {steps: 5, log_every: 10}\n  steps: 10000"),
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    ],
)
def test_a_config_is_read_as_meant(load, content):
    config = load(content)
    assert (config.engine.optimizer.lr, config.train.steps, config.model.pre_layer_norm) == (1e-4, 10_000, True)
    assert type(config.train.steps) is int and config == load(CLEAN)


def test_the_schema_decides_what_a_value_is(load):
    config = load("data: {train: 2024, text_column: no}\noutput: 010\nmodel:\nengine: {precision: BF16}")
    assert (config.data.train, config.data.text_column, config.output) == (("2024",), "no", Path("010"))
    assert config.engine.precision == "bf16"
    assert load(MINIMAL, f"engine.seed={2**64 - 1}").engine.seed == 2**64 - 1
    with pytest.raises(UserError, match="steps must be a number; got true"):
        validate(TrainConfig, {"steps": True})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train:\n  setps: 5", r"unknown key train.setps; did you mean train.steps\?"),
        ("Model: {}", r"unknown key Model; did you mean model\?"),
        ("train: {lr: 1}", r"unknown key train.lr; did you mean engine.optimizer.lr\?"),
        ("train.steps: 5", "write steps indented under train"),
        ("  zzz: 5", "unknown key data.zzz; the keys there are data.train, data.valid"),
        ("  train: again", "line 3: repeated key train; it is already set on line 2"),
        ("model: {hidden_size: 100, heads: 12}", r"model.heads \(12\) must divide model.hidden_size \(100\)"),
        ("train:\n\tsteps: 5", "line 4: YAML does not allow a tab here"),
        ("train: {steps: 5\noutput: x", r"line 4: .*from line 3 on"),
        ("  valid: *.txt", r"line 3: .* starts with \* in quotes"),
        ("output: \0", "line 3: a config cannot hold the character U.0000"),
        ("train: {steps: true}", "train.steps must be a whole number; got 'true'"),
        ("train: {steps: 2.5}", "train.steps must be a whole number; got 2.5"),
        ("train: {steps: 1e999999999}", "train.steps must be a finite number"),
        ("train: {steps: 5, epochs: 1}", "train.steps or train.epochs .* got both"),
        ("train: {cuda_graph: maybe}", "train.cuda_graph must be 'auto' or be true or false"),
        ("train: 5", "train must hold keys with values"),
        ("engine:\n  optimizer:\n    lr: 0,001", "engine.optimizer.lr must be a number; got '0,001'"),
        ("engine: {optimizer: {betas: [0.9, 2]}}", "engine.optimizer.betas must be less than 1; got 2"),
        ("task: {name: classify, class_weights: [1, 0]}", "task.class_weights must be greater than 0; got 0"),
        ("engine: {accumulation_steps: 2}", "cannot be set in a run: it follows from train.batch_size"),
        ("  mask_ratio: 15", "data.mask_ratio must be less than or equal to 1; got 15"),
        ("  seq_length: 1024", r"data.seq_length \(1024\) must be at most model.max_position_embeddings \(512\)"),
        ("  valid: []", "data.valid must be a file, folder or glob"),
    ],
)
def test_a_bad_config_gets_one_line_with_the_file_and_the_cause(load, content, message):
    with pytest.raises(UserError, match=rf"run\.yaml.*{message}") as caught:
        load(MINIMAL + content)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "an empty file"),
        ("- a list", "must hold lines of `key: value`"),
        ("output: x", "data.train is required"),
        ("data: {trian: x}", r"did you mean data.train\?"),
        (b"output: x\n# caf\xe9\n", "line 2: this is not UTF-8"),
    ],
)
def test_a_file_that_is_no_config_says_why(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


OVERSIZED = {
    "large": MINIMAL + "# padding\n" * 100_000,
    "aliases": "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
    "merges": "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)),
    "loop": "data: &data {train: *data}",
    "brackets": "data: " + "[" * 500_000,
    "dashes": "- " * 5000 + "x",
}


@pytest.mark.parametrize("kind", OVERSIZED)
def test_a_config_without_bounds_is_refused(load, kind):
    with pytest.raises(UserError, match=r"larger than 1 MB|expands to more than|maximum nesting depth"):
        load(OVERSIZED[kind])


def test_overrides_replace_single_values(load):
    overrides = ["engine.optimizer={eps: 1e-8}", "data.train=[a, b]", "data.valid=*.txt", "output=a=b #1"]
    config = load(CLEAN, *overrides, "engine.gradient_clipping=null", "train.epochs=1.5")
    assert (config.engine.optimizer.lr, config.engine.optimizer.eps) == (1e-4, 1e-8)
    assert (config.data.train, config.data.valid, config.output) == (("a", "b"), ("*.txt",), Path("a=b #1"))
    assert (config.engine.gradient_clipping, config.train.steps, config.train.epochs) == (None, None, 1.5)
    assert load(MINIMAL + "train: {epochs: 2}", "train.steps=7").train.epochs is None
    warmed = load(MINIMAL + "engine: {schedule: {warmup_steps: 9}}", "engine.schedule.warmup_ratio=0.5")
    assert warmed.engine.schedule.warmup_steps is None
    for override, message in [("steps", "looks like train.steps=200"), ("train.steps.x=1", "train.steps has a value")]:
        with pytest.raises(UserError, match=message):
            load(CLEAN, override)


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("task.query_prompt=query: ", "query: "),
        ('task.query_prompt="query: "', "query: "),
        ("task.document_prompt=", ""),
        ("task.document_prompt=null", None),
        ("task.separator= ", " "),
        ("task.separator = ,", ","),
        ("data.delimiter=\t", "\t"),
        ("data.valid=a.csv ", "a.csv"),
        ("data.valid=", None),
    ],
)
def test_an_override_keeps_its_blanks_where_they_count(override, value):
    assert list(parse_overrides([override]).values()) == [value]


def test_the_values_of_numpy_are_read_as_pythons():
    keys = {"data.train": "a.csv", "data.valid": np.float32(0.25), "task.labels": np.array(["ham", "spam"])}
    config = load_config("classify", keys | {"task.class_weights": pandas.Series([1, 3])})
    assert config.task.class_weights == (1, 3)
    assert (config.data.valid, config.task.labels) == (0.25, ("ham", "spam"))


def test_the_model_keys_that_were_given_stay_known(load):
    config = load(MINIMAL + "model: {init_from: somewhere, heads: 7}", "model.hidden_size=768")
    assert config.updated({"train.steps": 3}).model.model_fields_set == {"init_from", "heads", "hidden_size"}


def test_a_dump_has_every_value_and_loads_again(load):
    config = load(CLEAN, "data.text_column='null'", "data.cache=caché", "train.epochs=2", "engine.optimizer.eps=1e-12")
    dump = dump_config(config)
    assert load(dump).flat() == config.flat()
    assert yaml.safe_load(dump)["engine"]["optimizer"]["eps"] == 1e-12 and "keep_checkpoints: 3" in dump


def test_a_shipped_config_is_found_by_name(tmp_path, monkeypatch):
    (tmp_path / "shipped").mkdir()
    (tmp_path / "shipped" / "tiny.yaml").write_text(MINIMAL)
    monkeypatch.setattr("bert_engine.config.files.shipped", lambda _: tmp_path / "shipped")
    monkeypatch.chdir(tmp_path)
    for name in ("tiny", "tiny.yaml", "configs/tiny.yaml"):
        assert load_config(name).output == Path("runs/tiny")
    for name, message in [("tniy", "did you mean tiny"), ("mine/tiny.yaml", "neither a file"), ("shipped", "a folder")]:
        with pytest.raises(UserError, match=message):
            load_config(name)


def test_reading_a_config_and_tokenizing_do_not_wait_for_torch():
    program = (
        "import sys, bert_engine.tasks.masked_lm.config, bert_engine.data.corpus; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_reference_lists_every_key_with_its_default(load):
    reference = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"^\| `([a-z_.]+)` \| (.+?) \|", reference, re.MULTILINE))
    defaults = load(MINIMAL).flat()
    assert rows.keys() == defaults.keys()
    assert (rows.pop("data.train"), rows.pop("output")) == ("required", "`runs/NAME`")
    for key, default in rows.items():
        assert load(MINIMAL, f"{key}={default.strip('`')}").flat() == defaults, key


@pytest.mark.parametrize(
    "overrides",
    [
        ["engine.optimizer.momentum=0.5"],
        ["engine.schedule.decay_ratio=0.5"],
        ["engine.schedule.final_ratio=0.5", "engine.schedule.name=constant"],
        ["engine.schedule.warmup_ratio=0.5", "engine.schedule.warmup_steps=3"],
        ["model.position_init=normal", "model.init_from=somewhere"],
    ],
)
def test_an_override_without_effect_is_refused(load, overrides):
    with pytest.raises(UserError, match=f"{overrides[0].partition('=')[0]} has no effect"):
        load(MINIMAL, *overrides)


def test_an_override_may_leave_a_key_of_the_file_without_effect():
    config = load_config("speedrun", ["data.train=x", "engine.optimizer.name=adamw", "engine.schedule.name=linear"])
    assert {"engine.optimizer.momentum", "engine.schedule.decay_ratio"} <= config.idle_keys().keys()


def test_a_sweep_needs_a_key_to_have_an_effect_in_one_of_its_runs(tmp_path):
    keys = ["data.train=x", "model.init_from=y", f"output={tmp_path}"]
    tries = ["engine.optimizer.momentum=[0.8,0.9]", "engine.optimizer.name=[adamw,muon]"]
    assert len(plan_trials("classify", keys, tries, None)) == 4
    with pytest.raises(UserError, match="momentum has no effect with adamw"):
        plan_trials("classify", keys, tries[:1], None)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("task.class_weights", pandas.Series(["b", "b", "a"]).value_counts(), "goes by position"),
        ("task.labels", pandas.Series({1: "spam", 0: "ham"}), "goes by position"),
        ("task.labels", {"ham", "spam"}, "must be a list"),
    ],
)
def test_values_without_the_order_of_a_list_are_refused(key, value, message):
    with pytest.raises(UserError, match=message):
        load_config("classify", {"data.train": "a.csv", key: value})
