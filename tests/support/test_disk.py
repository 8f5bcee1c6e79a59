import random
import zlib

import pytest

from bert_engine.support import disk


@pytest.mark.parametrize("size", [0, 1, 15, 16, 17, 100])
def test_a_checksum_is_that_of_the_bytes_whatever_their_blocks(tmp_path, monkeypatch, size):
    monkeypatch.setattr(disk, "_BLOCK", 16)
    path, content = tmp_path / "file", random.Random(size).randbytes(size)
    path.write_bytes(content)
    assert disk.checksum(path) == disk.checksum(path, stop=size + 5) == zlib.crc32(content)
    for middle in range(size + 1):
        start = disk.checksum(path, stop=middle)
        assert start == zlib.crc32(content[:middle])
        assert disk.checksum(path, middle, crc=start) == zlib.crc32(content)
