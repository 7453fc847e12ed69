"""Runs the `paged-quant` command with nothing installed, as in `python custom_nodes/<this folder> doctor`."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path


def _import_as(name: str) -> str:
    """Makes this folder importable, whatever it is called."""
    folder = Path(__file__).resolve().parent
    # Python has put it on the path, where its packages would shadow others of their names.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return name


if __name__ == "__main__":
    package = __package__ or _import_as("paged_quant")
    sys.exit(importlib.import_module(f"{package}.cli.main").main())
