"""A command imports only what its job needs, since the imports take longer than a short job."""

import shutil
import subprocess
import sys

import pytest

from tests.tasks.toys import labelled, write

SLOW_MODULES = {"transformers", "torch._dynamo", "sympy", "scipy", "pandas", "pyarrow", "huggingface_hub"}


def slow_imports_of(*command):
    program = (
        f"import sys; sys.path[:] = {sys.path}; from bert_engine.cli import main\n"
        f"assert main(sys.argv[1:]) == 0; print(sorted({SLOW_MODULES} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", program, *map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


@pytest.mark.slow
def test_fine_tuning_and_predicting_import_nothing_slow_even_for_a_new_tokenizer(new_run, bert, tmp_path):
    source = shutil.copytree(bert, tmp_path / "source")
    (source / "chat_template.jinja").write_text(str(tmp_path.stat()))  # No cache has seen these files.
    run = new_run("classify", model=source, **{"train.steps": 1})
    assert slow_imports_of(*run.arguments()) == "[]"
    texts = write(tmp_path / "texts.jsonl", labelled(3))
    assert slow_imports_of("predict", run.output, texts, "--output", tmp_path / "answers.jsonl") == "[]"
