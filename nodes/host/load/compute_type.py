"""Has the host choose a diffusion model's compute type as it does for the same file in the stock loader.

With a quantized file it takes the best type that the model supports, despite flags such as --fp16-unet.
It knows such a file by the markers, which our reader has taken out.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import comfy.model_detection
import torch
from torch import Tensor, nn

from .... import quant
from ....quant.formats.gguf import GgufLayout
from ....quant.packed import MARKER
from .witness import Sign


def signs(file: quant.Checkpoint, is_converted: bool) -> dict[str, Tensor]:
    """One marker, if the model is quantized or will be as it loads. GGUF has none in ComfyUI-GGUF either."""
    prefix = comfy.model_detection.unet_prefix_from_state_dict(file.entries)
    keys = [key for key in file.entries if key.startswith(prefix)] or list(file.entries)
    for key in keys:
        entry = file.entries[key]
        is_marked = isinstance(entry, quant.PackedWeight) and not issubclass(entry.layout, GgufLayout)
        if key.endswith(".weight") and (is_marked or is_converted):
            return {key.removesuffix("weight") + MARKER: Sign((0,), torch.uint8, torch.device("cpu"), _empty)}
    return {}


def show_in_linears(model: Any, modules: Iterable[nn.Module]) -> None:
    """Some models cast an input to a weight's type, which in stock's quantized ones is the compute type."""
    stored, computed = model.get_dtype(), model.get_dtype_inference()
    if model.model_config.quant_config is None or stored == computed:
        return
    for module in modules:
        if isinstance(module, nn.Linear) and module.weight.dtype == stored:
            shown = torch.empty(module.weight.shape, dtype=computed, device="meta")
            module.weight = nn.Parameter(shown, requires_grad=False)


def _empty(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, device=device, dtype=dtype)
