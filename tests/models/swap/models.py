"""Tiny random models of transformers, batches for them, and the comparison of a swapped one with its original."""

import copy

import torch
import transformers

import bert_engine
from tests.models.families import TEXT_FAMILIES as TEXT_FAMILIES
from tests.models.families import tiny as tiny

LENGTHS = (11, 4, 7)


def save_tiny_model(folder, family="Bert"):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    model = tiny(family, "Model")
    model.save_pretrained(folder)
    return model


def outline(model):
    """All that a swap could change."""
    return [(name, type(m), sorted(vars(m)), len(m._forward_pre_hooks)) for name, m in model.named_modules()]


def with_swapped(model, **arguments):
    return model, bert_engine.replace_layers(copy.deepcopy(model), **arguments)


def batch(head="ForSequenceClassification", lengths=LENGTHS, device="cpu", left=False):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if left else mask
    inputs = {"input_ids": torch.randint(3, 50, mask.shape) * mask, "attention_mask": mask}
    each_text, each_token = torch.arange(len(lengths)) % 2, torch.randint(2, mask.shape)
    if head == "ForQuestionAnswering":
        inputs |= {"start_positions": each_text, "end_positions": each_text + 1}
    elif head == "ForMultipleChoice":
        inputs = {**{name: tensor[None] for name, tensor in inputs.items()}, "labels": each_text[:1]}
    elif head in ("ForMaskedLM", "ForTokenClassification", "ForPreTraining"):
        inputs["labels"] = each_token.masked_fill(mask == 0, -100)
    elif head != "Model":
        inputs["labels"] = each_text
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def relative_error(ours, theirs):
    return ((ours.double() - theirs.double()).norm() / theirs.double().norm().clamp(min=1e-30)).item()


def gradients(model):
    """By name. A layer's Q, K and V biases are one tensor, since the gradient of K's is rounding alone."""
    found = {}
    for name, parameter in model.named_parameters():
        owner, _, last = name.removesuffix(".bias").rpartition(".")
        is_qkv = last in ("query", "key", "value", "q_lin", "k_lin", "v_lin", "q_proj", "k_proj", "v_proj")
        is_qkv |= last in ("q", "k", "v")
        if parameter.grad is not None:
            found.setdefault(f"{owner}.qkv.bias" if is_qkv else name, []).append(parameter.grad.flatten())
    return {name: torch.cat(parts) for name, parts in found.items()}


def errors(original, swapped, inputs):
    """Relative to the norm, by name: of the loss, of the outputs on real tokens, and of each gradient."""
    results = []
    for model in (original, swapped):
        model.zero_grad()
        outputs = {name: value for name, value in model(**inputs).items() if isinstance(value, torch.Tensor)}
        mask = inputs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.dim() == 2:
            outputs = {name: v[mask.bool()] if v.shape[:2] == mask.shape else v for name, v in outputs.items()}
        (outputs["loss"] if "loss" in outputs else sum(v.sin().sum() for v in outputs.values())).backward()
        results.append(outputs | gradients(model))
    theirs, ours = results
    assert ours.keys() == theirs.keys()
    # A bias that shifts all the logits of one softmax has no gradient but rounding.
    largest = max(value.norm() for value in gradients(original).values())
    return {name: relative_error(ours[name], value) for name, value in theirs.items() if value.norm() > 1e-6 * largest}


def assert_same(original, swapped, inputs, tolerance=1e-4):
    found = errors(original, swapped, inputs)
    beyond = {name: error for name, error in found.items() if not error <= tolerance}
    assert not beyond, beyond


def skips_padding(model, inputs, call=None):
    """Whether the encoder's padded rows come out as zeros."""
    stack = next(module for module in model.modules() if hasattr(module, "layer") or hasattr(module, "layers"))
    seen = []
    with stack.register_forward_hook(lambda module, args, output: seen.append(output[0])):
        (call or model)(**inputs)
    return bool((seen[0] == 0).all(-1).any())
