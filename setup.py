"""Puts csrc/ and configs/ inside the package. Nothing is compiled here: the extension builds on first use."""

from setuptools import find_namespace_packages, find_packages, setup

native_sources = ["engine.csrc", *(f"engine.csrc.{name}" for name in find_namespace_packages("csrc"))]

setup(
    packages=[*find_packages(include=["bert_engine", "engine", "engine.*"]), *native_sources, "engine.configs"],
    package_dir={"bert_engine": "bert_engine", "engine": "engine", "engine.csrc": "csrc", "engine.configs": "configs"},
    package_data={"": ["*.h", "*.cpp", "*.cuh", "*.cu", "*.yaml", "py.typed"]},
)
