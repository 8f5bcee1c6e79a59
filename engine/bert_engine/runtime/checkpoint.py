"""The checkpoint format: a folder with `checkpoint.json` and the two safetensors files that it names.

A checkpoint exists once its `checkpoint.json` does, and that is put in place last, by a rename. The tensor files are
named after their checksums, so a new checkpoint never overwrites the files of the one that it replaces.
"""

import json
import os
import re
import shutil
import zlib
from collections import Counter
from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from bert_engine.migrations.checkpoints import upgrade_manifest
from bert_engine.support.atomic import WriteError, flush, replacing, scratch_folder, writing
from bert_engine.support.disk import checksum
from bert_engine.support.errors import UserError

FORMAT, VERSION = "bert-engine checkpoint", 2
MANIFEST = "checkpoint.json"
_TENSOR_FILE = re.compile(r"(weights|optimizer)-[0-9a-f]{8}\.safetensors")

Folder = str | os.PathLike[str]


class DamagedCheckpoint(UserError):
    """A file of a checkpoint is missing, or is not what was written."""


@dataclass(frozen=True)
class Manifest:
    step: int
    engine: dict[str, Any]  # the Engine's state, but for its tensors
    notes: dict[str, Any]  # the caller's
    tied: dict[str, str]  # each further name of a weight, with the name that it is stored under
    files: dict[str, dict[str, int]]  # "weights" and "optimizer", each with its "bytes" and "crc32"
    left_out: dict[str, int]  # frozen weights, each with a checksum

    def file_name(self, part: str) -> str:
        return f"{part}-{self.files[part]['crc32']:08x}.safetensors"


@dataclass(frozen=True)
class Contents:
    """All that a checkpoint holds. The names of a tied weight have the same tensor."""

    step: int
    engine: dict[str, Any]
    notes: dict[str, Any]
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    left_out: dict[str, int]


def write_checkpoint(folder: Folder, contents: Contents) -> None:
    """Whatever stops it, `folder` holds the new checkpoint or what it held before. Other files there are kept."""
    folder = Path(folder).resolve()
    _check_destination(folder)
    try:
        if folder.exists():
            with writing(folder), scratch_folder(folder, "checkpoint") as draft:
                _replace_files(draft, folder, _write_files(draft, contents))
        else:
            with replacing(folder) as draft:
                draft.mkdir()
                _write_files(draft, contents)
    except WriteError as error:
        message = f"cannot save a checkpoint in {folder}: {error.reason}. Earlier checkpoints are intact"
        raise WriteError(message, error.reason) from None


def remove_checkpoint(folder: Folder) -> None:
    """Deletes the whole folder, without ever leaving half a checkpoint under its name."""
    folder = Path(folder)
    # With no lock file, which a full disk would refuse. A run removes what a kill leaves under this name.
    hidden = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(hidden, ignore_errors=True)
    folder.rename(hidden)
    shutil.rmtree(hidden)


def read_manifest(folder: Folder) -> Manifest:
    """Checks `checkpoint.json` alone, so it is quick."""
    path = Path(folder) / MANIFEST
    if not path.parent.is_dir():
        raise UserError(f"there is no checkpoint at {folder}: it is not a folder")
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise DamagedCheckpoint(f"{folder} holds no whole checkpoint: {path}: {error.strerror}") from None
    except ValueError:
        raise DamagedCheckpoint(f"{path} is damaged: it is not JSON") from None
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise DamagedCheckpoint(f"{path} is damaged, or is not from bert-engine")
    version = content.pop("version", None)
    if isinstance(version, int) and version > VERSION:
        raise UserError(f"{path} has format version {version}, and this bert-engine reads up to {VERSION}; upgrade it")
    if version not in range(1, VERSION + 1) or content.pop("crc32", None) != _checksum_of_json(content):
        raise DamagedCheckpoint(f"{path} is damaged: its checksum does not match")
    return Manifest(**upgrade_manifest(content, version))


def verify(folder: Folder) -> Manifest:
    """Checks every byte."""
    manifest = read_manifest(folder)
    for part in manifest.files:
        _checked_file(folder, manifest, part)
    return manifest


