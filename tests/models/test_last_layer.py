"""A model's last layer computes only the tokens that its head reads, which must change no result."""

import pytest
import torch

import bert_engine
from bert_engine.models.build import build_model
from bert_engine.models.encoder import LEAST_PICKED_TOKENS, Encoder
from bert_engine.models.keys import config_from_keys

VOCABULARY, LENGTH, MASKED = 200, 128, 304
SIZES = {"hidden_size": 128, "heads": 2, "intermediate_size": 128, "num_hidden_layers": 2}


def trained(family, device):
    """Returns each step's loss and gradient norm, and how many rows the last layer gave."""
    torch.manual_seed(0)
    model = build_model(config_from_keys({"family": family, **SIZES}, VOCABULARY, {"pad": 0}))
    rows, reports = set(), []
    model.layers[-1].register_forward_hook(lambda _, __, output: rows.add(len(output)))
    trainer = bert_engine.initialize(model, {"device": device, "optimizer": {"lr": 1e-3}})

    def loss_of(*batch):
        return model(*batch).loss

    for _ in range(4):
        ids = torch.randint(VOCABULARY, (LEAST_PICKED_TOKENS // LENGTH, LENGTH))
        places = torch.randint(ids.numel(), (MASKED,))  # Some come twice, as a batch's padding does.
        reports.append(trainer.train_step(loss_of, ids, places, ids.flatten()[places], graph=True).result())
    return torch.tensor([(report.loss, report.gradient_norm) for report in reports]), rows


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_steps_are_those_of_the_whole_layer(device, family, monkeypatch):
    picked, rows = trained(family, device)
    monkeypatch.setattr(Encoder, "_picking_pays", lambda *_: False)
    whole, all_rows = trained(family, device)
    assert (rows, all_rows) == ({MASKED}, {LEAST_PICKED_TOKENS})
    torch.testing.assert_close(picked, whole, atol=0, rtol=1e-5 if device == "cpu" else torch.finfo(torch.bfloat16).eps)
