"""Writes files and folders so that they appear whole or not at all, whatever stops the process."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bert_engine.support.errors import UserError
from bert_engine.support.locks import LockBusy, try_lock

# Libraries written in Rust, such as safetensors and tokenizers, raise errors of their own with this in the text.
_RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")
_SCRATCH_SUFFIX, _LOCK, _DRAFTS = ".bert-engine.partial", "lock", "bert-engine-draft"


class WriteError(UserError):
    """The disk is full, or the place may not be written."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write into a WriteError that names `path` and the cause."""
    try:
        yield
    except UserError as error:
        if isinstance(error, WriteError) and _DRAFTS in str(error):  # The user knows no draft by its name.
            raise WriteError(f"cannot write {path}: {error.reason}", error.reason) from None
        raise
    except Exception as error:
        if isinstance(error, OSError):
            reason = os.strerror(error.errno) if error.errno else str(error)
        elif code := _RUST_OS_ERROR.search(str(error)):
            reason = os.strerror(int(code[1]))
        else:
            raise
        raise WriteError(f"cannot write {path}: {reason}", reason) from None


@contextmanager
def replacing(path: Path, tidy: bool = True) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder, which takes the place of `path` when the block ends.

    The draft has the name of `path`, so a library may go by its suffix. A folder replaces only an empty one, and a
    link at `path` is replaced, not followed. Without `tidy`, the caller of many writes into one folder removes its
    abandoned drafts itself, once.
    """
    with writing(path), scratch_folder(path.parent, path.name, tidy) as scratch:
        draft = scratch / path.name
        yield draft
        for written in (*draft.rglob("*"), draft):
            flush(written)
        with suppress(OSError):  # A private file stays private. There may be none, or no modes on this file system.
            shutil.copymode(path, draft)
        draft.replace(path)
        flush(path.parent)


@contextmanager
def scratch_folder(parent: Path, name: str, tidy: bool = True) -> Iterator[Path]:
    """Yields an empty, hidden folder under `parent` that no other job shares, and removes it afterwards."""
    parent.mkdir(parents=True, exist_ok=True)
    if tidy:
        remove_abandoned_drafts(parent)
    with ExitStack() as stack:
        while True:
            folder = Path(tempfile.mkdtemp(_SCRATCH_SUFFIX, f".{name[:50]}.", parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            with suppress(LockBusy, FileNotFoundError):  # Until it is locked, another job may take it for abandoned.
                stack.enter_context(try_lock(folder / _LOCK))
                (folder / _DRAFTS).mkdir()
                break
        yield folder / _DRAFTS


def remove_abandoned_drafts(parent: Path) -> None:
    """Removes what killed processes have left in `parent`. A process that is still writing holds its draft's lock."""
    for folder in list(parent.glob(f".*{_SCRATCH_SUFFIX}")):
        with suppress(LockBusy, OSError), try_lock(folder / _LOCK):
            shutil.rmtree(folder)


def flush(path: Path) -> None:
    """Forces a file or a folder to the disk, so that a rename cannot outlast the data in a power cut."""
    with suppress(PermissionError):  # A folder may be writable and not readable.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot flush a folder.
                raise
        finally:
            os.close(descriptor)
