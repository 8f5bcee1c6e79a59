"""Builds the C++ extension on first use, against the torch at hand, and loads it."""

import functools
import importlib.util
from typing import Any

from bert_engine.native import build
from bert_engine.native.target import Target
from bert_engine.support.errors import UserError


@functools.cache
def extension() -> Any:
    """The extension module for this machine."""
    spec = importlib.util.spec_from_file_location(build.MODULE_NAME, build.build(Target.of_this_machine()))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    try:
        module.prefers_own_product()
    except ValueError as error:  # a bad BERT_ENGINE_CPU_GEMM
        raise UserError(str(error)) from None
    return module
