"""Finds the folders that ship with the package."""

from pathlib import Path


def shipped(folder: str) -> Path:
    """Finds `csrc` or `configs`, which lie inside the package in a wheel, and at the root of a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / folder if (package / folder).is_dir() else package.parents[1] / folder
