"""Names the part of a model that calls attention. The layers that make its q, k and v pass that name on."""

from __future__ import annotations

import threading
from collections.abc import Mapping

from torch import nn


class _Latest(threading.local):
    name = ""


#: Each linear layer leaves its `part` here when the model calls it.
latest = _Latest()


def name_parts(modules: Mapping[str, nn.Module]) -> None:
    """Tells each linear layer the innermost module around it that has code of its own."""
    for path, module in modules.items():
        if getattr(module, "role", None) == "linear":
            part = path.rpartition(".")[0]
            while part and type(modules[part]).forward in (nn.Module.forward, nn.Sequential.forward):
                part = part.rpartition(".")[0]
            vars(module)["part"] = part
