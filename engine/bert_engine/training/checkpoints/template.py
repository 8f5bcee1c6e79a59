"""Finds damage in a run's template before it reaches a model."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError

from bert_engine.migrations.checkpoints import check_file_without_digest
from bert_engine.support.disk import blocks
from bert_engine.support.errors import UserError
from bert_engine.training.folder import files_under


def digest_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            for block in blocks(file):
                digest.update(block)
    return digest.hexdigest()


def digest_template(template: Path) -> dict[str, str]:
    return {path.relative_to(template).as_posix(): digest_files([path]) for path in files_under(template)}


def check_template(template: Path, digests: Mapping[str, str]) -> None:
    """Raises a UserError that names the first file which is not as the run wrote it."""
    for path in [template / name for name in digests] or files_under(template):
        try:
            if not digests:
                check_file_without_digest(path)
            elif digest_files([path]) != digests[path.relative_to(template).as_posix()]:
                raise ValueError("it is not what the run wrote")
        except (OSError, ValueError, SafetensorError) as error:
            raise UserError(
                f"{path} is damaged: {getattr(error, 'strerror', None) or error}. Put it back from a copy, or from "
                "the template of a run that you start with the same config and another output"
            ) from None
