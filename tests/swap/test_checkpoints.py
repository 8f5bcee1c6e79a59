"""Real weights in fp32, on a padded batch."""

import pytest
import torch
import transformers

from tests.swap.models import errors, with_swapped

pytestmark = [pytest.mark.hub, pytest.mark.slow]

TEXTS = ["The river runs through the old town, past the mill, and into the sea.", "It rained.", "Who wrote the book?"]


def inputs_for(name, head):
    if head == "ForImageClassification":
        return {"pixel_values": torch.randn(1, 3, 224, 224), "labels": torch.tensor([7])}
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt"))
    if head == "ForMaskedLM":
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    if head == "ForQuestionAnswering":
        inputs |= {"start_positions": torch.tensor([2, 1, 3]), "end_positions": torch.tensor([4, 2, 4])}
    return inputs


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("google-bert/bert-base-uncased", "ForMaskedLM"),
        ("FacebookAI/roberta-base", "ForMaskedLM"),
        ("distilbert/distilbert-base-uncased", "ForMaskedLM"),
        ("sentence-transformers/all-MiniLM-L6-v2", ""),
        ("google/vit-base-patch16-224", "ForImageClassification"),
        ("distilbert/distilbert-base-cased-distilled-squad", "ForQuestionAnswering"),
    ],
)
def test_loss_outputs_and_gradients_are_those_of_transformers(name, head):
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(name, dtype=torch.float32)
    found = errors(*with_swapped(model), inputs_for(name, head))
    worst = max(found, key=found.get)
    print(f"{name}: {found[worst]:.1e} at {worst}")
    assert all(error <= 1e-4 for error in found.values())
