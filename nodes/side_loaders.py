"""The hidden nodes that run in the place of the loaders of ControlNets, model patches and upsamplers."""

from __future__ import annotations

import functools
import logging
from typing import Any

from comfy_api.latest import io

from ..workflows import SIDE_LOADERS, stand_in_for
from .fingerprints import fingerprint, watched_path
from .host import kinds
from .host.load import declined, devices, side_models
from .host.server import registered
from .stand_ins import reason_to_decline

log = logging.getLogger("paged_quant")

_OUTPUTS = {
    "ControlNetLoader": ("CONTROL_NET", kinds.CONTROLNET),
    "ModelPatchLoader": ("MODEL_PATCH", kinds.MODEL_PATCH),
    "LatentUpscaleModelLoader": ("LATENT_UPSCALE_MODEL", kinds.UPSAMPLER),
}


def side_loader_nodes() -> list[type[io.ComfyNode]]:
    return [_stand_in(loader) for loader in SIDE_LOADERS]


def _stand_in(loader: str) -> type[io.ComfyNode]:
    widget, folder, _ = SIDE_LOADERS[loader]

    class StandIn(io.ComfyNode):
        @classmethod
        def define_schema(cls) -> io.Schema:
            return io.Schema(
                node_id=stand_in_for(loader),
                category="paged_quant/internal",
                description=f"Runs in the place of {loader} while PagedQuant's switch is on.",
                inputs=[io.AnyType.Input(widget, optional=True)],
                outputs=[io.Custom(_OUTPUTS[loader][0]).Output()],
                is_dev_only=True,
                accept_all_inputs=True,
            )

        @classmethod
        def fingerprint_inputs(cls, **inputs: Any) -> Any:
            return fingerprint(folder, inputs.get(widget))

        @classmethod
        def execute(cls, **inputs: Any) -> io.NodeOutput:
            return io.NodeOutput(_load(loader, inputs))

    StandIn.__name__ = loader  # as for the other stand-ins
    return StandIn


def _load(loader: str, inputs: dict[str, Any]) -> Any:
    (widget, folder, _), kind = SIDE_LOADERS[loader], _OUTPUTS[loader][1]
    original = functools.partial(registered.run, loader, inputs)
    reason = devices.paging_obstacle(for_encoder=False)
    if reason is None:
        try:
            path = watched_path(folder, inputs[widget])
            if kind is kinds.CONTROLNET:
                return side_models.load_controlnet(path)
            return side_models.load_by_its_node(path, kind, lambda: original()[0])
        except side_models.NotPaged as error:
            reason = str(error)
        except Exception as error:
            if (reason := reason_to_decline(error)) is None:
                raise
    log.info("PagedQuant leaves %s to %s: %s.", inputs[widget], loader, reason)
    (loaded,) = original()
    declined.note(loaded, inputs[widget], declined.HOST, reason)
    return loaded
