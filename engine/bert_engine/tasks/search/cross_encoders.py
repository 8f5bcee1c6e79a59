"""Tells a cross-encoder of sentence-transformers from any other classifier, by what it has saved."""

from pathlib import Path

from bert_engine.models.huggingface.folders import CONFIG_FILE
from bert_engine.models.huggingface.sentence_modules import model_type, read_settings
from bert_engine.tasks.search.recipe import Recipe

IDENTITY, SIGMOID = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Sigmoid"
_EARLY_KEY = "sbert_ce_default_activation_function"


def saved_activation(folder: Path | None) -> str | None:
    """Returns the full name of the class. Without one, a single output gets a sigmoid and several get nothing."""
    settings = read_settings(folder / CONFIG_FILE) if folder else {}
    in_config = (settings.get("sentence_transformers") or {}).get("activation_fn") or settings.get(_EARLY_KEY)
    return Recipe.of_cross_encoder(folder).model.get("activation_fn") or in_config


def cross_encoder_task(folder: Path) -> str | None:
    """Returns None for any other model. One of several classes is a classifier, if that computes all that it does."""
    if model_type(folder) not in (None, "CrossEncoder"):
        return None
    settings, activation = read_settings(folder / CONFIG_FILE), str(saved_activation(folder)).rpartition(".")[2]
    # Our own classifiers name an activation too, which is this one.
    plain = "Sigmoid" if settings.get("problem_type") == "multi_label_classification" else "Identity"
    is_plain, saved = activation in ("None", plain), settings.get("sentence_transformers")
    if model_type(folder) is None:
        classifies = str((settings.get("architectures") or [""])[0]).endswith("ForSequenceClassification")
        if not classifies or (is_plain and not ("version" in saved if saved else _EARLY_KEY in settings)):
            return None
    recipe, outputs = Recipe.of_cross_encoder(folder), len(settings.get("id2label") or range(2))
    adds_more = recipe.modules[1:] or recipe.default_prompt or recipe.encoder.get("do_lower_case")
    return "classify" if outputs > 1 and is_plain and not adds_more and not recipe.has_own_length else "rerank"
