"""What the choice of a kernel needs to know about a device."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

TURING, AMPERE, ADA, HOPPER, BLACKWELL, GEFORCE_BLACKWELL = 75, 80, 89, 90, 100, 120


@dataclass(frozen=True)
class Card:
    device: torch.device
    #: 86 for sm_86: the card whose arithmetic and code are used. 0 where there are no tensor cores to use.
    generation: int
    #: The card that is really there, which kernels are compiled for. 0 if it is not NVIDIA's.
    target: int = 0
    multiprocessors: int = 0

    @property
    def is_cuda(self) -> bool:
        return self.target > 0

    @property
    def usual_dtype(self) -> torch.dtype:
        """ComfyUI computes in fp16 on cards older than Ampere, which have no bf16."""
        return torch.float16 if 0 < self.target < AMPERE else torch.bfloat16

    @property
    def is_for_data_centres(self) -> bool:
        """Hopper and its successors, whose tensor cores have instructions that GeForce cards lack."""
        return HOPPER <= self.generation < GEFORCE_BLACKWELL


def describe(device: torch.device | str | int, capability: tuple[int, int] | None = None) -> Card:
    """`capability` makes the device compute as another card would."""
    # Each launch asks, and both making a device and reading its type take as long as the rest.
    device = device if isinstance(device, torch.device) else torch.device(device)
    if device.index is None and device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    return _describe(device, capability)


@functools.cache
def _describe(device: torch.device, capability: tuple[int, int] | None) -> Card:
    target = multiprocessors = 0
    if device.type == "cuda" and torch.version.hip is None:
        properties = torch.cuda.get_device_properties(device)
        target, multiprocessors = 10 * properties.major + properties.minor, properties.multi_processor_count
    generation = target if capability is None else 10 * capability[0] + capability[1]
    return Card(device, generation, target, multiprocessors)
