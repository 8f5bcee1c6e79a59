"""The package's modules import each other in one direction only."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1] / "engine"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
LAYERS = "cli api training inference tasks losses metrics config data runtime models compat layer ops native support"


def imported_by(module):
    """Also inside functions, and for type checking alone."""
    statements = [
        node for node in ast.walk(ast.parse(MODULES[module].read_bytes())) if isinstance(node, ast.ImportFrom)
    ]
    names = ((f"{node.module}.{alias.name}", node.module) for node in statements for alias in node.names)
    return {own if own in MODULES else parent for own, parent in names if parent in MODULES} - {module}


IMPORTS = {module: imported_by(module) for module in MODULES}


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES) > 100


def test_imports_point_down_the_layers():
    depth = {f"bert_engine.{name}": place for place, name in enumerate(LAYERS.split())}
    layer = {module: depth.get(".".join(module.split(".")[:2])) for module in MODULES}
    pairs = [(one, other) for one in MODULES for other in IMPORTS[one] if None not in (layer[one], layer[other])]
    assert [(one, other) for one, other in pairs if layer[one] > layer[other]] == []
