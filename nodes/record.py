"""The text `paged_quant`, which says in a saved picture or clip what the stock workflow beside it cannot."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..workflows import PAGED_LOADERS
from ..workflows.links import needed_for
from . import switch
from .host.load import devices
from .host.server import registered
from .host.server.taken_over import as_it_runs

Json = dict[str, Any]

KEY = "paged_quant"


@functools.cache
def version() -> str:
    project = (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
    return str(re.findall(r'^version = "(.+)"', project, re.M)[0])


def settings_of(prompt: Json) -> Json | None:
    """The options of the prompt's first diffusion model, then those of loaders that differ from it.

    None for a prompt in which no loader of ours runs. An option that comes through a link is None.
    """
    loaders = {}
    for node_id, node in prompt.items():
        running = as_it_runs(node)
        if widgets := PAGED_LOADERS.get(running.get("class_type", "")):
            given = {
                name: running.get("inputs", {}).get(name, values[0])
                for name, values in switch.OPTIONS.items()
                if name in widgets
            }
            loaders[node_id] = {
                name: value if isinstance(value, str) else None for name, value in given.items()
            }
    if not loaders:
        return None
    main = max(loaders.values(), key=len)  # Encoders have no `attention`.
    others = {node_id: own for node_id, own in loaders.items() if not own.items() <= main.items()}
    return dict.fromkeys(switch.OPTIONS) | main | ({"loaders": others} if others else {})


def with_record(extra_data: Json, prompt: Json, left_to_stock: Callable[[Json], Iterable[str]]) -> Json:
    """A copy of a request's `extra_data`, from which the nodes that save write the record.

    `left_to_stock` names a prompt's files that are already known to need their original loader.
    """
    # A loader that leads to no output is in the prompt too, but never runs.
    outputs = [node_id for node_id, node in prompt.items() if registered.is_output(node.get("class_type"))]
    prompt = needed_for(prompt, outputs)
    texts, settings = extra_data.get("extra_pnginfo"), settings_of(prompt)
    if texts is None and (settings is None or _may_expect_a_workflow(prompt)):
        return extra_data
    # A request that is sent again from the history carries the record of its earlier run.
    texts = {name: text for name, text in (texts or {}).items() if name != KEY}
    if settings is not None:
        texts[KEY] = {"version": version(), **settings, "card": devices.card_name()}
        for files in left_to_stock(prompt):
            note_left_to_stock(texts, files)
    return {**extra_data, "extra_pnginfo": texts}


def note_left_to_stock(texts: Json | None, files: str) -> None:
    """The settings do not apply to a model that its original loader had to load."""
    if texts and KEY in texts:
        texts[KEY]["left_to_stock"] = sorted({*texts[KEY].get("left_to_stock", ()), files})


def _may_expect_a_workflow(prompt: Json) -> bool:
    """Some packs' nodes take any `extra_pnginfo` to hold the workflow, and an API prompt has none."""
    types = {node.get("class_type") for node in prompt.values()}
    return any(
        registered.is_from_another_pack(each) and "EXTRA_PNGINFO" in registered.hidden_inputs(each)
        for each in types
    )
