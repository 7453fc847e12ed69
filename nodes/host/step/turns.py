"""Notes what is true of each model while a node runs it, so that the prompt can be judged afterwards.

By then the model may have been released, or be gone. The notes are plain data, and keep nothing alive.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

from comfy.patcher_extension import CallbacksMP

from .... import aimdo
from ....runtime import Limits, PagedModel, live_models
from ....runtime.limits import TIERS
from ..kinds import DIFFUSION_MODEL, TEXT_ENCODER, ModelKind
from ..server import latest_prompt

# The statistics of a large model take long enough to show in a fast step.
_SECONDS_BETWEEN_NOTES = 0.5
_WATERMARK_NODES = (DIFFUSION_MODEL.watermark_node, TEXT_ENCODER.watermark_node)


@dataclass
class _Turn:
    """The steps of one model in one node."""

    node_id: str
    kind: ModelKind
    began: float = field(default_factory=time.time)
    step_count: int = 0
    noted_at: float = 0.0
    note: dict[str, Any] | None = None


# A prompt's id, and its turns by node and model. A prompt in which no model steps leaves them as they are.
_latest: tuple[str, dict[tuple[str, int], _Turn]] = "", {}


def notes() -> tuple[list[dict[str, Any]], bool]:
    """Those of the last prompt that ran a model, and whether another has begun since. Any thread."""
    prompt_id, turns = _latest
    found = [turn.note for turn in list(turns.values()) if turn.note]
    return found, prompt_id != latest_prompt.prompt_id()


def watch(patcher: Any) -> None:
    """For a model whose methods have just been made steps."""
    model, kind = patcher.model, patcher.paging.kind
    if kind.watermark_node is None:
        return
    for name in kind.entries:
        if name in vars(model):
            setattr(model, name, _counted(vars(model)[name], patcher.paged, kind))
    patcher.add_callback_with_key(CallbacksMP.ON_CLEANUP, "paged_quant", _after_sampling)


def _counted(step: Callable[..., Any], paged: PagedModel, kind: ModelKind) -> Callable[..., Any]:
    is_encoder = kind is TEXT_ENCODER

    @functools.wraps(step)
    def counted(*args: Any, **kwargs: Any) -> Any:
        turn = None if paged.stepping else _turn_of(paged, kind)
        result = step(*args, **kwargs)
        if turn is not None:
            turn.step_count += 1
            if is_encoder:  # Nothing marks the end of its turn, and its caller waits for the result anyway.
                paged.wait_for_timings()
            if is_encoder or time.time() - turn.noted_at > _SECONDS_BETWEEN_NOTES:
                _take_note(turn, paged)
        return result

    return counted


def _turn_of(paged: PagedModel, kind: ModelKind) -> _Turn | None:
    global _latest
    node_id = latest_prompt.running_node_id()
    if node_id is None:
        return None
    if _latest[0] != latest_prompt.prompt_id():
        _latest = latest_prompt.prompt_id(), {}
    turns, key = _latest[1], (node_id, paged.id)
    return turns.get(key) or turns.setdefault(key, _Turn(node_id, kind))


def _after_sampling(patcher: Any) -> None:
    """A copy of the patcher for another GPU keeps this callback, even if its model could not be paged."""
    if hasattr(patcher, "paged") and _latest[0] == latest_prompt.prompt_id():
        turn = _latest[1].get((latest_prompt.running_node_id() or "", patcher.paged.id))
        if turn is not None:
            _take_note(turn, patcher.paged)


def _take_note(turn: _Turn, paged: PagedModel) -> None:
    entry, suppliers = paged.stats(), list(latest_prompt.suppliers(turn.node_id))
    turn.noted_at = time.time()
    turn.note = {
        **entry,
        "steps": [step for step in entry["steps"] if step["time"] >= turn.began],
        "step_count": turn.step_count,
        "layer_count": len(paged.paged_layers),
        "kernels": paged.kernels,
        "free_bytes": max(
            0, aimdo.device_memory(paged.device)[0] - paged.surroundings.headroom(paged.device)
        ),
        "node": suppliers[0].label if suppliers else None,
        "loader": _loader_among(suppliers, paged),
        "watermark_node": _watermark_among(suppliers, paged.limits, [turn.kind.watermark_node]),
        "holders": [holder for other in live_models() if (holder := _as_holder(other, paged))],
    }


def _loader_among(nodes: Iterable[latest_prompt.Node], paged: PagedModel) -> str | None:
    files = paged.name.split(" + ")
    for node in nodes:
        # Windows' paths take either slash.
        if any(
            isinstance(value, str) and PureWindowsPath(value).name in files for value in node.inputs.values()
        ):
            return node.label
    return None


def _watermark_among(
    nodes: Iterable[latest_prompt.Node], limits: Limits, types: Collection[str | None]
) -> str | None:
    """The first that gives these limits, or else the first whose values come through a link."""
    linked = None
    for node in (node for node in nodes if node.type in types):
        cap, floor, priority = (node.inputs.get(name) for name in ("watermark_gb", "keep_gb", "priority"))
        if not (isinstance(cap, int | float) and isinstance(floor, int | float) and priority in tuple(TIERS)):
            linked = linked or node.label
        elif (
            abs(cap + floor) < float("inf") and floor >= 0 and Limits.from_gib(cap, floor, priority) == limits
        ):
            return node.label
    return linked


def _as_holder(other: PagedModel, paged: PagedModel) -> dict[str, Any] | None:
    """What another model's settings keep from this one, if anything."""
    if other is paged or other.device != paged.device:
        return None
    outranks = TIERS[other.limits.priority] > TIERS[paged.limits.priority]
    size = other.held_bytes if outranks else min(other.held_bytes, other.limits.floor_bytes)
    if not size:
        return None
    node = _watermark_among(latest_prompt.all_nodes(), other.limits, _WATERMARK_NODES)
    setting = "priority" if outranks else "keep_gb"
    return {
        "name": other.name,
        "bytes": size,
        "setting": setting,
        "priority": other.limits.priority,
        "node": node,
    }
