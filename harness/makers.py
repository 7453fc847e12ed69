"""A quantizer for each format that has a kernel: ours where we write the format, and else its maker's."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paged_quant import quant
from paged_quant.quant.formats.blockwise import BLOCKWISE_LAYOUTS
from paged_quant.quant.ops.ratings import ALLOWED_RATIO, FORMAT_ERRORS, REWRITE_ERROR

Quantizer = Callable[[Tensor], quant.PackedWeight]

#: Those that `auto` rewrites as int8 on an RTX 30.
REWRITTEN_FORMATS = (
    *("float8_e4m3fn (unscaled)", "float8_e5m2 (unscaled)"),
    *(
        format
        for format, own in FORMAT_ERRORS.items()
        if math.hypot(own, REWRITE_ERROR) <= ALLOWED_RATIO * own
    ),
)

_TILE = 128


def by_kitchen(
    format: str, layout_name: str, arguments: Mapping[str, Any], tensor: Tensor
) -> quant.PackedWeight:
    import comfy_kitchen.tensor

    layout = getattr(comfy_kitchen.tensor, layout_name)
    parts = layout.state_dict_tensors(*layout.quantize(tensor, **arguments))
    return quant.get_layout_class(format).read(
        {"weight" + suffix: part for suffix, part in parts.items()}, {}
    )


def by_gguf(kind: str, tensor: Tensor) -> quant.PackedWeight:
    import gguf

    blocks = gguf.quants.quantize(tensor.numpy(), gguf.GGMLQuantizationType[kind])
    return quant.get_layout_class(f"gguf_{kind}").read({"weight": torch.from_numpy(blocks)}, {})


def by_ggml(library: str, kind: str, tensor: Tensor) -> quant.PackedWeight:
    """The `gguf` package cannot make K or IQ types, but llama.cpp's own library can."""
    import gguf

    number, (rows, columns) = gguf.GGMLQuantizationType[kind], tensor.shape
    values, size = gguf.GGML_QUANT_SIZES[number]
    source, blocks = (
        tensor.float().contiguous(),
        torch.empty(rows, columns // values * size, dtype=torch.uint8),
    )
    quantize, address, count = ctypes.CDLL(library).ggml_quantize_chunk, ctypes.c_void_p, ctypes.c_int64
    quantize.argtypes = ctypes.c_int, address, address, count, count, count, address
    quantize(number, source.data_ptr(), blocks.data_ptr(), 0, rows, columns, None)
    return quant.get_layout_class(f"gguf_{kind}").read({"weight": blocks}, {})


def by_tiles(dtype: torch.dtype, tensor: Tensor) -> quant.PackedWeight:
    tiles = tensor.unflatten(1, (-1, _TILE)).unflatten(0, (-1, _TILE))
    limit = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = tiles.abs().amax((1, 3), keepdim=True) / limit
    codes = (tiles / scales).round() if dtype == torch.int8 else tiles / scales
    tensors = {"weight": codes.to(dtype).reshape(tensor.shape), "weight_scale": scales[:, 0, :, 0]}
    return BLOCKWISE_LAYOUTS[dtype].read(tensors, {"block_size": _TILE})


def cast(dtype: torch.dtype, tensor: Tensor) -> quant.PackedWeight:
    return quant.PackedWeight.plain(tensor.to(dtype))


def quantizers(ggml: str = "libggml-base.so") -> dict[str, Quantizer]:
    """One whose maker is absent or too old raises when it is called."""
    ours = ("int8_convrot", "int8_tensorwise", "float8_e4m3fn", "float8_e5m2", "mxfp8", "nvfp4")
    kitchens = {
        "w6a8_int8": ("AsymW4A8Int8Layout", {"bits": 6}),
        "w5a8_int8": ("AsymW4A8Int8Layout", {"bits": 5}),
        "w3a8_int8": ("AsymW4A8Int8Layout", {"bits": 3}),
        "convrot_w4a4": ("TensorCoreConvRotW4A4Layout", {}),
    }
    return {
        "bfloat16": partial(cast, torch.bfloat16),
        "float8_e4m3fn (unscaled)": partial(cast, torch.float8_e4m3fn),
        "float8_e5m2 (unscaled)": partial(cast, torch.float8_e5m2),
        **{format: partial(quant.quantize, format=format) for format in (*ours, "asym_w4a8_int8")},
        **{format: partial(by_kitchen, format, *how) for format, how in kitchens.items()},
        **{layout.name: partial(by_tiles, dtype) for dtype, layout in BLOCKWISE_LAYOUTS.items()},
        **{
            f"gguf_{kind.lower()}": partial(by_gguf, kind)
            for kind in ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
        },
        **{
            f"gguf_{kind.lower()}": partial(by_ggml, ggml, kind)
            for kind in ("Q6_K", "Q5_K", "Q4_K", "IQ4_NL", "IQ4_XS", "Q3_K", "Q2_K")
        },
    }
