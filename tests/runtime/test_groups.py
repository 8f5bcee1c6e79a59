"""Which rule, rate and weight decay each parameter gets."""

import copy

import pytest
import torch
import transformers
from torch import nn

from bert_engine import initialize, replace_layers
from bert_engine.models.build import build_model
from bert_engine.models.keys import config_from_keys
from bert_engine.runtime.optimizers.roles import find_roles
from bert_engine.support.errors import UserError
from tests.runtime.toys import Toy, batch, layer_stack, toy_trainer, train, weights

SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "pad_token_id": 0}


def rates(model, **optimizer):
    """By name. Adam's first step is as long as its rate."""
    before = copy.deepcopy(model.state_dict())
    settings = {"lr": 1, "weight_decay": 0, "eps": 1e-12, **optimizer}
    trainer = initialize(model, {"device": "cpu", "optimizer": settings, "gradient_clipping": None})
    trainer.train_step(lambda: sum(parameter.sum() for parameter in model.parameters()))
    return {name: round((before[name] - p).mean().item(), 4) for name, p in model.named_parameters()}


def test_groups_follow_torchs_adamw_with_groups(device):
    groups = [
        {"match": "head.bias", "lr": 0},
        {"match": "head.*", "name": "adamw", "lr": 0.03, "weight_decay": 0},
        {"match": "first.weight", "weight_decay": 0.5, "lr_factor": 3},
        {"match": "[fn]*", "weight_decay": 0.5},
    ]
    schedule = {"name": "wsd", "warmup_steps": 2, "total_steps": 10}
    trainer = toy_trainer(device, optimizer={"lr": 0.004, "groups": groups}, schedule=schedule)
    model = copy.deepcopy(trainer.module)
    settings = {"head.bias": (0, 0), "head.weight": (0.03, 0), "first.weight": (0.012, 0.5)}
    own = [settings.get(name, (0.004, 0.01 * (p.dim() > 1))) for name, p in model.named_parameters()]
    theirs = [{"params": [p], "lr": lr, "weight_decay": d} for p, (lr, d) in zip(model.parameters(), own, strict=True)]
    reference = torch.optim.AdamW(theirs, betas=(0.9, 0.98), eps=1e-6)
    scheduler = torch.optim.lr_scheduler.LambdaLR(reference, trainer.config.schedule.factor)
    for step in range(10):
        reference.zero_grad()
        model(*(tensor.to(device) for tensor in batch(step))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        reference.step()
        scheduler.step()
    train(trainer, 10)
    torch.testing.assert_close(trainer.module.state_dict(), model.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("rule", ["lamb", "muon"])
def test_a_group_takes_its_own_rule_beside_the_others(device, rule):
    mixed = toy_trainer(device, optimizer={"groups": [{"match": "first.*", "name": rule}]})
    pure = {name: toy_trainer(device, optimizer={"name": name}) for name in (rule, "adamw")}
    for trainer in (mixed, *pure.values()):
        train(trainer, 1)
    assert not torch.allclose(*(trainer.module.first.weight for trainer in pure.values()))
    for name, weight in weights(mixed).items():
        torch.testing.assert_close(weight, weights(pure[rule if name.startswith("first") else "adamw"])[name])


def test_a_group_has_its_rate_when_the_optimizers_is_zero_and_finds_any_name_of_a_tied_weight():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    assert rates(model, lr=0, groups=[{"match": "1.weight", "lr": 0.5}]) == {"0.weight": 0.5, "1.bias": 0}


def test_a_group_that_earlier_ones_leave_nothing_gets_a_warning():
    with pytest.warns(UserWarning, match="'bias' has no effect"):
        found = rates(nn.Linear(4, 4), groups=[{"match": "*", "lr": 0.5}, {"match": "bias", "lr": 0}])
    assert found == {"weight": 0.5, "bias": 0.5}


def test_muon_takes_an_embedding_only_from_a_group_that_can_mean_nothing_else():
    def moves_as_adam(match):
        model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
        return rates(model, groups=[{"match": match, "name": "muon"}])["0.weight"] == 1

    assert moves_as_adam("*") and not moves_as_adam("0.*")


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"groups": [{"match": "head"}]}, r"'head' matches no parameter.*head\.weight"),
        ({"groups": [{"match": "*.bias", "name": "muon"}]}, "muon updates matrices"),
        (
            {"groups": [{"match": "*", "weight_decy": 1}]},
            r"groups\.0\.weight_decy; did you mean .*groups\.weight_decay",
        ),
        ({"groups": [{"lr": 1}]}, r"groups\.match is required"),
        ({"groups": {"match": "*"}}, "groups must be a list"),
        ({"groups": [{"match": "*", "lr": -1}]}, r"groups\.lr must"),
        ({"layer_decay": 0.9}, "needs layers in an nn.ModuleList"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(optimizer, message):
    with pytest.raises(UserError, match=message):
        initialize(Toy(), {"device": "cpu", "optimizer": optimizer})


def test_layer_decay_on_a_sequential_of_our_layers():
    model = nn.Sequential(nn.Linear(2, 128), *layer_stack(), nn.Linear(128, 2))
    found = rates(model, layer_decay=0.5, groups=[{"match": "1.inter_w", "lr": 2}])
    assert found.pop("1.inter_w") == 0.5
    assert {(name[0], rate) for name, rate in found.items()} == {("0", 0.125), ("1", 0.25), ("2", 0.5), ("3", 1)}


@pytest.mark.parametrize("head", ["masked_lm", "classify"])
def test_the_depths_and_hidden_matrices_of_our_own_model(head):
    config = config_from_keys({"hidden_size": 16, "heads": 2, "num_hidden_layers": 2}, 20, {"pad": 0})
    model = build_model(config.with_head(head, ["no", "yes"]))
    hidden = {role.names[0] for role in find_roles(model).values() if role.hidden}
    assert "layers.1.output_w" in hidden and not hidden & {"words", "positions", "token_types", "classifier.weight"}
    for name, rate in rates(model, layer_decay=0.5).items():
        depth = 3 if name.startswith(("words", "positions", "token_types", "norm.")) else 0
        assert rate == 0.5 ** (2 - int(name.split(".")[1]) if name.startswith("layers.") else depth), name


@pytest.mark.parametrize(("family", "swap"), [("bert", False), ("bert", True), ("modernbert", False)])
@pytest.mark.parametrize("layers", [1, 3])
def test_layer_decay_on_hugging_face_models(family, swap, layers):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=layers, **SIZES)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    if swap:
        replace_layers(model)
    for name, rate in rates(model, layer_decay=0.5).items():
        index = next((int(part) for part in name.split(".") if part.isdigit()), -1 if "embed" in name else layers)
        assert rate == 0.5 ** (layers - index), name


def test_the_hidden_matrices_of_modernbert_and_their_blocks():
    config = transformers.ModernBertConfig(num_hidden_layers=1, tie_word_embeddings=False, **SIZES)
    roles = find_roles(transformers.ModernBertForMaskedLM(config)).values()
    assert {role.names[0].removeprefix("model.layers.0."): len(role.blocks) for role in roles if role.hidden} == {
        "attn.Wqkv.weight": 3,
        "attn.Wo.weight": 1,
        "mlp.Wi.weight": 2,
        "mlp.Wo.weight": 1,
        "head.dense.weight": 1,
    }
