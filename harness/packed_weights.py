"""Weights of random codes in every format, for the kernels' tests and benchmark."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..quant import PackedWeight, get_layout_class
from ..quant.formats.blockwise import BlockwiseLayout
from ..quant.formats.gguf import GGUF_LAYOUTS, GgufLayout
from ..quant.formats.gguf_rare import RARE_GGUF_LAYOUTS
from ..quant.swizzle import round_up, swizzle

#: Those that have kernels.
FORMATS = (
    *("float8_e4m3fn", "float8_e5m2", "int8_tensorwise", "int8_convrot", "nvfp4", "mxfp8"),
    *("convrot_w4a4", "asym_w4a8_int8", "w6a8_int8", "w5a8_int8", "w3a8_int8"),
    *("float8_e4m3fn_blockwise", "int8_blockwise"),
    *(layout.name for layout in GGUF_LAYOUTS),
)
TWIN_FORMATS = tuple(layout.name for layout in RARE_GGUF_LAYOUTS)


class _Draw:
    def __init__(self, device: torch.device | str) -> None:
        self._how: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(0)}

    def bytes(self, *shape: int, low: int = 0, high: int = 256) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, **self._how)

    def near(self, size: float, *shape: int) -> Tensor:
        return (torch.rand(shape, **self._how) + 0.5) * size

    def fp8(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Every finite code."""
        finite = 0x7F if dtype == torch.float8_e4m3fn else 0x7C
        return (self.bytes(*shape, high=finite) | self.bytes(*shape) & 0x80).view(dtype)


def random_weight(
    format: str,
    n: int,
    k: int,
    device: torch.device | str = "cpu",
    *,
    extras: tuple[str, ...] = (),
    **options: Any,
) -> PackedWeight:
    """`extras` names optional tensors by suffix, or is "row_scales", "one_scale", "f32_groups" or
    "bf16_tiles".
    """
    draw, layout = _Draw(device), get_layout_class(format)
    if issubclass(layout, GgufLayout):
        blocks = draw.bytes(n * k // layout.block_values, layout.block_bytes)
        scales = blocks[:, layout.factors]
        if not scales.numel():
            blocks &= 0x7B  # Its factors are no fp16 in one place. This keeps them finite and below 1e5.
        else:
            scales[:] = (draw.near(2e-4, len(blocks), scales.shape[1] // 2) - 1.2e-4).half().view(torch.uint8)
        tensors, options = {"weight": blocks.flatten()}, {"orig_shape": (n, k)}
    elif issubclass(layout, BlockwiseLayout):
        rows, columns = options.setdefault("block_size", (128, 128))
        is_int8 = layout.dtype == torch.int8
        codes = draw.bytes(n, k).view(torch.int8) if is_int8 else draw.fp8(layout.dtype, n, k)
        scales = draw.near(3e-4, -(-n // rows), -(-k // columns))
        tensors = {"weight": codes, "weight_scale": scales.bfloat16() if "bf16_tiles" in extras else scales}
    else:
        tensors = _tensors(draw, format, n, k, extras, options.get("group_size", 16))
        options = {"convrot": format == "int8_convrot", **options}
    # Scales are checked on the CPU, where a file has them.
    tensors = {suffix: tensor if suffix == "weight" else tensor.cpu() for suffix, tensor in tensors.items()}
    weight = layout.read(tensors, options).fit((n, k))
    inputs = {"pre_quant_scale": draw.near(1.0, k), "input_scale": draw.near(0.03)}
    tensors = {**weight.tensors, **{suffix: inputs[suffix] for suffix in extras if suffix in inputs}}
    return replace(weight, tensors=on_device(tensors, device))


def _tensors(
    draw: _Draw, format: str, n: int, k: int, extras: tuple[str, ...], group: int
) -> dict[str, Tensor]:
    e4m3 = torch.float8_e4m3fn
    if format.startswith("float8"):
        dtype = getattr(torch, format)
        scale = draw.near(0.1 / torch.finfo(dtype).max, *((n, 1) if "row_scales" in extras else ()))
        return {"weight": draw.fp8(dtype, n, k), "weight_scale": scale}
    if format.startswith("int8"):
        scale = draw.near(3e-4, *(() if "one_scale" in extras else (n, 1)))
        return {"weight": draw.bytes(n, k).view(torch.int8), "weight_scale": scale}
    if format == "nvfp4":
        rows, columns = round_up(n, 16), round_up(k, 16)
        scales = swizzle(draw.bytes(rows, columns // 16, high=0x7F).view(e4m3))
        return {
            "weight": draw.bytes(rows, columns // 2),
            "weight_scale": scales,
            "weight_scale_2": draw.near(4e-5),
        }
    if format == "mxfp8":
        rows, columns = round_up(n, 32), round_up(k, 32)
        scales = swizzle(draw.bytes(rows, columns // 32, low=110, high=118))
        return {"weight": draw.fp8(e4m3, rows, columns), "weight_scale": scales}
    if format == "convrot_w4a4":
        return {"weight": draw.bytes(n, k // 2).view(torch.int8), "weight_scale": draw.near(5e-3, n)}
    bits = get_layout_class(format).bits
    # Large enough that some products are clamped.
    relative = draw.near(2.0 ** (8 - bits), n, k // group)
    tensors = {
        "weight": draw.bytes(n, k * bits // 8).view(torch.int8),
        "weight_s_rel": relative if "f32_groups" in extras else relative.to(e4m3),
        "weight_s_channel": draw.near(3e-4, n),
    }
    if bits == 3 or ("weight_codebook" in extras and bits == 4):
        tensors["weight_codebook"] = draw.near(2**bits, 2**bits) - 2**bits
    if "weight_correction" in extras:
        tensors["weight_correction"] = (draw.near(0.02, k // group, n) - 0.02).bfloat16()
    return tensors


def on_device(tensors: Mapping[str, Tensor], device: torch.device | str) -> dict[str, Tensor]:
    return {suffix: tensor.to(device, copy=True) for suffix, tensor in tensors.items()}
