"""Pages ControlNets, model patches and latent upsamplers. They have no node of ours, only the switch."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.controlnet
import comfy.model_patcher
import torch
from torch import Tensor

from .... import quant
from ....quant.collector import collector_paused
from ....runtime.settings import settings
from ..kinds import CONTROLNET, ModelKind
from ..options import LoadOptions
from . import loading
from .completeness import is_paged_layer

# A smaller model would free too little to pay for its steps.
_FEWEST_PAGES = 4
_SAMPLED_VALUES = 256


class NotPaged(Exception):
    """A sound file that the original loader is to load. The message is a clause that says why."""


@collector_paused()
def load_controlnet(path: Path) -> Any:
    """With our reader, so that a quantized file keeps its scales."""
    file = quant.open_checkpoint(path)
    options = {"global_average_pooling": path.stem.endswith(("_shuffle", "_shuffle_fp16"))}  # as in stock
    state = loading.state_dict(file, paging=True)
    control = _adopted(
        file, CONTROLNET, lambda: comfy.controlnet.load_controlnet_state_dict(state, model_options=options)
    )
    if not hasattr(control, "control_model_wrapped"):
        raise NotPaged("it is a Control-LoRA or an adapter, whose weights ComfyUI moves by itself")
    control.control_model.paged_dtype = control.manual_cast_dtype or control.control_model.dtype
    control.control_model_wrapped = _page(control.control_model_wrapped, CONTROLNET, file)
    return control


@collector_paused()
def load_by_its_node(path: Path, kind: ModelKind, run: Callable[[], Any]) -> Any:
    """For a node that opens the file itself. It only maps it, and the layers then take our own mapping."""
    file = quant.open_checkpoint(path)
    if not all(isinstance(entry, Tensor) for entry in file.entries.values()):
        raise NotPaged(f"ComfyUI reads a {kind.name} itself, and only as floats")
    patcher = _adopted(file, kind, run)
    if not isinstance(patcher, comfy.model_patcher.ModelPatcher):
        raise NotPaged(f"ComfyUI runs this {kind.name} in a way of its own")
    for module in filter(is_paged_layer, patcher.model.modules()):
        if adoption := module.adoption:
            entry = file.entries.get(adoption.prefix + "weight")
            is_stored = isinstance(entry, Tensor) and _is_alike(entry, adoption.weight)
            adoption.weight = entry if is_stored else adoption.weight.clone()
    return _page(patcher, kind, file)


def _is_alike(stored: Tensor, given: Tensor) -> bool:
    """The node renames and joins some weights, so a name alone may mislead."""
    if (stored.shape, stored.dtype) != (given.shape, given.dtype):
        return False
    ends = (slice(_SAMPLED_VALUES), slice(-_SAMPLED_VALUES, None))
    return all(torch.equal(stored.flatten()[end].float(), given.flatten()[end].float()) for end in ends)


def _adopted(file: quant.Checkpoint, kind: ModelKind, build: Callable[[], Any]) -> Any:
    from .adopting import adopting  # subclasses what the probe has only now vouched for

    with adopting():
        return loading.built([file], kind.name, build)


def _page(patcher: Any, kind: ModelKind, file: quant.Checkpoint) -> Any:
    from .adopting import plain_patcher

    adoptions = {path: own.adoption for path, own in patcher.model.named_modules() if is_paged_layer(own)}
    # The host builds these from a whole model's class, and a release may leave out what never matters.
    if absent := next((path for path, adoption in adoptions.items() if adoption is None), None):
        raise NotPaged(f"it lacks {absent}.weight")
    if sum(adoption.weight.nbytes for adoption in adoptions.values()) < _FEWEST_PAGES * settings().page_size:
        raise NotPaged("it has too few weights to page")
    return loading.finish(plain_patcher(patcher), kind, [file], LoadOptions(), paging=True, reload=None)
