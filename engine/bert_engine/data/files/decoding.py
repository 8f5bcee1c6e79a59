"""Turns a file's bytes into text, and a failure to do so into a message."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from bert_engine.support.errors import UserError

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office file; unpack it, or end the name of a workbook in .xlsx",
    b"\xd0\xcf\x11\xe0": "an Office file; end the name of a workbook in .xls, and save any other as .txt",
    b".{257}ustar[ \0]": "a tar archive; unpack it",
    b"%PDF-": "a PDF; save its text as .txt",
    b"PAR1\x15": "Parquet; end its name in .parquet",
    b"version https://git-lfs": "a pointer of Git LFS, and not the data; run `git lfs pull`",
}
_PZSTD = b"P*M\x18"  # It opens with a frame to skip, which xopen does not know for zstd.
_SURROGATE = re.compile(b"\xed[\xa0-\xbf][\x80-\xbf]")


class UndecodableFile(UserError):
    """A file's bytes are not text in the encoding that it is read in."""


def unpack(file: IO[bytes]) -> Any:
    """Decompresses by the first bytes and not by the name, since browsers unpack a download and keep its name."""
    from xopen import xopen

    nameless = open(file.fileno(), "rb", closefd=False)  # noqa: SIM115
    nameless.seek(0)
    return xopen(nameless, "rb", threads=0, format="zst" if nameless.peek(4).startswith(_PZSTD) else None)


@contextmanager
def open_text(file: IO[bytes], errors: str = "strict", encoding: str | None = None) -> Iterator[IO[str]]:
    """Yields the text of an open file from its start, unpacked, with every kind of line end read as a newline."""
    try:
        head = unpack(file).read(512)
        if kinds := [kind for magic, kind in _NOT_TEXT.items() if re.match(magic, head, re.DOTALL)]:
            raise UserError(f"{file.name} is {kinds[0]}")
        yield io.TextIOWrapper(unpack(file), encoding or json.detect_encoding(head[:4]), errors)
    except UserError:
        raise
    except UnicodeDecodeError as error:
        line = _undecodable_line(file, encoding)
        raise UndecodableFile(f"{file.name}, line {line}: {_describe(error, encoding)}") from None
    except Exception as error:  # Each decompressor has errors of its own.
        raise UserError(f"{file.name} is damaged or cut short ({error}); copy it again") from error


def is_unicode(file: IO[bytes]) -> bool:
    with suppress(UndecodableFile), open_text(file) as text:
        while text.read(1 << 20):
            pass
        return True
    return False


def _describe(error: UnicodeDecodeError, encoding: str | None) -> str:
    found = error.object[error.start :]
    if "surrogate" in error.reason or (not encoding and _SURROGATE.match(found)):
        return (
            "this is half of a surrogate pair, which is left when a program cuts an emoji in two or writes its halves "
            "apart; remove such halves, as `iconv -c -f UTF-8 -t UTF-8` does"
        )
    return (
        f"the byte 0x{found[0]:02x} is not {(encoding or error.encoding).upper()}; save the file as UTF-8, or set "
        "data.encoding to the one that it has, such as cp1252 for Excel's CSV in Western Europe and the Americas"
    )


def _undecodable_line(file: IO[bytes], encoding: str | None) -> int:
    """Returns the first line where two ways to mend the text differ. The failed pass had read further."""
    with (
        open(file.name, "rb") as again,
        open_text(file, "replace", encoding) as one,
        open_text(again, "ignore", encoding) as other,
    ):
        return next((number for number, line in enumerate(one, 1) if line != other.readline()), 1)


def whole_characters(text: str) -> str:
    """Replaces half an emoji, which JSON can spell and no tokenizer takes."""
    return text if text.isascii() else text.encode(errors="replace").decode()
