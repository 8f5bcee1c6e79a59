"""The checkpoint format: a folder with `checkpoint.json` and the two safetensors files that it names.

A checkpoint exists once its `checkpoint.json` does, and that is put in place last, by a rename. The tensor files are
named after their checksums, so a new checkpoint never overwrites the files of the one that it replaces.
"""

import errno
import json
import os
import re
import shutil
import zlib
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from bert_engine.migrations.checkpoints import upgrade_manifest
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


def write_checkpoint(
    folder: Folder,
    *,
    step: int,
    engine: dict[str, Any],
    notes: dict[str, Any],
    weights: Mapping[str, Tensor],
    optimizer: Mapping[str, Tensor],
    left_out: Mapping[str, int] | None = None,
) -> None:
    """Whatever stops it, `folder` holds the new checkpoint or what it held before. Other files there are kept."""
    folder = Path(folder).resolve()
    _check_destination(folder)
    exists = folder.exists()
    staging = folder / ".checkpoint.partial" if exists else _hidden_sibling(folder)
    tied = _tied_names(weights)
    manifest = Manifest(step, engine, notes, tied, files={}, left_out=dict(left_out or {}))
    parts = {"optimizer": optimizer, "weights": {name: weights[name] for name in weights if name not in tied}}
    try:
        shutil.rmtree(staging, ignore_errors=True)  # left by a save that was killed
        staging.mkdir(parents=True)
        _stage(staging, manifest, parts)
        if exists:
            _replace_files(staging, folder, [manifest.file_name(part) for part in parts])
        else:
            staging.rename(folder)
            _flush(folder.parent)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot save a checkpoint in {folder}: {reason}. Earlier checkpoints are intact") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove_checkpoint(folder: Folder) -> None:
    """Deletes the whole folder, without ever leaving half a checkpoint under its name."""
    hidden = _hidden_sibling(Path(folder))
    shutil.rmtree(hidden, ignore_errors=True)
    Path(folder).rename(hidden)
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
    """`part` is "weights" or "optimizer". The tensors are on the CPU."""
    tensors = load_file(_checked_file(folder, manifest, part))
    return tensors | {name: tensors[stored] for name, stored in manifest.tied.items() if part == "weights"}


def read_weights(folder: Folder) -> dict[str, Tensor]:
    """The module's `state_dict`, less any frozen weights that were left out."""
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


def _hidden_sibling(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def _tensor_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _TENSOR_FILE.fullmatch(path.name)]


def _tied_names(weights: Mapping[str, Tensor]) -> dict[str, str]:
    first: dict[object, str] = {}
    stored = {name: first.setdefault((t.data_ptr(), t.dtype, t.shape, t.stride()), name) for name, t in weights.items()}
    return {name: other for name, other in stored.items() if name != other}


def separate_on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory. Only those are copied, since copying takes longer than writing."""
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    return {n: t.to("cpu", copy=users[t.untyped_storage().data_ptr()] > 1).contiguous() for n, t in tensors.items()}


def _stage(staging: Path, manifest: Manifest, parts: Mapping[str, Mapping[str, Tensor]]) -> None:
    (staging / MANIFEST).touch()
    # Flushes and checksums run beside the writing, since a pre-empted run has seconds to save in.
    with ThreadPoolExecutor(2 * len(parts)) as pool:
        finishing = {}
        for part, tensors in parts.items():
            path = staging / part
            save_file(separate_on_cpu(tensors), path)
            with suppress(OSError):  # Not every file system has modes.
                shutil.copymode(staging / MANIFEST, path)  # safetensors may leave it readable by its owner alone.
            finishing[part] = pool.submit(_flush, path), pool.submit(_describe_file, path)
    for part, (flushed, described) in finishing.items():
        flushed.result()
        manifest.files[part] = described.result()
        (staging / part).rename(staging / manifest.file_name(part))
    content = json.loads(json.dumps(asdict(manifest)))  # as a reader will see it
    content = {"format": FORMAT, "version": VERSION, **content, "crc32": _checksum_of_json(content)}
    (staging / MANIFEST).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    _flush(staging / MANIFEST)
    _flush(staging)


def _replace_files(staging: Path, folder: Path, tensor_files: list[str]) -> None:
    for name in (*tensor_files, MANIFEST):
        (staging / name).replace(folder / name)
        _flush(folder)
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
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": file.tell(), "crc32": checksum}


def _checksum_of_json(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _flush(path: Path) -> None:
    """To the disk, so that a rename cannot outlast the data in a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
