"""A program, a config or a command line that was written for release 1 keeps working."""

import inspect
import operator
from pathlib import Path

import pytest
import torch
import yaml

import bert_engine
from bert_engine import cli
from bert_engine.tasks import load_config

RELEASE = yaml.safe_load(Path(__file__).parent.joinpath("stored/release-1/interface.yaml").read_text(encoding="utf-8"))
GIVEN = {key: RELEASE["keys"][key] for key in ("data.train", "output")}
COMMANDS = [
    "pretrain quickstart",
    "pretrain run.yaml train.steps=2 output=out",
    "prepare run.yaml data.train=text",
    "export out",
    "export out --step 2 --output model",
    "fill-mask out one two --top 3",
    "build",
    "build --arch sm_80 sm_90 --arch sm_89",
    "doctor",
]


@pytest.mark.parametrize("entry", RELEASE["names"], ids=lambda entry: entry.partition("(")[0])
def test_a_name_takes_the_arguments_that_it_took_with_the_same_defaults(entry):
    name, is_called, arguments = entry.partition("(")
    found = operator.attrgetter(name)(bert_engine)
    if not is_called:
        return
    then, now = inspect.signature(eval(f"lambda {arguments[:-1]}: None")), inspect.signature(found).parameters
    for place, old in enumerate(then.parameters.values()):
        if old.kind == old.POSITIONAL_OR_KEYWORD:
            assert (list(now)[place], now[old.name].kind) == (old.name, old.kind)
        elif old.kind == old.KEYWORD_ONLY:
            assert now[old.name].kind in (old.KEYWORD_ONLY, old.POSITIONAL_OR_KEYWORD)
        else:
            assert old.kind in [new.kind for new in now.values()]
        assert old.default is old.empty or now[old.name].default == old.default, old.name
    for new in (new for name, new in now.items() if name not in then.parameters):
        assert new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD), new.name


def test_what_the_calls_return_keeps_its_attributes():
    layer = bert_engine.create_layer({"hidden_size": 8, "heads": 2})
    names = "attn_qkvw attn_qkvb attn_ow attn_ob attn_nw attn_nb inter_w inter_b output_w output_b norm_w norm_b"
    assert " ".join(layer.state_dict()) == names
    _, packing = bert_engine.pack(torch.ones(2, 3, 8), torch.ones(2, 3))
    assert packing._fields == ("cu_seqlens", "max_seqlen", "positions", "shape")
    trainer = bert_engine.initialize(layer, {"device": "cpu", "accumulation_steps": 1, "schedule": {"total_steps": 2}})
    trainer.backward(trainer(torch.ones(2, 3, 8)).sum())
    report = trainer.step().result()
    assert {"step", "loss", "gradient_norm", "rate", "loss_scale", "skipped", "skipped_steps"} <= set(dir(report))
    assert (trainer.module, trainer.steps, trainer.device.type, trainer.precision) == (layer, 1, "cpu", "fp32")
    assert (trainer.world.rank, trainer.world.size, trainer.world.is_main) == (0, 1, True)


def test_a_model_in_our_own_layout_gives_the_guesses_that_it_gave(capsys):
    model = Path(__file__).parent / "stored/release-1/own-layout"
    assert cli.main(["fill-mask", str(model), "ba [MASK] bi", "--top", "3"]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == "  fi 15.9%  me 10.3%  na 6.8%"


def values_of(config, overrides):
    flat = load_config(config, overrides).flat()
    return {key: flat.get(key, "no such key") for key in RELEASE["keys"]}


def test_each_key_is_taken_and_has_its_default():
    assert values_of({}, GIVEN | {"train.steps": 10}) == RELEASE["keys"]
    assert values_of({}, RELEASE["keys"]) == RELEASE["keys"]


@pytest.mark.parametrize("name", RELEASE["configs"])
def test_a_shipped_config_has_the_values_that_its_runs_resume_with(name):
    source = {"model.init_from": "source"} if name == "continue" else {}
    assert values_of(name, GIVEN | source) == RELEASE["keys"] | RELEASE["configs"][name]


@pytest.mark.parametrize(
    ("key", "choices"),
    [
        ("model.position_init", ["sinusoidal", "normal"]),
        ("data.documents", ["auto", "blank_lines", "lines"]),
        ("engine.device", ["auto", "cpu", "cuda", "cuda:1"]),
        ("engine.precision", ["auto", "fp32", "fp16", "bf16"]),
        ("engine.optimizer.name", ["adamw", "lamb"]),
        ("engine.schedule.name", ["linear", "cosine", "constant"]),
        ("train.cuda_graph", ["auto", True, False]),
    ],
)
def test_a_key_keeps_its_choices(key, choices):
    assert [values_of("quickstart", GIVEN | {key: choice})[key] for choice in choices] == choices


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_line_is_understood(command):
    assert callable(cli._parser().parse_args(command.split()).run)
