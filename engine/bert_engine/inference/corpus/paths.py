"""Which files are scored, where their results go, and what those must not be written over."""

import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bert_engine.data.config import ReadingConfig
from bert_engine.data.files import File, Part, name_some
from bert_engine.data.files.finding import BY_SUFFIX, expand, real
from bert_engine.data.files.parts import content_suffix
from bert_engine.data.inputs import find_to_score
from bert_engine.inference.corpus.formats import COMPRESSIONS
from bert_engine.inference.finding import FoundModel
from bert_engine.models.huggingface.peft_folders import sources_of
from bert_engine.support.atomic import writing
from bert_engine.support.errors import UserError, say
from bert_engine.support.run_layout import RunLayout

_TEXT_FORMATS = (".jsonl", ".ndjson", ".csv", ".tsv")
_RESULT_FORMATS = (*_TEXT_FORMATS, ".parquet", ".pq", ".npy")


def find_parts(entries: Sequence[str], reading: ReadingConfig, outside: Sequence[Path]) -> list[Part]:
    """A glob gives all that it matches. A folder or a data set with splits gives its test split."""
    named: list[str | Path] = []
    passed_over: list[Path] = []
    for entry in entries:
        matches = expand(entry, "FILE", outside, BY_SUFFIX) if _is_glob(entry) else {}
        named += [path for path, wanted in matches.items() if wanted] or [entry]
        passed_over += [path for path, wanted in matches.items() if not wanted]
    source = find_to_score(named, reading, outside)
    skipped = [*passed_over, *map(Path, source.passed_over)]
    if others := [path for path in skipped if not any(real(path).is_relative_to(real(one)) for one in outside)]:
        say(f"Not read: {name_some(others)}")
    return source.parts


def outputs_in(folder: Path, entries: Sequence[str], parts: Sequence[Part]) -> list[Path]:
    """Each has its input's path below the folder that all entries share, and its format if results have that."""
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise UserError(f"--output {folder}/ must be a folder, and is a file; leave the / out, or name another")
    if not all(isinstance(part, File) for part in parts):
        raise UserError(f"--output {folder}/ has a file for each input file; for a data set, name a file")
    root = os.path.commonpath([_fixed_folder(name) for name in (*entries, *(part.name for part in parts))])
    inputs: dict[Path, Part] = {}
    for part in parts:
        path = Path(os.path.relpath(part.name, root))
        is_plain = path.suffix.lower() in (*_TEXT_FORMATS, ".parquet", ".pq")
        keeps = is_plain or (path.suffix.lower() in COMPRESSIONS and content_suffix(path) in _TEXT_FORMATS)
        if inputs.setdefault(output := folder / (path if keeps else f"{path}.jsonl"), part) is not part:
            raise UserError(f"{inputs[output].name} and {part.name} would both be written to {output}; rename one")
    return list(inputs)


def check_outputs(outputs: Sequence[Path], parts: Sequence[Part], model: FoundModel, tokenizer: str | None) -> None:
    """Refuses an output that is an input or a file of the model, by whatever links it is reached."""
    inputs = {_identity(part.path) for part in parts if isinstance(part, File)}
    for output in outputs:
        with writing(output), suppress(FileNotFoundError):
            output.stat()  # It fails for a name that is too long, a link to itself, or a file in place of a folder.
            if _identity(output) in inputs:
                raise UserError(f"--output {output} is the file that is read, or one of them; name another")
            if output.is_dir():
                raise UserError(f"--output {output} is a folder; end it in / to get a file there for each input")
    for folder in (model.folder, *sources_of(model.name)):
        _check_outside_model(outputs, folder, tokenizer)


def _check_outside_model(outputs: Sequence[Path], model: Path, tokenizer: str | None) -> None:
    own = [path for path in (*model.glob("*"), *model.glob("*/*")) if content_suffix(path) not in _RESULT_FORMATS]
    if tokenizer:
        own += [Path(tokenizer), *(path for path in Path(tokenizer).glob("*") if path.suffix not in _RESULT_FORMATS)]
    run = RunLayout(real(model).parent)
    folders = run.owned() if run.mark.exists() else ()
    files = {_identity(path) for path in (*own, *folders)}
    for output in outputs:
        identity = _identity(output)
        would_be_read = real(output).parent == real(model) and content_suffix(output) not in _RESULT_FORMATS
        if (identity and identity in files) or would_be_read or any(map(real(output).is_relative_to, folders)):
            raise UserError(f"--output {output} is among the files of the model or of its run; name another place")


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _is_glob(entry: str) -> bool:
    return glob.has_magic(entry) and not os.path.exists(os.path.expanduser(entry))


def _fixed_folder(entry: str) -> str:
    path = os.path.expanduser(entry)
    while _is_glob(path):
        path = os.path.dirname(path) or "."
    return os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path))
