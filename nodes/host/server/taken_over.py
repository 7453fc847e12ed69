"""A node of a prompt that is one thing to the host's executor, and another to everyone else."""

from __future__ import annotations

import sys
from typing import Any

from ....workflows import PAGED_LOADERS, SIDE_LOADERS, stand_in_for
from ....workflows.other_packs import paged_arguments, paged_type
from . import registered

Json = dict[str, Any]

# The host's modules that check a prompt, look it up in the cache and run it.
_EXECUTOR = ("execution", "comfy_execution")


class TakenOver(dict[str, Any]):
    """Holds the loader that the user sent, and gives its stand-in to the executor.

    The host runs the same object that it writes into pictures and hands to other packs, and it has no hook
    in between. Packs that look for a model's name subscript it just as the executor does, so only the
    asking module tells them apart.
    """

    def __init__(self, sent: Json, options: Json) -> None:
        super().__init__(sent)
        self.loader: str = sent["class_type"]
        # The host's cache goes by the inputs, so an option that the loader lacks would only load it again.
        widgets = () if self.loader in SIDE_LOADERS else PAGED_LOADERS[paged_type(self.loader)]
        self.options = {name: value for name, value in options.items() if name in widgets}
        self._notes: Json = {}

    def __getitem__(self, key: str) -> Any:
        if key in self._notes:
            return self._notes[key]
        # A pack that looks up the class of every node would fail on a loader that is not installed.
        if self._is_current() and (_executor_asks() or not registered.is_installed(self.loader)):
            if key == "class_type":
                return stand_in_for(self.loader)
            if key == "inputs":
                return self.get("inputs", {}) | self.options
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        """The executor notes the stand-in's fingerprint here, which has no place in a stock workflow."""
        if _executor_asks():
            self._notes[key] = value
        else:
            super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            (TakenOver, (dict(self.items()), self.options)) if self._is_current() else (dict, (self.copy(),))
        )

    def _is_current(self) -> bool:
        """A later pack's prompt hook may have put another loader in its place."""
        return bool(self.get("class_type") == self.loader)


def as_it_runs(node: Json) -> Json:
    """A loader that is taken over, as the loader of ours that does its work. Any other node as it is."""
    if not isinstance(node, TakenOver) or node.loader in SIDE_LOADERS:
        return node
    inputs = paged_arguments(node.loader, node.get("inputs", {})) | node.options
    return {"class_type": paged_type(node.loader), "inputs": inputs}


def _executor_asks() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in _EXECUTOR
