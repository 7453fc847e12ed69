"""The node that turns on CUDA graph replay."""

from __future__ import annotations

import logging
from typing import Any

from comfy_api.latest import io

from .host.options import REPLAY

log = logging.getLogger("paged_quant")


class ReplaySteps(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ReplaySteps",
            display_name="Replay Steps",
            category="paged_quant",
            search_aliases=["paged", "cuda graph"],
            description="Records a step as a CUDA graph and replays it, which skips all its Python. "
            "Do not combine it with nodes that keep state between steps, such as step caches.",
            inputs=[io.Model.Input("model", tooltip="A model from a PagedQuant loader.")],
            outputs=[io.Model.Output(tooltip="The model, replaying its steps.")],
        )

    @classmethod
    def execute(cls, model: Any) -> io.NodeOutput:
        if not hasattr(model, "paged"):
            log.warning(
                "PagedQuant: ReplaySteps passes this model on unchanged: it is not from a PagedQuant loader."
            )
            return io.NodeOutput(model)
        clone = model.clone()
        clone.set_attachments(REPLAY, True)
        return io.NodeOutput(clone)
