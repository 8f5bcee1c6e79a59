"""`bert-engine export --format onnx`: torch's exporter on the Hugging Face model, checked in ONNX Runtime."""

import importlib.util
import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from bert_engine.inference.model import Model
from bert_engine.inference.onnx_graph import Graph
from bert_engine.inference.stored_keys import KEYS_FILE
from bert_engine.support.atomic import replacing, scratch_folder, writing
from bert_engine.support.disk import is_taken
from bert_engine.support.errors import UserError, first_line
from bert_engine.training.export import export, exported_step
from bert_engine.training.folder import RunFolder
from bert_engine.training.model_card import CARD_FILE, is_edited

ONNX_FILE = "model.onnx"
_OPSET = 18
# The graph takes the place of these.
_LEFT_OUT = (".safetensors", ".bin", ".h5", ".msgpack", ".onnx", ".data", ".ot", ".index.json", "modules.json")
_TOLERANCE = 1e-3  # of the largest output. A graph that has kept the traced length is off by far more.


def export_onnx(source: Path, step: int | None = None, destination: Path | None = None) -> Path:
    """Takes a run, whose kept model or `step` it exports, or the folder of a model."""
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise UserError(f"an export to ONNX needs {missing[0]}; run: pip install {' '.join(missing)}")
    may_replace, destination = destination is None, destination or source / ("onnx" if step is None else f"onnx-{step}")
    taken = is_taken(destination)
    is_ours = (destination / ONNX_FILE).is_file() and (destination / KEYS_FILE).is_file()
    if taken and not (may_replace and is_ours and not destination.is_symlink()):
        raise UserError(f"{destination} is not empty; move it away, or choose another folder with --output")
    with tempfile.TemporaryDirectory() as scratch:
        folder = source if step is None and _has_model(source) else export(source, step, Path(scratch, "model"))
        loaded = Model(str(folder), {"engine.device": "cpu"})
        with replacing(Path(os.path.realpath(destination))) if not taken else _updating(destination) as draft:
            draft.mkdir()
            for file in loaded.found.folder.iterdir():
                if file.is_file() and not file.name.endswith(_LEFT_OUT) and not file.name.startswith("."):
                    shutil.copyfile(file, draft / file.name)
            _write_graph(Graph(loaded).eval(), draft / ONNX_FILE, loaded.task.data.seq_length)
    return destination


def _has_model(source: Path) -> bool:
    """A finished run has its model/, with any labels, thresholds or card that its owner has edited there."""
    run = RunFolder(source)
    kept = run.kept_steps()
    return exported_step(run.model) == kept[-1] if kept else source.is_dir()


@contextmanager
def _updating(folder: Path) -> Iterator[Path]:
    """Yields a path for a new folder, whose files then replace those of `folder`, but for an edited card."""
    with writing(folder), scratch_folder(folder, "onnx") as scratch:
        yield scratch / "new"
        for file in sorted((scratch / "new").iterdir(), key=lambda file: file.name == ONNX_FILE):
            if file.name != CARD_FILE or not is_edited(folder / CARD_FILE):
                file.replace(folder / file.name)


def _write_graph(graph: Graph, path: Path, longest: int) -> None:
    sample = graph.sample(3, min(9, longest))
    shapes = tuple({0: "batch", 1: "length"} if tensor.dim() == 2 else {0: "batch"} for tensor in sample)
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                graph,
                sample,
                input_names=graph.inputs,
                output_names=graph.outputs,
                dynamic_shapes=(shapes,),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(f"torch cannot export a {graph.model.config.model_type} to ONNX: {cause:.300}") from None
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold the stack of each call, with this machine's paths.
    program.save(path, external_data=False)  # Above 2 GB the weights go into a second file all the same.
    _check(graph, path, longest)


def _check(graph: Graph, path: Path, longest: int) -> None:
    """Refuses a graph that differs from the model at other sizes than the traced one."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for rows, length in ((1, 4), (2, min(150, longest))):
        sample = graph.sample(rows, length)
        with torch.no_grad():
            expected = graph(*sample)
        feed = {name: tensor.numpy() for name, tensor in zip(graph.inputs, sample, strict=True)}
        for ours, theirs in zip(expected, session.run(None, feed), strict=True):
            if not np.allclose(theirs, ours, rtol=0, atol=_TOLERANCE * max(1, float(ours.abs().max()))):
                raise UserError(f"the ONNX graph differs from the model at {length} tokens, so it is not written")


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and of packages that a text model does not need."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)
