"""Puts csrc/ and configs/ inside the package. Nothing is compiled here: the extension builds on first use."""

from setuptools import find_namespace_packages, find_packages, setup

native_sources = ["bert_engine.csrc", *(f"bert_engine.csrc.{name}" for name in find_namespace_packages("csrc"))]

setup(
    packages=[*find_packages("engine"), *native_sources, "bert_engine.configs"],
    package_dir={"": "engine", "bert_engine.csrc": "csrc", "bert_engine.configs": "configs"},
    package_data={"": ["*.h", "*.cpp", "*.cuh", "*.cu", "*.yaml", "py.typed"]},
)
