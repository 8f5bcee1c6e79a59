"""Turns a file's bytes into text, and a failure to do so into a message."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from bert_engine.support.errors import UserError

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office file; unpack it, or save its text as .txt, .jsonl, .csv or .parquet",
    b".{257}ustar[ \0]": "a tar archive; unpack it",
    b"%PDF-": "a PDF; save its text as .txt",
    b"PAR1\x15": "Parquet; end its name in .parquet",
    b"version https://git-lfs": "a pointer of Git LFS, and not the data; run `git lfs pull`",
}
_PZSTD = b"P*M\x18"  # It opens with a frame to skip, which xopen does not know for zstd.


def unpack(file: IO[bytes]) -> Any:
    """By the first bytes and not by the name, since browsers unpack a download and keep its name."""
    from xopen import xopen

    nameless = open(file.fileno(), "rb", closefd=False)  # noqa: SIM115
    nameless.seek(0)
    return xopen(nameless, "rb", threads=0, format="zst" if nameless.peek(4).startswith(_PZSTD) else None)


@contextmanager
def open_text(file: IO[bytes], errors: str = "strict") -> Iterator[IO[str]]:
    """The text of an open file from its start, unpacked, with every kind of line end read as a newline."""
    try:
        head = unpack(file).read(512)
        if kinds := [kind for magic, kind in _NOT_TEXT.items() if re.match(magic, head, re.DOTALL)]:
            raise UserError(f"{file.name} is {kinds[0]}")
        yield io.TextIOWrapper(unpack(file), json.detect_encoding(head[:4]), errors)
    except UserError:
        raise
    except UnicodeDecodeError as error:
        raise UserError(
            f"{file.name}, line {_undecodable_line(file)}: the byte 0x{error.object[error.start]:02x} is not "
            f"{error.encoding.upper()}; save the file as UTF-8, for example with `iconv -f WINDOWS-1252 -t UTF-8`"
        ) from None
    except Exception as error:  # Each decompressor has errors of its own.
        raise UserError(f"{file.name} is damaged or cut short ({error}); copy it again") from error


def _undecodable_line(file: IO[bytes]) -> int:
    """Found by a second pass, since the first decodes ahead of its reader: where two ways to mend the text differ."""
    with open(file.name, "rb") as again, open_text(file, "replace") as one, open_text(again, "ignore") as other:
        return next((number for number, line in enumerate(one, 1) if line != other.readline()), 1)
