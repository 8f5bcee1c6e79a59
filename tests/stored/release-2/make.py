"""Wrote the files beside it. Run it in an empty folder, with release 2 (commit f7bab44) and its tests on PYTHONPATH.

`make.py pickles`, run again beside a file called engine.py, writes the pickles under the package's other name.
"""

import importlib
import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
import yaml

import bert_engine
from tests.models.families import TEXT_FAMILIES, tiny

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
TRAIN = {"steps": 6, "batch_size": 8, "log_every": 1, "valid_every": 2, "checkpoint_every": 3, "keep_checkpoints": 1}
PACKAGE = bert_engine.TransformerLayer.__module__.partition(".")[0]


def pickles():
    deepspeed = importlib.import_module("bert_engine.compat.deepspeed")
    layer, x = {"hidden_size": 8, "heads": 2, "intermediate_size": 8}, torch.randn(2, 5, 8)
    ratios = {"attn_dropout_ratio": 0.1, "hidden_dropout_ratio": 0.1}
    theirs = deepspeed.DeepSpeedTransformerConfig(**layer, **ratios, num_hidden_layers=1, initializer_range=0.3)
    modules = {
        "layer": bert_engine.create_layer(layer | ratios | {"initializer_range": 0.3}),
        "gated layer": bert_engine.create_layer(layer | {"activation": "geglu", "pre_layer_norm": True}),
        "deepspeed": deepspeed.DeepSpeedTransformerLayer(theirs),
        "ops": torch.nn.Sequential(
            bert_engine.FusedDense(8, 8),
            bert_engine.FusedLinear(8, 8, activation=bert_engine.Activation.SiLU),
            bert_engine.FusedDenseGeluDense(8, 8, 8),
        ),
    }
    cases = {name: (module, (x,)) for name, module in modules.items()}
    ids, mask = torch.randint(3, 12, (2, 7)), torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    for family in TEXT_FAMILIES if PACKAGE == "engine" else ["Bert", "ModernBert"]:
        sizes = {"dim": 8, "n_layers": 1, "hidden_dim": 8} if family == "DistilBert" else SMALL
        model = tiny(family, "ForMaskedLM", 0.1, **sizes, vocab_size=12, max_position_embeddings=12)
        cases[f"swapped {family}"] = bert_engine.replace_layers(model), (ids, mask)
    stored = {"activation": bert_engine.Activation.GeLU, "packing": bert_engine.pack(x, torch.ones(2, 5))[1]}
    for name, (module, inputs) in cases.items():
        torch.manual_seed(1)
        output = module(*inputs)
        stored[name] = {"module": module, "inputs": inputs, "output": getattr(output, "logits", output).detach()}
    Path("pickles").mkdir(exist_ok=True)
    torch.save(stored, f"pickles/{PACKAGE}.pt")


def engine_checkpoints():
    """Each is saved between the two micro-batches of a step."""
    expected = {}
    for optimizer in ("adamw", "lamb", "muon"):
        config = {"device": "cpu", "accumulation_steps": 2, "optimizer": {"name": optimizer, "lr": 0.02}}
        config["schedule"] = {"total_steps": 6}
        layer = {"hidden_size": 8, "heads": 2, "intermediate_size": 8, "hidden_dropout_ratio": 0.1}
        trainer, losses = bert_engine.initialize(bert_engine.create_layer(layer), config), []
        for number in range(12):
            if number == 5:
                trainer.save_checkpoint(f"checkpoints/{optimizer}", notes={"epoch": 1})
            x = torch.arange(48.0).add(number).sin().view(2, 3, 8)
            trainer.backward(loss := (trainer(x) - x.flip(2)).square().mean())
            trainer.step()
            losses.append(loss.item())
        expected[optimizer] = {"layer": layer, "config": config, "losses": losses[5:]}
    Path("checkpoints/expected.json").write_text(json.dumps(expected, indent=1))


def runs():
    from engine.cli import main
    from engine.training import lora, steps
    from tests.pretrain.runs import write_text

    from tests.tasks import toys

    os.makedirs("stopped/data")
    os.chdir("stopped")
    toys.save_model(Path("source"), **SMALL)
    rng, rows = random.Random(0), toys.labelled(45)
    rows += rows[:12]  # Release 2 held copies out like any other rows.
    pairs = [
        {**row, "second": rng.choice(rows)["text"], "label": [row["label"], "any"][: rng.randint(1, 2)]} for row in rows
    ]
    prices = [
        {**row, "label": 10.5 + 3 * list(toys.TOPICS).index(row["label"]) + rng.randint(0, 9) / 4} for row in rows
    ]
    write_text(Path("data/text.txt"), 30, seed=1)
    wsd = {"optimizer": {"lr": 0.02}, "schedule": {"name": "wsd"}}
    jobs = {
        "masked_lm": ("masked_lm", "text.txt", None, {"data": {"vocab_size": 70, "seq_length": 16}, "engine": wsd}),
        "classify": ("classify", "topics.csv", rows, {}),
        "regression": ("classify", "prices.csv", prices, {}),
        "pairs": ("classify", "pairs.jsonl", pairs, {"data": {"pair_column": "second"}}),
        "tag": ("tag", "words.conll", toys.tagged(30) + toys.tagged(6), {}),
        "embed": ("embed", "matches.jsonl", toys.paired(40, negatives=2) + toys.paired(6, negatives=2), {}),
        "lora": ("classify", "topics.csv", rows, {"model": {"lora": {"rank": 2}}}),
    }
    save, learn, expected = lora.save_tensors, steps.Step._learn, {}
    lora.save_tensors = lambda tensors, path, notes: save(
        tensors, path, {"source": "source"} if "source" in notes else notes
    )
    toys.write(Path("data/new.csv"), [{"text": row["text"], "second": "ba be"} for row in toys.labelled(3, seed=5)])
    for name, (task, file, content, more) in jobs.items():
        if content:
            toys.write(Path("data", file), content)
        new = {"hidden_size": 8, "heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 16}
        config = {"output": name, "task": {"name": task}, "model": {"init_from": "source"} if content else new}
        config |= {"data": {"train": f"data/{file}"}, "engine": {"device": "cpu", "optimizer": {"lr": 0.02}}}
        config = {key: value | more[key] if key in more else value for key, value in config.items()} | {"train": TRAIN}
        Path(f"{name}.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        command, calls = ["finetune" if content else "pretrain", f"{name}.yaml"], iter(range(1, 100))

        def stopping(*arguments, calls=calls, **options):
            if next(calls) == 4:
                os.kill(os.getpid(), signal.SIGTERM)
            learn(*arguments, **options)

        with mock.patch.object(steps.Step, "_learn", stopping):
            assert main(command) == 128 + signal.SIGTERM
        shutil.copytree(name, "stopped")
        assert main(command) == 0
        records = [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
        expected[name] = {key: [one[key] for one in records if key in one] for key in ("loss", "valid_loss")}
        shutil.copytree(f"{name}/model", f"models/{name}")
        if content:
            second = ["data.pair_column=second"] if name == "pairs" else []
            assert main(["predict", f"models/{name}", "data/new.csv", "--output", f"models/{name}.jsonl", *second]) == 0
        shutil.rmtree(name)
        os.rename("stopped", name)
        for pattern in ("loss.png", "cache/digests.json", "cache/*.lock", "tensorboard/*"):  # the machine's own
            for path in Path(name).glob(pattern):
                path.unlink()
    Path("expected.json").write_text(json.dumps(expected, indent=1))


torch.manual_seed(0)
for make in [globals()[name] for name in sys.argv[1:]] or [pickles, engine_checkpoints, runs]:
    make()
