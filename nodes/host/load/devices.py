"""Where a loader's model will run."""

from __future__ import annotations

from typing import Any

import comfy.model_management
import torch

from ....quant.kernels.card import describe
from ....quant.ops.ratings import prefers_int8
from . import probe


def paging_obstacle(for_encoder: bool) -> str | None:
    management = comfy.model_management
    return probe.obstacle(management.text_encoder_device() if for_encoder else management.get_torch_device())


def rewrites_fp8() -> bool:
    return prefers_int8(describe(comfy.model_management.get_torch_device()).generation)


def name_for_commands() -> str:
    """The host's device as `--device` takes it. The commands know only CUDA and the CPU."""
    device = comfy.model_management.get_torch_device()
    return str(device) if device.type == "cuda" else "cpu"


def card_name() -> str:
    device = comfy.model_management.get_torch_device()
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device.type)


def keep_on_cpu(clip: Any) -> None:
    """Before the encoder's first use. Our pages follow the patcher's device when it loads."""
    if clip.patcher.is_dynamic():
        clip.patcher = clip.patcher.clone(disable_dynamic=True)
    clip.patcher.load_device = clip.patcher.offload_device = torch.device("cpu")
