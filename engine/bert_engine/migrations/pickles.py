"""Opens what `torch.save` wrote while the package had another name, or its classes other homes."""

import os
import pickle
import types
from typing import IO, Any

_OLD_PACKAGE = "engine"
# A stored module and name, both without the package, and where that is today. All else has stayed in its place.
_MOVED: dict[tuple[str, str], tuple[str, str]] = {
    ("models.bert", "BertConfig"): ("models.config", "EncoderConfig"),
    ("models.bert", "Bert"): ("models.heads.masked_lm", "Bert"),
    ("models.heads", "SequenceClassifier"): ("models.heads.classifiers", "SequenceClassifier"),
    ("models.heads", "TokenClassifier"): ("models.heads.classifiers", "TokenClassifier"),
}
_OUR_FOLDERS = ("compat", "layer", "models", "ops")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package, _, within = module.partition(".")
        # The rest of `engine` is a user's own engine.py, or a package of that name.
        if package == "bert_engine" or (package == _OLD_PACKAGE and within.partition(".")[0] in _OUR_FOLDERS):
            within, name = _MOVED.get((within, name), (within, name))
            module = f"bert_engine.{within}"
        return super().find_class(module, name)


def load_pickle(file: str | os.PathLike[str] | IO[bytes], map_location: Any = None) -> Any:
    """Returns what `torch.load(file, weights_only=False)` gave in the release that wrote the file.

    A pickle can run any code, so open only files that you trust.
    """
    import torch

    renaming = types.ModuleType("renaming_pickle")
    vars(renaming).update(Unpickler=_Unpickler, load=lambda stream, **options: _Unpickler(stream, **options).load())
    return torch.load(file, map_location, pickle_module=renaming, weights_only=False)
