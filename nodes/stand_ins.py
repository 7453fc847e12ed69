"""The hidden nodes that run in the place of stock loaders: as ours if they can, else as the original."""

from __future__ import annotations

import logging
from typing import Any

import torch
from comfy_api.latest import io

from .. import quant
from ..workflows import FILE_INPUTS, PAGED_LOADERS, stand_in_for, tiny_vae
from ..workflows.other_packs import EQUIVALENTS, paged_arguments, paged_type
from . import loaders, record, switch
from .host.load import declined, devices
from .host.server import registered
from .host.server.taken_over import TakenOver

_OTHER_CONTAINER = "PagedQuant reads only safetensors and GGUF files"
_ACCUMULATION = "allow_fp16_accumulation"

log = logging.getLogger("paged_quant")


def declined_among(prompt: dict[str, Any]) -> list[str]:
    """The files of those that this prompt will take from the host's cache."""
    taken = [node for node in prompt.values() if isinstance(node, TakenOver)]
    asked = {
        (node.loader, _files(node.loader, node.get("inputs", {})))
        for node in taken
        if node.loader in EQUIVALENTS
    }
    return [entry["name"] for entry in declined.entries() if (entry["loader"], entry["name"]) in asked]


def stand_in_nodes() -> list[type[io.ComfyNode]]:
    return [_stand_in(loader) for loader in EQUIVALENTS]


def _stand_in(loader: str) -> type[io.ComfyNode]:
    ours, equivalent = getattr(loaders, paged_type(loader)), EQUIVALENTS[loader]

    class StandIn(io.ComfyNode):
        @classmethod
        def define_schema(cls) -> io.Schema:
            # The hook has checked the values. Declaring them has the host check the nodes that they link to.
            names = (*equivalent.names, *switch.OPTIONS)
            return io.Schema(
                node_id=stand_in_for(loader),
                category="paged_quant/internal",
                description=f"Runs in the place of {loader} while PagedQuant's switch is on.",
                inputs=[io.AnyType.Input(name, optional=True) for name in names],
                outputs=[*ours.outputs(), *([io.String.Output()] if equivalent.echoed else [])],
                hidden=[io.Hidden.extra_pnginfo],
                is_dev_only=True,
                accept_all_inputs=True,
            )

        @classmethod
        def fingerprint_inputs(cls, **inputs: Any) -> Any:
            return ours.fingerprint_inputs(**paged_arguments(loader, inputs))

        @classmethod
        def execute(cls, **inputs: Any) -> io.NodeOutput:
            return _load(loader, ours, inputs, cls.hidden.extra_pnginfo)

    # LoRA Manager notes a model under the name of the class that ran, and looks it up under the loader's.
    StandIn.__name__ = equivalent.class_name or loader
    return StandIn


def _load(loader: str, ours: Any, inputs: dict[str, Any], texts: dict[str, Any] | None) -> io.NodeOutput:
    widgets = PAGED_LOADERS[paged_type(loader)]
    if not registered.is_installed(loader):
        return _load_as_ours(loader, ours, inputs)

    if inputs.get("device") == "cpu":
        reason: str | None = "its device is cpu, where there is nothing to page"
    else:
        reason = tiny_vae(inputs.get("vae_name")) or devices.paging_obstacle(for_encoder="device" in widgets)
    refusal = None
    if reason is None:
        try:
            return _load_as_ours(loader, ours, inputs)
        except Exception as error:
            reason = reason_to_decline(error)
            if reason is None:
                raise
            if isinstance(error, quant.UnsupportedFile) and reason != _OTHER_CONTAINER:
                refusal = quant.UnsupportedFile(*error.args)  # without the traceback, which holds a model

    files = _files(loader, inputs)
    log.warning("PagedQuant leaves %s to %s: %s.", files, loader, reason)
    try:
        outputs = registered.run(loader, inputs)
    except Exception as error:
        # Ours names the file and the way out. The original's own error stays in the log, as the cause.
        if refusal is None or registered.is_interruption(error):
            raise
        raise refusal from error
    declined.note(outputs[0], files, loader, reason)
    record.note_left_to_stock(texts, files)
    return io.NodeOutput(*outputs)


def _load_as_ours(loader: str, ours: Any, inputs: dict[str, Any]) -> io.NodeOutput:
    options = {name: inputs[name] for name in switch.OPTIONS if name in PAGED_LOADERS[paged_type(loader)]}
    equivalent = EQUIVALENTS[loader]
    # KJNodes' loaders set this for the whole process, also when it is off.
    if "enable_fp16_accumulation" in equivalent.only and hasattr(torch.backends.cuda.matmul, _ACCUMULATION):
        setattr(torch.backends.cuda.matmul, _ACCUMULATION, False)
    outputs = ours.execute(**paged_arguments(loader, inputs), **options).args
    return io.NodeOutput(*outputs, *([inputs[equivalent.echoed]] if equivalent.echoed else []))


def _files(loader: str, inputs: dict[str, Any]) -> str:
    arguments = paged_arguments(loader, inputs)
    return " + ".join(str(arguments[name]) for name in FILE_INPUTS if name in arguments)


def reason_to_decline(error: Exception) -> str | None:
    """None for a damaged file, with which the original loader might paint a wrong picture."""
    if isinstance(error, quant.UnsupportedFile):
        is_read_here = error.file.lower().endswith((".safetensors", ".sft", ".gguf"))
        return error.problem.rstrip(".") if is_read_here else _OTHER_CONTAINER
    if isinstance(error, quant.CheckpointError | FileNotFoundError) or registered.is_interruption(error):
        return None
    log.exception("PagedQuant's loader failed")
    return f"PagedQuant's loader failed ({type(error).__name__}: {error})"
