"""A command imports only what its job needs, since the imports take longer than a short job."""

import subprocess
import sys

import pytest

from bert_engine.cli import main
from tests.tasks.toys import labelled, write

SLOW_MODULES = {"transformers", "torch._dynamo", "sympy", "scipy", "pandas", "pyarrow", "huggingface_hub"}


def slow_imports_of(*commands):
    program = (
        f"import sys; sys.path[:] = {sys.path}; from bert_engine.cli import main\n"
        f"assert not any(main(command) for command in {[list(map(str, command)) for command in commands]})\n"
        f"print(sorted({SLOW_MODULES} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


@pytest.mark.slow
def test_a_second_fine_tuning_and_its_predictions_import_nothing_slow(new_run, tmp_path):
    first, second = (new_run("classify", name=name, **{"train.steps": 1}) for name in ("first", "second"))
    assert main(list(map(str, first.arguments()))) == 0
    texts, output = write(tmp_path / "texts.jsonl", labelled(3)), tmp_path / "answers.jsonl"
    assert slow_imports_of(second.arguments(), ["predict", second.output, texts, "--output", output]) == "[]"
