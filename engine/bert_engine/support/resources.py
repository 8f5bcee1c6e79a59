"""Finds the folders that ship with the package."""

from pathlib import Path


def shipped(folder: str) -> Path:
    """`csrc` or `configs`: inside the package when it came from a wheel, at the root of a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / folder if (package / folder).is_dir() else package.parents[1] / folder
