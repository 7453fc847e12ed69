"""fp8 codes times an f32 scale for the tensor, or for each row."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from ..packed import Layout, Options, PackedWeight, Tensors
from ..rounding import Scale, cast_to_fp8, choose_scale
from .checks import FP8_DTYPES, as_bytes, broadcast_scale
from .elementwise import elementwise_reader, reshape_elementwise
from .zero_scales import cleared_of_nan


class Fp8Layout(Layout):
    """weight: fp8, in the logical shape. weight_scale: f32, a scalar or broadcastable by rows."""

    dtype: ClassVar[torch.dtype]
    granule = 1
    operands = "fp8"
    stock_looks_up = True
    reader = staticmethod(elementwise_reader)
    reshape = staticmethod(reshape_elementwise)

    @classmethod
    def read(cls, tensors: Tensors, options: Options) -> PackedWeight:
        # Converters write "e4m3" whatever they stored, so the tensor's dtype outranks the name.
        stored = tensors["weight"].dtype
        layout = FP8_LAYOUTS[stored] if stored in FP8_DTYPES else cls
        codes = as_bytes(tensors, "weight", layout.dtype)
        scale = broadcast_scale(tensors, codes)
        codes = cleared_of_nan(codes, scale.reshape(-1, 1))
        return PackedWeight(layout, tuple(codes.shape), {"weight": codes, "weight_scale": scale})

    @classmethod
    def decode(cls, weight: PackedWeight) -> Tensor:
        return weight.tensors["weight"].float().mul_(weight.tensors["weight_scale"])

    @classmethod
    def quantize(cls, matrix: Tensor, options: Options, scale: Scale, seed: int | None) -> PackedWeight:
        step = cls.shared_scale(matrix, scale)
        codes = cast_to_fp8(matrix.float() / step, cls.dtype, seed)
        return PackedWeight(cls, tuple(matrix.shape), {"weight": codes, "weight_scale": step})

    @classmethod
    def shared_scale(cls, matrix: Tensor, scale: Scale) -> Tensor:
        return choose_scale(matrix, torch.finfo(cls.dtype).max, scale)

    @classmethod
    def stock_reads(cls, weight: PackedWeight) -> bool:
        return weight.tensors["weight_scale"].shape[-2:].numel() == 1


class Fp8E4M3Layout(Fp8Layout):
    name = "float8_e4m3fn"
    dtype = code_dtype = torch.float8_e4m3fn
    aliases = {
        alias: {}
        for alias in (
            *("fp8", "float8", "fp8_scaled", "scaled_fp8", "fp8_per_channel_per_token", "fp8_pc_pt"),
            *("e4m3", "e4m3fn", "f8_e4m3", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3", "float8_e4m3fn_rowwise"),
        )
    }


class Fp8E5M2Layout(Fp8Layout):
    name = "float8_e5m2"
    dtype = code_dtype = torch.float8_e5m2
    # Otherwise stock ComfyUI casts the input to e5m2 too, and no card multiplies two e5m2 matrices.
    written_options = {"full_precision_matrix_mult": True}
    aliases = {alias: {} for alias in ("e5m2", "f8_e5m2", "fp8_e5m2", "float8_e5m2_rowwise")}


FP8_LAYOUTS: dict[torch.dtype, type[Fp8Layout]] = {
    layout.dtype: layout for layout in (Fp8E4M3Layout, Fp8E5M2Layout)
}
