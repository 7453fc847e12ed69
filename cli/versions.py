"""The versions of this pack and of what it runs on."""

from __future__ import annotations

import re
from importlib import metadata
from pathlib import Path


def installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def own_version() -> str:
    """A clone in custom_nodes is not installed, and an editable install's record goes stale."""
    project = Path(__file__).parents[1] / "pyproject.toml"
    if project.is_file() and (line := re.search(r'^version = "(.+)"', project.read_text("utf-8"), re.M)):
        return line[1]
    return installed_version("paged-quant")
