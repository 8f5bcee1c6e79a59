"""Files that appear whole or not at all."""

import errno
import os
import shutil

import pytest

from bert_engine.support.atomic import WriteError, replacing


def test_two_jobs_that_write_one_file_never_mix(tmp_path):
    path = tmp_path / "out.txt"
    with replacing(path) as first:
        first.write_text("first")
        with replacing(path) as second:
            second.write_text("second")
        assert path.read_text() == "second"
    assert path.read_text() == "first" and os.listdir(tmp_path) == ["out.txt"]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), Exception("I/O error: full (os error 28)")])
def test_a_full_disk_names_the_destination_and_leaves_nothing(tmp_path, error):
    with pytest.raises(WriteError) as raised, replacing(tmp_path / "model") as folder, replacing(folder / "a") as file:
        file.write_text("half")
        raise error
    assert str(raised.value) == f"cannot write {tmp_path / 'model'}: No space left on device"
    assert not os.listdir(tmp_path)


def test_the_next_write_removes_what_a_kill_has_left(tmp_path):
    with replacing(tmp_path / "live" / "a") as draft:
        draft.write_text("half")
        shutil.copytree(tmp_path / "live", tmp_path / "killed")
    (tmp_path / "killed" / ".mine.partial").mkdir()
    (tmp_path / "killed" / ".c.killed-before-its-lock.bert-engine.partial").mkdir()
    with replacing(tmp_path / "killed" / "b") as draft:
        draft.touch()
    assert sorted(os.listdir(tmp_path / "killed")) == [".mine.partial", "b"]


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "a").touch(0o600)
    with replacing(tmp_path / "a") as draft:
        draft.write_text("new")
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600
