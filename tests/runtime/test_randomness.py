from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from bert_engine import initialize
from tests.runtime.toys import assert_identical, batch, micro_step, toy_trainer, train, weights


def masks(device, seed):
    """Of two forwards in each of two micro-batches of two steps."""
    model = nn.Sequential(nn.PReLU(), nn.Dropout(0.5))
    trainer = initialize(model, {"device": device, "seed": seed, "accumulation_steps": 2})
    found = []
    for _ in range(4):
        outputs = [trainer(torch.ones(128)) for _ in range(2)]
        trainer.backward(sum(outputs).sum())
        trainer.step()
        found += [tuple((output == 0).tolist()) for output in outputs]
    return found


def test_dropout_is_a_function_of_the_seed_and_differs_in_every_forward(device):
    first = masks(device, seed=1)
    torch.manual_seed(99)
    assert masks(device, seed=1) == first
    assert len({*first, *masks(device, seed=2)}) == 16


def test_the_callers_own_random_streams_are_left_alone(device):
    def draw():
        return torch.rand(3), torch.rand(3, device=device)

    trainer = toy_trainer(device, dropout=0.5)
    torch.manual_seed(7)
    expected = draw(), draw()
    torch.manual_seed(7)
    before = draw()
    train(trainer, 2)
    assert_identical((before, draw()), expected)


def test_evaluation_has_no_effect_on_training(device):
    plain, watched = (toy_trainer(device, dropout=0.5, precision="bf16") for _ in range(2))
    watched.module.head.eval()
    x, labels = (tensor.to(device) for tensor in batch(99))
    for step in range(3):
        with watched.evaluating():
            losses = [watched.module(x, labels) for _ in range(2)]
        with torch.inference_mode():
            watched(x, labels)
        assert losses[0] == losses[1]
        assert not losses[0].requires_grad
        micro_step(watched, *batch(step))
    train(plain, 3)
    assert_identical(weights(watched), weights(plain))
    assert (watched.module.training, watched.module.head.training) == (True, False)


def dropper(device):
    return initialize(nn.Sequential(nn.PReLU(), nn.Dropout(0.5)), {"device": device})


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_forward_repeats_the_dropout_of_a_no_grad_one_once_the_generator_is_put_back(device, order, own_generator):
    generators = torch.cuda if own_generator and device.type == "cuda" else torch
    trainer, x, states, earlier = dropper(device), torch.ones(128), [], []
    for _ in order:
        states.append(generators.get_rng_state())
        with torch.no_grad():
            earlier.append(trainer(x))
    assert len({tuple(output.tolist()) for output in (*earlier, trainer(x))}) == 4
    for chunk in order:
        generators.set_rng_state(states[chunk])
        assert_identical(output := trainer(x), earlier[chunk])
        trainer.backward(output.sum())
    generators.set_rng_state(states[0])
    assert_identical([trainer(x) for _ in order], earlier)


@pytest.mark.parametrize("graph", [False, True])
def test_a_preview_has_the_dropout_of_the_micro_batch_that_it_looks_ahead_to(device, graph):
    trainer, x = dropper(device), torch.ones(128)
    for _ in range(2):
        previews = [trainer.preview(trainer.module, x, ahead=index, graph=graph) for index in range(3)]
        assert len({tuple(preview.tolist()) for preview in previews}) == 3
        for preview in previews:
            trainer.accumulate(
                lambda x, seen: (trainer.module(x) - seen).abs().sum(), x, preview, graph=graph and "key"
            )
        assert trainer.update().result().loss == 0


def test_engines_in_two_threads_repeat_the_run_of_one(device):
    alone, *pair = (toy_trainer(device, dropout=0.5) for _ in range(3))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, pair, [40, 40])) == [train(alone, 40)] * 2
