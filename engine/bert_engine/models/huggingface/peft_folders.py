"""Applies a PEFT adapter that lies beside a model's weights, or alone, with PEFT's own code."""

import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any

from bert_engine.models.heads import HEADS
from bert_engine.models.huggingface.folders import (
    ADAPTER_CONFIG,
    ADAPTER_SETTINGS,
    CONFIG_FILE,
    find_weights,
    hub_name_of,
    locate,
    read_json,
)
from bert_engine.support.disk import stamp
from bert_engine.support.errors import UserError, first_line
from bert_engine.support.run_layout import RunLayout

_PREFIX = "bert-engine-merged-"
_NOT_COPIED = ("adapter_*", "model*.safetensors*", "pytorch_model*", ".*", "onnx", "openvino", "checkpoint*")
_HEAD_WEIGHTS = (".classifier.weight", ".classifier.out_proj.weight", ".score.weight")


def merged_folder(folder: Path, name: str) -> Path:
    """Returns the folder of a plain model that has the adapter of `folder` in its weights. It lasts for the process."""
    run = RunLayout(folder.absolute().parent)
    if folder.absolute() == run.adapter and run.template.is_dir() and (run.model / CONFIG_FILE).is_file():
        return run.model  # A run of ours has merged it already, and knows the names of its labels.
    stamps = tuple(tuple(stamp(path)) for path in sorted(folder.iterdir()) if path.is_file())
    return Path(_merge(folder.absolute(), name, stamps).name)


def sources_of(name: str) -> list[Path]:
    """Returns the local folders of an adapter and of its model, which `merged_folder` reads. A plain model has none."""
    if hub_name_of(name) or not ((folder := locate(name)) / ADAPTER_CONFIG).is_file():
        return []
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    has_local_base = base and not hub_name_of(base) and not _has_own_weights(folder, name)
    return [folder, locate(base)] if has_local_base else [folder]


def is_merged(folder: Path) -> bool:
    return folder.name.startswith(_PREFIX)


@functools.cache
def _merge(folder: Path, name: str, stamps: object) -> "tempfile.TemporaryDirectory[str]":
    try:
        import peft
    except ImportError:
        raise UserError(f"{name} has an adapter ({ADAPTER_CONFIG}), which needs PEFT; run: pip install peft") from None
    settings = read_json(folder / ADAPTER_CONFIG)
    base_name = name if _has_own_weights(folder, name) else settings.get("base_model_name_or_path")
    if not base_name:
        raise UserError(f"{folder / ADAPTER_CONFIG} must name its model as base_model_name_or_path")
    base, merged = locate(base_name), tempfile.TemporaryDirectory(prefix=_PREFIX)
    if base.absolute() != folder and (base / ADAPTER_CONFIG).is_file():
        raise UserError(f"{name} is an adapter of {base_name}, which has an adapter itself; merge that one first")
    target, weights = Path(merged.name), find_weights(base, hub_name_of(base_name))
    own = folder / ADAPTER_SETTINGS
    for source in [own] if (own / CONFIG_FILE).is_file() else dict.fromkeys((base.absolute(), folder)):
        _copy_small_files(source, target)
    with tempfile.TemporaryDirectory() as plain:  # Without the adapter's files, which transformers would apply itself.
        for file in (*weights, *base.glob("*.index.json"), target / CONFIG_FILE):
            Path(plain, file.name).symlink_to(file.absolute())
        try:
            trained = peft.load_peft_weights(str(folder), device="cpu")
            model, missing = _load_base(Path(plain), settings, trained)
            wrapped = peft.PeftModel.from_pretrained(model, str(folder))
            _check_whole(wrapped, trained, missing, name)
            wrapped.merge_and_unload().save_pretrained(target)
        except UserError:
            raise
        except Exception as error:  # Each kind of adapter fails in its own way where it cannot be merged.
            kind = settings.get("peft_type")
            raise UserError(
                f"the {kind} adapter of {name} cannot be merged into its model: {first_line(error)}"
            ) from None
    return merged


def _has_own_weights(folder: Path, name: str) -> bool:
    try:
        return (folder / CONFIG_FILE).is_file() and bool(find_weights(folder, hub_name_of(name)))
    except UserError:
        return False


def _copy_small_files(source: Path, target: Path) -> None:
    skipped = {path for pattern in _NOT_COPIED for path in source.glob(pattern)}
    for path in set(source.iterdir()) - skipped:
        if path.is_file() and path.suffix not in (".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx"):
            shutil.copyfile(path, target / path.name)
        elif path.name[0].isdigit() and path.is_dir():  # a module of sentence-transformers
            shutil.copytree(path, target / path.name, dirs_exist_ok=True)


def _load_base(folder: Path, settings: dict[str, Any], trained: dict[str, Any]) -> tuple[Any, list[str]]:
    """Returns the model under the adapter's kind of head, and the names of the weights that its files lack."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    named = str((settings.get("auto_mapping") or {}).get("base_model_class") or (config.architectures or ["Model"])[0])
    by_task = [head for head in HEADS.values() if head.peft_task and head.peft_task == settings.get("task_type")]
    by_class = [head for head in HEADS.values() if named.replace("PreTraining", "MaskedLM").endswith(head.class_ending)]
    if not (heads := by_task if settings.get("task_type") else by_class):
        raise ValueError(f"it is for {settings.get('task_type') or named}")
    sizes = [len(tensor) for key, tensor in trained.items() if key.endswith(_HEAD_WEIGHTS)]
    if sizes and sizes[-1] != config.num_labels:
        config.num_labels = sizes[-1]
    model, found = getattr(transformers, heads[0].auto_class).from_pretrained(
        folder, config=config, dtype="float32", ignore_mismatched_sizes=bool(sizes), output_loading_info=True
    )
    missing = [*found["missing_keys"], *(mismatch[0] for mismatch in found["mismatched_keys"])]
    return model, [key for key in missing if heads[0].kind != "none" or "pooler" not in key]


def _check_whole(wrapped: Any, trained: dict[str, Any], missing: list[str], name: str) -> None:
    """PEFT leaves at random what neither file has, and passes over what fits no module."""
    import peft

    saved = {key.removeprefix("base_model.model.") for key in trained}
    if lacking := set(missing) - saved:
        raise UserError(f"neither the adapter of {name} nor its model has {min(lacking)}")
    known = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False).keys()
    if strays := [key for key in trained if "lora_" in key and key not in known]:
        raise UserError(f"the adapter of {name} has {strays[0]}, which fits no module of its model")
