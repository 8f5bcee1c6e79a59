"""Real weights in fp32, on a padded batch."""

import pytest
import torch
import transformers

from bert_engine.models.huggingface.pretrained import Pretrained
from tests.models.swap.models import errors, gradients, relative_error, with_swapped

pytestmark = [pytest.mark.hub, pytest.mark.slow]

TEXTS = ["The river runs through the old town, past the mill, and into the sea.", "It rained.", "Who wrote the book?"]
PROTEINS = [
    "MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ<mask>PILSRVGDGTQDNLSGAEKAVQVKVKALPDAQFEVVHSLAKWKRQTLGQHDF" * 3,
    "MSKGEELF",
]
# ModernBERT's texts are longer than its window. Choose one on which transformers agrees with itself after a change of
# the embeddings' last bits: some have a token whose rounding layer 15 magnifies (docs/migrating.md, Accuracy).
LONG_TEXT = (
    "The ferry left at seven, before the market had opened, and carried mostly nurses and students. Halfway across, "
    "fog came down so thickly that the captain slowed the engines and sounded his horn twice a minute. Nobody seemed "
    "worried. A woman near the stairs went on marking essays with a green pen, while two boys argued about whether "
    "seals can sleep under water. When land appeared again it was much closer than anyone had expected: first a crane, "
    "then wet slate roofs, and finally a row of taxis waiting with their lights on. We were forty minutes late, so I "
    "missed my train, bought coffee and a newspaper, and spent the morning reading about a bridge that has been "
    "promised to this island since 1974."
)
MODERNBERT = "answerdotai/ModernBERT-base"
DEBERTA = "cross-encoder/nli-deberta-v3-xsmall"
MODERNBERT_MASK = 50284


def inputs_for(name, head, long_text=LONG_TEXT):
    if head == "ForImageClassification":
        return {"pixel_values": torch.randn(1, 3, 224, 224), "labels": torch.tensor([7])}
    texts = PROTEINS if "esm" in name else [long_text, TEXTS[1]] if name == MODERNBERT else TEXTS
    texts = [f"{long_text} {long_text}", TEXTS[1]] if name == DEBERTA else texts  # into the logarithmic buckets
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt"))
    if head == "ForMaskedLM":
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    if head == "ForSequenceClassification":
        inputs["labels"] = torch.arange(len(texts))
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
        (MODERNBERT, "ForMaskedLM"),
        ("sentence-transformers/all-mpnet-base-v2", ""),
        ("facebook/esm2_t6_8M_UR50D", "ForMaskedLM"),
        ("google/vit-base-patch16-224", "ForImageClassification"),
        ("distilbert/distilbert-base-cased-distilled-squad", "ForQuestionAnswering"),
        (DEBERTA, "ForSequenceClassification"),
    ],
)
def test_loss_outputs_and_gradients_are_those_of_transformers(name, head):
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(name, dtype=torch.float32)
    found = errors(*with_swapped(model), inputs_for(name, head))
    worst = max(found, key=found.get)
    print(f"{name}: {found[worst]:.1e} at {worst}")
    assert all(error <= 1e-4 for error in found.values())


def test_modernbert_under_autocast_is_about_as_accurate_as_transformers():
    original, swapped = with_swapped(transformers.AutoModelForMaskedLM.from_pretrained(MODERNBERT))
    inputs = inputs_for(MODERNBERT, "ForMaskedLM", " ".join(TEXTS * 4))
    masked = (torch.rand(inputs["labels"].shape) < 0.3) & inputs["attention_mask"].bool()
    inputs["labels"][~masked], inputs["input_ids"][masked] = -100, MODERNBERT_MASK

    def results(model, autocast):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            outputs = model(**inputs)
        outputs.loss.backward()
        return outputs.logits.detach()[inputs["attention_mask"].bool()], torch.cat(list(gradients(model).values()))

    exact = results(original, False)
    theirs, ours = (list(map(relative_error, results(model, True), exact)) for model in (original, swapped))
    print(f"errors of the logits and of the gradient: transformers' {theirs}, ours {ours}")
    assert all(our_error <= 1.5 * their_error for our_error, their_error in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("name", [MODERNBERT, "sentence-transformers/all-mpnet-base-v2", "facebook/esm2_t6_8M_UR50D"])
@torch.no_grad()
def test_an_imported_model_gives_transformers_states(name):
    ids = inputs_for(name, "")["input_ids"][:1]
    error = relative_error(
        Pretrained.find(name).load("none")(ids), transformers.AutoModel.from_pretrained(name)(ids)[0][0]
    )
    print(f"{name}, imported: {error:.1e}")
    assert error <= 1e-4
