"""The build cache, on a source tree of one small file."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bert_engine.native import build as building
from bert_engine.native.cache import library_path
from bert_engine.native.target import Target
from bert_engine.support.errors import UserError
from tests.native.tools import program, use_nvcc

CPU = Target(())


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Writes a source whose one function returns the given expression. The folders have spaces in their names."""
    (tmp_path / "my sources").mkdir()
    monkeypatch.setattr(building, "shipped", lambda _: tmp_path / "my sources")
    monkeypatch.setenv("BERT_ENGINE_CACHE", str(tmp_path / "my cache"))

    def write(expression):
        source = tmp_path / "my sources" / "answer.cpp"
        source.write_text(f'extern "C" __attribute__((visibility("default"))) int answer() {{ return {expression}; }}')
        os.utime(source, (0, 0))  # as an installer may leave it

    return write


def built_answer():
    return ctypes.CDLL(str(building.build(CPU))).answer()


def test_a_changed_source_is_rebuilt_whatever_its_date(answer):
    answer(1)
    assert built_answer() == 1
    answer(2)
    assert not building.find_built(CPU)
    assert built_answer() == 2


def test_a_warm_cache_needs_no_compiler(answer, monkeypatch):
    answer(1)
    library = building.build(CPU)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert building.build(CPU) == library
    answer(2)
    with pytest.raises(UserError, match="no-such-compiler"):
        building.build(CPU)


def test_builds_that_start_together_compile_once(answer, capsys):
    answer(3)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(building.build, [CPU] * 4))) == 1
    assert capsys.readouterr().err.count("building the extension") == 1


def test_a_compiler_error_is_quoted_and_nothing_is_published(answer):
    answer("undeclared")
    with pytest.raises(UserError, match=r"(?s)build\.log.*undeclared"):
        building.build(CPU)
    assert not building.find_built(CPU)


def test_a_killed_build_does_not_block_the_next(answer, tmp_path):
    answer(4)
    compiler, started = tmp_path / "slow-compiler", tmp_path / "started"
    program(compiler, f"""[ "$1" = --version ] && exec c++ --version; touch '{started}'; sleep 3; exit 1""")
    script = (
        "import pathlib, sys; from bert_engine.native import build, target;"
        "build.shipped = lambda _: pathlib.Path(sys.argv[1]); build.build(target.Target(()))"
    )
    command, environment = (
        [sys.executable, "-c", script, tmp_path / "my sources"],
        {**os.environ, "CXX": str(compiler)},
    )
    with subprocess.Popen(command, env=environment, start_new_session=True) as victim:
        while not started.exists():
            assert victim.poll() is None
            time.sleep(0.05)
        os.killpg(victim.pid, signal.SIGKILL)
    assert built_answer() == 4


def test_a_cache_that_cannot_be_written_names_the_setting(answer, tmp_path, monkeypatch):
    answer(1)
    (tmp_path / "file").touch()
    monkeypatch.setenv("BERT_ENGINE_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(UserError, match="BERT_ENGINE_CACHE"):
        building.build(CPU)


def test_each_platform_has_a_cache_entry_of_its_own(monkeypatch):
    names = {target.platform for target in (CPU, Target((), "other"), Target((), extra_flags=("-g",)))}
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "1.0"))
    assert len(names | {CPU.platform}) == 4


def test_another_compiler_builds_its_own(answer, tmp_path, monkeypatch):
    answer("ANSWER")
    for number in (5, 6):
        script = f'[ "$1" = --version ] && echo c++ {number} || exec c++ -DANSWER={number} "$@"'
        monkeypatch.setenv("CXX", str(program(tmp_path / "compiler", script)))
        assert built_answer() == number


def test_two_machines_whose_locks_do_not_meet_do_not_share_a_work_folder(answer, monkeypatch):
    answer(7)
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    monkeypatch.setattr("platform.node", lambda: threading.current_thread().name)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: built_answer(), range(3))) == [7] * 3


@pytest.mark.parametrize("has_nvcc", [False, True])
def test_a_build_for_several_architectures_serves_each(answer, tmp_path, monkeypatch, has_nvcc):
    answer(1)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    use_nvcc(monkeypatch, tmp_path, "13.0")
    library = library_path(Target((80, 90)), building.read_sources())
    library.parent.mkdir(parents=True)
    library.touch()
    if not has_nvcc:
        (tmp_path / "bin" / "nvcc").unlink()
    assert [building.build(Target(some)) for some in [(), (80,), (90,), (80, 90)]] == [library] * 4
    assert not any(building.find_built(Target(other)) for other in [(89,), (90, 120)])
    use_nvcc(monkeypatch, tmp_path, "13.1")
    assert not building.find_built(Target((90,)))
