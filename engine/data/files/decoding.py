"""Turns a file's bytes into text, and a failure to do so into a message."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from engine.errors import UserError

# By the first bytes, since browsers unpack a download and keep its name.
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open}
_DECOMPRESSORS |= {b"BZh%d" % level: bz2.open for level in range(1, 10)}
_UNREADABLE = {b"PK\x03\x04": "a zip archive or an Office file", b"\x28\xb5\x2f\xfd": "a zstd file", b"%PDF-": "a PDF"}


@contextmanager
def open_text(file: IO[bytes]) -> Iterator[IO[str]]:
    """The text of an open file from its start, unpacked, with every kind of line end read as a newline."""
    try:
        stream, encoding = _unpack(file)
        text = io.TextIOWrapper(stream, encoding)
        try:
            yield text
        finally:
            if not file.closed:
                text.detach()  # The file stays the caller's to close.
    except UnicodeDecodeError as error:
        name = error.encoding.upper()
        raise UserError(
            f"{file.name}, line {_undecodable_line(file)}: the byte 0x{error.object[error.start]:02x} is not {name}; "
            "save the file as UTF-8, for example with `iconv -f WINDOWS-1252 -t UTF-8`"
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{file.name} is damaged or cut short ({error}); copy it again") from None


def _unpack(file: Any) -> tuple[Any, str]:
    """The unpacked bytes, and the encoding that their byte order mark names."""
    file.seek(0)
    head = file.peek(8)
    stream = next((opener(file) for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), file)
    head = stream.peek(512)
    kinds = [kind for magic, kind in _UNREADABLE.items() if head.startswith(magic)]
    if kinds or head[257:263] in (b"ustar\0", b"ustar "):
        kind = kinds[0] if kinds else "a tar archive"
        raise UserError(f"{file.name} is {kind}; unpack it, or save its text as .txt, .jsonl, .csv or .parquet")
    return stream, json.detect_encoding(head[:4])


def _undecodable_line(file: IO[bytes]) -> int:
    """Found by a second pass, since the first decodes ahead of the line that it hands out."""
    stream, encoding = _unpack(file)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        while block := stream.read1(1 << 16):
            line += decoder.decode(block).count("\n")
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
    return line
