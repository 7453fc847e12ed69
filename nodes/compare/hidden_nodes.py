"""The two nodes that a comparison adds to its copies of a workflow."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable
from typing import Any

from comfy_api.latest import io

CALL_BACK, RUN_AGAIN = "CallBack (PagedQuant)", "RunAgain (PagedQuant)"

_calls: weakref.WeakValueDictionary[str, Call] = weakref.WeakValueDictionary()


class Call:
    """An output node that calls a function on the worker's thread, for as long as this object lives."""

    def __init__(self, function: Callable[[Any], object], link: list[Any] | None = None) -> None:
        self.function, token = function, uuid.uuid4().hex
        self.node = {"class_type": CALL_BACK, "inputs": {"token": token, **({"value": link} if link else {})}}
        _calls[token] = self


def run_again(link: list[Any]) -> dict[str, Any]:
    """A node that passes a value on, so that the host's cache has none of the nodes after it."""
    return {"class_type": RUN_AGAIN, "inputs": {"token": uuid.uuid4().hex, "value": link}}


def _schema(node_id: str, **more: Any) -> io.Schema:
    return io.Schema(
        node_id=node_id,
        category="paged_quant/internal",
        description="Serves Compare with stock.",
        inputs=[io.String.Input("token"), io.AnyType.Input("value", optional=True)],
        is_dev_only=True,
        **more,
    )


class CallBack(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema(CALL_BACK, is_output_node=True)

    @classmethod
    def execute(cls, token: str, value: Any = None) -> io.NodeOutput:
        if call := _calls.get(token):
            call.function(value)
        return io.NodeOutput()


class RunAgain(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema(RUN_AGAIN, outputs=[io.AnyType.Output()])

    @classmethod
    def execute(cls, token: str, value: Any = None) -> io.NodeOutput:
        return io.NodeOutput(value)
