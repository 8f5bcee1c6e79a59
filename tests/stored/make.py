"""Writes a release's files for the tests of later ones. Run it once, at that release, in the new folder beside it.

cd tests/stored/release-N && PYTHONPATH=../../.. python ../make.py
"""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml

import bert_engine
from bert_engine.cli import main
from bert_engine.compat import deepspeed
from bert_engine.training import lora
from tests.migrations.test_stored_runs import TO_PREDICT
from tests.models.families import TEXT_FAMILIES, tiny
from tests.tasks import toys
from tests.tasks.answer.questions import asked
from tests.tasks.search.toys import with_negatives
from tests.training.runs import before_micro_batch, write_text

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
TRAIN = {"steps": 6, "batch_size": 8, "log_every": 1, "valid_every": 2, "checkpoint_every": 3, "keep_checkpoints": 1}


def pickles():
    layer, x = {"hidden_size": 8, "heads": 2, "intermediate_size": 8}, torch.randn(2, 5, 8)
    ratios = {"attn_dropout_ratio": 0.1, "hidden_dropout_ratio": 0.1}
    theirs = deepspeed.DeepSpeedTransformerConfig(**layer, **ratios, num_hidden_layers=1, initializer_range=0.3)
    modules = {
        "layer": bert_engine.create_layer(layer | ratios | {"initializer_range": 0.3}),
        "gated layer": bert_engine.create_layer(layer | {"activation": "geglu", "pre_layer_norm": True}),
        "grouped layer": bert_engine.create_layer(layer | {"kv_heads": 1, "head_size": 6, "qk_norm": True}),
        "deepspeed": deepspeed.DeepSpeedTransformerLayer(theirs),
        "ops": torch.nn.Sequential(
            bert_engine.FusedDense(8, 8),
            bert_engine.FusedLinear(8, 8, activation=bert_engine.Activation.SiLU),
            bert_engine.FusedDenseGeluDense(8, 8, 8),
        ),
    }
    cases = {name: (module, (x,)) for name, module in modules.items()}
    ids, mask = torch.randint(3, 12, (2, 7)), torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    for family in TEXT_FAMILIES:
        sizes = {"dim": 8, "n_layers": 1, "hidden_dim": 8} if family == "DistilBert" else SMALL
        head = "ForTokenClassification" if family == "Qwen3" else "ForMaskedLM"
        model = tiny(family, head, 0.1, **sizes, vocab_size=12, max_position_embeddings=12)
        cases[f"swapped {family}"] = bert_engine.replace_layers(model), (ids, mask)
    stored = {"activation": bert_engine.Activation.GeLU, "packing": bert_engine.pack(x, torch.ones(2, 5))[1]}
    for name, (module, inputs) in cases.items():
        torch.manual_seed(1)
        output = module(*inputs)
        stored[name] = {"module": module, "inputs": inputs, "output": getattr(output, "logits", output).detach()}
    Path("pickles").mkdir(exist_ok=True)
    torch.save(stored, "pickles/bert_engine.pt")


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
    os.makedirs("stopped/data")
    os.chdir("stopped")
    toys.save_model(Path("source"), **SMALL)
    rng, rows = random.Random(0), toys.labelled(45)
    rows += rows[:12]  # Copies bear on the split.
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
        "rerank": ("rerank", "ranked.jsonl", with_negatives(40), {}),
        "answer": ("answer", "questions.jsonl", asked(40, words=(3, 50), without=0.2), {}),
        "lora": ("classify", "topics.csv", rows, {"model": {"lora": {"rank": 2}}}),
    }
    save, expected = lora.save_tensors, {}
    lora.save_tensors = lambda tensors, path, notes: save(  # so that no file has this machine's path
        tensors, path, notes | {"source": "source"} if "source" in notes else notes
    )
    toys.write(
        Path("data/new.jsonl"), [{"question": row["question"], "context": row["context"]} for row in asked(3, 5)]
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
        command = ["finetune" if content else "pretrain", f"{name}.yaml"]
        with pytest.MonkeyPatch.context() as patch:
            before_micro_batch(patch, 4, lambda: os.kill(os.getpid(), signal.SIGTERM))
            assert main(command) == 128 + signal.SIGTERM
        shutil.copytree(name, "stopped")
        assert main(command) == 0
        records = [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
        expected[name] = {key: [one[key] for one in records if key in one] for key in ("loss", "valid_loss")}
        shutil.copytree(f"{name}/model", f"models/{name}")
        if content:
            assert (
                main(
                    [
                        "predict",
                        f"models/{name}",
                        *TO_PREDICT.get(name, ["data/new.csv"]),
                        "--output",
                        f"models/{name}.jsonl",
                    ]
                )
                == 0
            )
        shutil.rmtree(name)
        os.rename("stopped", name)
        for pattern in ("loss.png", "cache/.*digests.json", "cache/*.lock", "tensorboard/*"):  # the machine's own
            for path in Path(name).glob(pattern):
                path.unlink()
    Path("expected.json").write_text(json.dumps(expected, indent=1))


torch.manual_seed(0)
for make in (pickles, engine_checkpoints, runs):
    make()
