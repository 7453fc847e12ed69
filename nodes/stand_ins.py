"""The hidden nodes that run in the place of stock loaders: as ours if they can, else as the original."""

from __future__ import annotations

import logging
import weakref
from typing import Any

from comfy_api.latest import io

from .. import quant
from ..workflows import FILE_INPUTS, PAGED_LOADERS, STOCK_LOADERS, paged_inputs, stand_in_for
from . import loaders, switch
from .host.load import devices
from .host.server import registered

_OTHER_CONTAINER = "PagedQuant reads only safetensors and GGUF files"

log = logging.getLogger("paged_quant")
# By the host's model, so that an entry lasts as long as the host's cache serves that model.
_declined: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()


def declined() -> list[dict[str, str]]:
    """The live models that the original loader had to load, and why. Any thread."""
    found = (reference() for reference in _declined.keyrefs())
    return [_declined[model] for model in found if model is not None]


def stand_in_nodes() -> list[type[io.ComfyNode]]:
    return [_stand_in(loader) for loader in STOCK_LOADERS]


def _stand_in(loader: str) -> type[io.ComfyNode]:
    ours = getattr(loaders, STOCK_LOADERS[loader].paged)

    class StandIn(io.ComfyNode):
        @classmethod
        def define_schema(cls) -> io.Schema:
            # The hook has checked the values. Declaring them has the host check the nodes that they link to.
            names = (*STOCK_LOADERS[loader].widgets, *switch.OPTIONS)
            return io.Schema(
                node_id=stand_in_for(loader),
                category="paged_quant/internal",
                description=f"Runs in the place of {loader} while PagedQuant's switch is on.",
                inputs=[io.AnyType.Input(name, optional=True) for name in names],
                outputs=ours.outputs(),
                is_dev_only=True,
                accept_all_inputs=True,
            )

        @classmethod
        def fingerprint_inputs(cls, **inputs: Any) -> Any:
            return ours.fingerprint_inputs(**paged_inputs(loader, inputs))

        @classmethod
        def execute(cls, **inputs: Any) -> io.NodeOutput:
            return _load(loader, ours, inputs)

    return StandIn


def _load(loader: str, ours: Any, inputs: dict[str, Any]) -> io.NodeOutput:
    widgets = PAGED_LOADERS[STOCK_LOADERS[loader].paged]
    arguments = paged_inputs(loader, inputs) | {
        name: inputs[name] for name in switch.OPTIONS if name in widgets
    }
    if not registered.is_installed(loader):
        return ours.execute(**arguments)

    if inputs.get("device") == "cpu":
        reason: str | None = "its device is cpu, where there is nothing to page"
    else:
        reason = devices.paging_obstacle(for_encoder="device" in widgets)
    refusal = None
    if reason is None:
        try:
            return ours.execute(**arguments)
        except Exception as error:
            reason = _reason_to_decline(error)
            if reason is None:
                raise
            if isinstance(error, quant.UnsupportedFile) and reason != _OTHER_CONTAINER:
                refusal = quant.UnsupportedFile(*error.args)  # without the traceback, which holds a model

    files = " + ".join(str(arguments[name]) for name in FILE_INPUTS if name in arguments)
    log.warning("PagedQuant leaves %s to %s: %s.", files, loader, reason)
    try:
        outputs = registered.run(loader, inputs)
    except Exception as error:
        # Ours names the file and the way out. The original's own error stays in the log, as the cause.
        if refusal is None or registered.is_interruption(error):
            raise
        raise refusal from error
    patcher = getattr(outputs[0], "patcher", outputs[0])
    _declined[patcher.model] = {"name": files, "loader": loader, "reason": reason}
    return io.NodeOutput(*outputs)


def _reason_to_decline(error: Exception) -> str | None:
    """None for a damaged file, with which the original loader might paint a wrong picture."""
    if isinstance(error, quant.UnsupportedFile):
        is_read_here = error.file.lower().endswith((".safetensors", ".sft", ".gguf"))
        return error.problem.rstrip(".") if is_read_here else _OTHER_CONTAINER
    if isinstance(error, quant.CheckpointError | FileNotFoundError) or registered.is_interruption(error):
        return None
    log.exception("PagedQuant's loader failed")
    return f"PagedQuant's loader failed ({type(error).__name__}: {error})"
