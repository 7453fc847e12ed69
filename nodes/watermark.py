"""The nodes that set a model's share of the card."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..runtime import Limits
from ..runtime.limits import TIERS
from .host import stock_pager
from .host.options import LIMITS

# The frontend rounds a typed value to the decimals of the step. Our script gives the arrows a larger one.
_FINEST_GIB = 0.001
_ALIASES = ["paged", "vram limit", "vram cap", "offload", "block swap"]


def _limit_inputs() -> list[Any]:
    return [
        io.Float.Input(
            "watermark_gb",
            default=-1.0,
            min=-1.0,
            max=4096.0,
            step=_FINEST_GIB,
            round=False,
            tooltip="The most VRAM, in GiB, that the resident pages may take. -1 follows the free memory, "
            "and 0 streams everything. The picture is the same at any value.",
        ),
        io.Float.Input(
            "keep_gb",
            default=0.0,
            min=0.0,
            max=4096.0,
            step=_FINEST_GIB,
            round=False,
            tooltip="GiB of resident pages that other models cannot take.",
        ),
        io.Combo.Input(
            "priority",
            options=list(TIERS),
            default="normal",
            tooltip="When memory is short, a model takes pages only from those of equal or lower priority.",
        ),
    ]


def _limited(patcher: Any, limits: Limits) -> Any:
    """A clone, because a cached node does not run again to repeat a side effect."""
    if not hasattr(patcher, "paged"):
        return stock_pager.with_limits(patcher, limits)
    clone = patcher.clone()
    clone.set_attachments(LIMITS, limits)
    return clone


class SetVRAMWatermark(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SetVRAMWatermark",
            display_name="Set VRAM Watermark",
            category="paged_quant",
            search_aliases=_ALIASES,
            description="Gives a model a cap, a floor and a priority in VRAM.",
            inputs=[io.Model.Input("model", tooltip="A model from any loader."), *_limit_inputs()],
            outputs=[io.Model.Output(tooltip="The model, with these limits.")],
        )

    @classmethod
    def execute(cls, model: Any, **limits: Any) -> io.NodeOutput:
        return io.NodeOutput(_limited(model, Limits.from_gib(**limits)))


class SetCLIPWatermark(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SetCLIPWatermark",
            display_name="Set CLIP Watermark",
            category="paged_quant",
            search_aliases=_ALIASES,
            description="Gives text encoders a cap, a floor and a priority in VRAM.",
            inputs=[io.Clip.Input("clip", tooltip="Text encoders from any loader."), *_limit_inputs()],
            outputs=[io.Clip.Output(tooltip="The text encoders, with these limits.")],
        )

    @classmethod
    def execute(cls, clip: Any, **limits: Any) -> io.NodeOutput:
        clone = clip.clone()
        clone.patcher = _limited(clip.patcher, Limits.from_gib(**limits))
        return io.NodeOutput(clone)
