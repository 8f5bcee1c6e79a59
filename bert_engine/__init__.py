"""The package in engine/, under a name that a user's own engine.py cannot hide.

Where `engine` means that package, this is the very same module, and so is each one below it. Where it does not, the
package is loaded under this name alone, and `engine` is left to its owner.
"""

import builtins
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine import *  # noqa: F403

_HERE = Path(__file__).resolve().parent
_PACKAGE = _HERE.with_name("engine") / "__init__.py"


def _engine_is_ours() -> bool:
    if "engine" in sys.modules:
        origin = getattr(sys.modules["engine"], "__file__", None)
    else:
        origin = getattr(importlib.util.find_spec("engine"), "origin", None)
    return origin is not None and Path(origin).resolve() == _PACKAGE


class _Alias(Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__name__.removeprefix("bert_"))


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    ours = level == 0 and name.partition(".")[0] == "engine"
    return builtins.__import__(f"bert_{name}" if ours else name, globals, locals, fromlist, level)


class _Renaming(SourceFileLoader):
    """To a module that this loads, `import engine` means `import bert_engine`."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _Finder:
    def __init__(self, aliases: bool) -> None:
        self._aliases = aliases

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("bert_engine."):
            return None
        if name == "bert_engine.__main__":
            return PathFinder.find_spec(name, [str(_HERE)])
        spec = PathFinder.find_spec(name, path)
        if spec and self._aliases:
            return ModuleSpec(name, _Alias())
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Renaming(name, spec.loader.path)
        return spec


def _become_the_package() -> None:
    aliases = _engine_is_ours()
    sys.meta_path.insert(0, _Finder(aliases))
    if aliases:
        sys.modules[__name__] = importlib.import_module("engine")
        return
    loader = _Renaming(__name__, str(_PACKAGE))
    spec = importlib.util.spec_from_file_location(__name__, _PACKAGE, loader=loader)
    assert spec is not None
    sys.modules[__name__] = importlib.util.module_from_spec(spec)
    loader.exec_module(sys.modules[__name__])


_become_the_package()
