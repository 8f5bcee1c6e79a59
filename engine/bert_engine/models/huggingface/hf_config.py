"""An EncoderConfig to and from Hugging Face's config.json."""

import dataclasses
from typing import Any

from bert_engine.layer.config import TransformerConfig
from bert_engine.models.config import EncoderConfig, HeadKind
from bert_engine.models.families import FAMILIES, family_of
from bert_engine.models.families.family import Family
from bert_engine.models.families.values import ACTIVATIONS, GATED_ACTIVATIONS, Values, one_of, rate, whole_number
from bert_engine.models.heads import HEADS
from bert_engine.support.errors import UserError

# For what transformers has no class for. The files are those of a BERT or MegatronBERT.
OWN_TYPE, OWN_FORMAT_VERSION = "bert-engine", 1

_LAYER_FIELDS = {field.name for field in dataclasses.fields(TransformerConfig)}
_LEAST = {
    "num_hidden_layers": 1,
    "vocab_size": 1,
    "max_position_embeddings": 1,
    "type_vocab_size": 0,
    "pad_token_id": 0,
}
# These describe the files that the source was saved as, and the code that came with them.
_OUTDATED = ("torch_dtype", "transformers_version", "_name_or_path", "auto_map")
_OF_THE_LABELS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type", "finetuning_task")
# sentence-transformers' CrossEncoder applies these to the logits.
_OF_THE_SCORES = ("sbert_ce_default_activation_function", "sentence_transformers")


class UnsupportedModel(UserError):
    """A config.json that describes no model that we compute. transformers may still run it."""


def _activations(family: Family) -> dict[str, str]:
    return GATED_ACTIVATIONS if family.layout.gated else ACTIVATIONS


def fits_transformers(config: EncoderConfig) -> bool:
    return config.layer.activation in _activations(family_of(config)).values()


def from_json(values: Values, source: str) -> EncoderConfig:
    """The encoder, with the head that its file names. `source` starts each error."""
    try:
        return _read(values)
    except (TypeError, ValueError, AttributeError) as error:  # The last is for a value that should be a mapping.
        raise UnsupportedModel(f"{source}: {error}") from None


def _family(values: Values) -> Family:
    if values.get("model_type") != OWN_TYPE:
        known = [name for name, family in FAMILIES.items() if family.has_text]
        return FAMILIES[one_of("model_type", values.get("model_type"), known)]
    if (version := values.get("format_version")) != OWN_FORMAT_VERSION:
        raise UserError(f"this bert-engine reads format {OWN_FORMAT_VERSION}; got {version}")
    return FAMILIES["megatron-bert" if values.get("pre_layer_norm") else "bert"]


def _read(values: Values) -> EncoderConfig:
    family = _family(values)
    if values.get("quantization_config"):
        raise UserError("quantization_config is set, and the fused layers take only weights that are not quantized")
    for key, needed in family.fixed.items():
        if values.get(key) not in (None, needed):
            raise UserError(f"{key} must be {needed}; got {values[key]}")
    fields = {ours: usual if values.get(key) is None else values[key] for ours, (key, usual) in family.keys.items()}
    for ours in _LEAST.keys() & fields.keys():
        if fields[ours] is not None:  # A decoder may have no padding token.
            whole_number(family.keys[ours][0], fields[ours], _LEAST[ours])
    if "activation" in fields and values["model_type"] != OWN_TYPE:
        known = _activations(family)
        fields["activation"] = known[one_of(family.keys["activation"][0], fields["activation"], known)]
    fields |= {"pre_layer_norm": family.layout.pre_layer_norm, **family.read(values, fields)}
    layer = TransformerConfig(**{key: fields.pop(key) for key in _LAYER_FIELDS & fields.keys()})
    extras = {key: values[key] for key in family.extras if key in values}
    flags = {"tie_word_embeddings": fields["tied"]} | {
        k: v for k, v in extras.items() if type(family.extras[k]) is bool
    }
    for key, flag in flags.items():
        if isinstance(flag, str):  # "false" would count as true
            raise UserError(f"{key} must be true or false, without quotes; got {flag!r}")
    for key in ("classifier_dropout", "seq_classif_dropout", "qa_dropout"):
        rate(key, extras.get(key) or 0)
    config = EncoderConfig(layer=layer, family=family.model_type, extras=extras, **fields)
    if HEADS[head := _head(values, family)].has_labels:
        return config.with_head(head, _labels(values), values.get("problem_type"))
    return config.with_head(head)


def _head(values: Values, family: Family) -> HeadKind:
    usual = "Model" if family.causal else "ForMaskedLM"
    name = str((values.get("architectures") or [usual])[0]).replace("ForPreTraining", "ForMaskedLM")
    if name == "ElectraForMaskedLM" and name not in values["architectures"]:  # a discriminator
        return "none"
    if name.endswith("ForCausalLM") and not family.causal:
        return "none"
    return next((head for head, model in HEADS.items() if name.endswith(model.class_ending)), "none")


def _labels(values: Values) -> list[str]:
    if not (by_id := values.get("id2label")):
        return [f"LABEL_{index}" for index in range(whole_number("num_labels", values.get("num_labels", 2)))]
    names = {str(key): str(name) for key, name in by_id.items()}
    if names.keys() != {str(index) for index in range(len(names))}:
        raise UserError(f"id2label must number its labels from 0 with no gap; got {', '.join(names):.80}")
    return [names[str(index)] for index in range(len(names))]


def to_json(config: EncoderConfig, inherited: Values) -> dict[str, Any]:
    """`inherited` is the config.json of the model that this one started from, or empty."""
    family, labelled = family_of(config), HEADS[config.head].has_labels
    outdated = [*_OUTDATED, *_OF_THE_LABELS] if labelled else [*_OUTDATED]
    if labelled and (_head(inherited, family) != config.head or tuple(_labels(inherited)) != config.labels):
        outdated += _OF_THE_SCORES
    values = {key: value for key, value in inherited.items() if key not in outdated}
    for ours, (key, _) in family.keys.items():
        if ours != "activation":
            values[key] = getattr(config.layer if ours in _LAYER_FIELDS else config, ours)
    values |= {**config.extras, **family.write(config), "dtype": "float32"}
    if labelled:
        values["id2label"] = {str(index): label for index, label in enumerate(config.labels)}
        values["label2id"] = {label: index for index, label in enumerate(config.labels)}
        values |= {"problem_type": config.problem_type} if config.problem_type else {}
    pretraining = f"{family.names.classes}ForPreTraining"
    both_heads = config.next_sentence or (
        family.names.next_sentence_head and inherited.get("architectures") == [pretraining]
    )
    name = (
        pretraining
        if both_heads and config.head == "masked_lm"
        else family.names.classes + HEADS[config.head].class_ending
    )

    activation = config.layer.activation
    if not fits_transformers(config):
        own = {"format_version": OWN_FORMAT_VERSION, "pre_layer_norm": config.layer.pre_layer_norm}
        values |= {"model_type": OWN_TYPE, "hidden_act": activation, **own}
        values.pop("architectures", None)
        return values if config.head == "masked_lm" else {**values, "architectures": [name]}
    if "activation" in family.keys:
        theirs = next(theirs for theirs, ours in _activations(family).items() if ours == activation)
        values.setdefault(family.keys["activation"][0], theirs)
    return {**values, "model_type": family.model_type, "architectures": [name]}