def read_tensors(folder: Folder, manifest: Manifest, part: str) -> dict[str, Tensor]:
    """Returns the tensors of `part`, which is "weights" or "optimizer", on the CPU."""
    tensors = load_file(_checked_file(folder, manifest, part))
    return tensors | {name: tensors[stored] for name, stored in manifest.tied.items() if part == "weights"}


def read_weights(folder: Folder) -> dict[str, Tensor]:
    """Returns the module's `state_dict`, less any frozen weights that were left out."""
    return read_tensors(folder, read_manifest(folder), "weights")


def _check_destination(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"a checkpoint needs a folder; {folder} is a file")
    if (
        (folder / MANIFEST).exists()
        and not _tensor_files(folder)
        and FORMAT.encode() not in (folder / MANIFEST).read_bytes()
    ):
        raise UserError(
            f"{folder / MANIFEST} is not from bert-engine, and will not be overwritten; choose another folder"
        )


def _tensor_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _TENSOR_FILE.fullmatch(path.name)]


def memory_of(tensor: Tensor) -> Hashable:
    """Returns a key that is the same for all the names of a tied weight."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _tied_names(weights: Mapping[str, Tensor]) -> dict[str, str]:
    first: dict[Hashable, str] = {}
    stored = {name: first.setdefault(memory_of(tensor), name) for name, tensor in weights.items()}
    return {name: other for name, other in stored.items() if name != other}


def separate_on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory. Only those are copied, since copying takes longer than writing."""
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    return {n: t.to("cpu", copy=users[t.untyped_storage().data_ptr()] > 1).contiguous() for n, t in tensors.items()}


def _write_files(draft: Path, contents: Contents) -> list[str]:
    """Returns the names of the tensor files."""
    tied = _tied_names(contents.weights)
    manifest = Manifest(contents.step, contents.engine, contents.notes, tied, {}, contents.left_out)
    parts = {"optimizer": contents.optimizer, "weights": {n: w for n, w in contents.weights.items() if n not in tied}}
    (draft / MANIFEST).touch()
    # The files are written side by side, since a pre-empted run has seconds to save in.
    with ThreadPoolExecutor(len(parts)) as pool:
        written = {part: pool.submit(_write_file, draft / part, separate_on_cpu(parts[part])) for part in parts}
    for part, described in written.items():
        manifest.files[part] = described.result()
        (draft / part).rename(draft / manifest.file_name(part))
    content = json.loads(json.dumps(asdict(manifest)))  # as a reader will see it
    content = {"format": FORMAT, "version": VERSION, **content, "crc32": _checksum_of_json(content)}
    (draft / MANIFEST).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    flush(draft / MANIFEST)
    return [manifest.file_name(part) for part in parts]


def _write_file(path: Path, tensors: dict[str, Tensor]) -> dict[str, int]:
    """Returns the file's size and checksum, once it is on the disk."""
    save_file(tensors, path)
    with suppress(OSError):  # Not every file system has modes.
        shutil.copymode(path.with_name(MANIFEST), path)  # safetensors may leave it readable by its owner alone.
    with ThreadPoolExecutor(1) as pool:
        described = pool.submit(_describe_file, path)
        flush(path)
    return described.result()


def _replace_files(draft: Path, folder: Path, tensor_files: list[str]) -> None:
    for name in (*tensor_files, MANIFEST):
        (draft / name).replace(folder / name)
        flush(folder)
    for path in _tensor_files(folder):
        if path.name not in tensor_files:
            path.unlink()


def _checked_file(folder: Folder, manifest: Manifest, part: str) -> Path:
    path, written = Path(folder) / manifest.file_name(part), manifest.files[part]
    try:
        found = _describe_file(path)
    except OSError as error:
        raise DamagedCheckpoint(f"{folder} is damaged: {path}: {error.strerror}") from None
    if found["bytes"] != written["bytes"]:
        raise DamagedCheckpoint(f"{path} is damaged: {written['bytes']} bytes were written; it has {found['bytes']}")
    if found != written:
        raise DamagedCheckpoint(f"{path} is damaged: its checksum does not match")
    return path


def _describe_file(path: Path) -> dict[str, int]:
    return {"bytes": path.stat().st_size, "crc32": checksum(path)}


def _checksum_of_json(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
