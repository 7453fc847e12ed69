"""Writes a diffusion model as ComfyUI-GGUF's converter does, with its blocks in Q4_0."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch

Q4_0_BLOCK = 32


def q4_0(weight: torch.Tensor) -> torch.Tensor:
    """The rows' bytes. The gguf package gives the same, but takes seconds for a layer."""
    blocks = weight.float().reshape(-1, Q4_0_BLOCK)
    scale = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    codes = (blocks * torch.where(scale == 0, 0, 1 / scale) + 8.5).clamp(0, 15).to(torch.uint8)
    low, high = codes.chunk(2, dim=1)
    return torch.cat([scale.half().view(torch.uint8), low | high << 4], dim=1).reshape(len(weight), -1)


def write_gguf(path: Path, architecture: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """Tensors of bytes are Q4_0, and the others f16 or f32."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType.Q4_0 if tensor.dtype == torch.uint8 else None
        writer.add_tensor(name, tensor.numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
