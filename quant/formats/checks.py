"""Checks and conversions that the layouts' `read` methods share."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import CHECK_THE_COPY, LayoutError, excerpt
from ..files.mapped import bytes_in_pieces
from ..packed import Options, Shape, Tensors, dtype_name
from ..rotation import DEFAULT_GROUP, is_power_of_four
from ..swizzle import swizzled_shape

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
BYTE_DTYPES = (torch.uint8, torch.int8)
_WORDS = {"true": True, "1": True, "false": False, "0": False, "none": False}


def describe(tensor: Tensor) -> str:
    return f"{dtype_name(tensor)} {list(tensor.shape)}"


def wrong_tensor(suffix: str, tensor: Tensor, expected: str) -> LayoutError:
    return LayoutError(f"{suffix} is {describe(tensor)}, but should be {expected}")


def as_bytes(tensors: Tensors, suffix: str, dtype: torch.dtype) -> Tensor:
    """One-byte codes as `dtype`. Writers that lack a dtype store its bytes as integers."""
    tensor = tensors[suffix]
    if tensor.dtype != dtype and tensor.dtype not in BYTE_DTYPES:
        raise wrong_tensor(suffix, tensor, str(dtype).removeprefix("torch."))
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def packed_matrix(tensors: Tensors, dtype: torch.dtype) -> Tensor:
    """The codes of a matrix, or of a bank of matrices."""
    codes = as_bytes(tensors, "weight", dtype)
    if codes.ndim not in (2, 3):
        raise wrong_tensor("weight", codes, "a matrix")
    return codes


def finite_floats(tensors: Tensors, suffix: str) -> Tensor:
    """A small tensor as an f32 copy that does not point into the file."""
    tensor = tensors[suffix]
    if not tensor.is_floating_point() or not tensor.numel():
        raise wrong_tensor(suffix, tensor, "floating-point values")
    values = tensor.to(torch.float32, copy=True)
    require_finite(values, suffix)
    return values


def bulk_floats(tensors: Tensors, suffix: str) -> Tensor:
    """Floats that are too many to copy, in a type that the kernels read."""
    tensor = tensors[suffix]
    if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise wrong_tensor(suffix, tensor, "float32, bfloat16 or float16")
    require_finite(tensor, suffix)
    return tensor


def require_finite(values: Tensor, suffix: str) -> None:
    if not math.isfinite(values.abs().max()):
        raise LayoutError(f"{suffix} is not finite", CHECK_THE_COPY)


def require_codes_below(scales: Tensor, first_invalid: int, suffix: str) -> None:
    """Block scales are too many to convert, but their largest byte tells the same."""
    if any(piece.max() >= first_invalid for piece in bytes_in_pieces(scales)):
        raise LayoutError(f"{suffix} holds a block scale that is not finite, or is negative", CHECK_THE_COPY)


def reshaped(values: Tensor, suffix: str, *shapes: Shape) -> Tensor:
    """`values` in the first of `shapes` that it equals but for dimensions of size 1, or fills when flat."""
    sizes = tuple(size for size in values.shape if size != 1)
    for shape in shapes:
        if sizes in (tuple(size for size in shape if size != 1), (math.prod(shape),)):
            return values if values.shape == shape else values.reshape(shape)
    raise wrong_tensor(suffix, values, "of shape " + " or ".join(map(str, map(list, dict.fromkeys(shapes)))))


def tensor_scale(tensors: Tensors, suffix: str, codes: Tensor) -> Tensor:
    """One f32 scalar, or one for each expert of a bank."""
    return reshaped(finite_floats(tensors, suffix), suffix, (), tuple(codes.shape[:-2]))


def row_scale(tensors: Tensors, suffix: str, codes: Tensor) -> Tensor:
    """f32 [N], or [E, N] for a bank."""
    return reshaped(finite_floats(tensors, suffix), suffix, tuple(codes.shape[:-1]))


def broadcast_scale(tensors: Tensors, codes: Tensor) -> Tensor:
    """`weight_scale` as a scalar, or with the rank of `codes` and one value for each row or expert."""
    scale = finite_floats(tensors, "weight_scale")
    if scale.ndim == codes.ndim and scale.shape[-1] == codes.shape[-1] > 1:
        # On a square layer [1, K] has as many values as [N, 1], and nothing says which was meant.
        raise wrong_tensor("weight_scale", scale, f"one value, or one for each of the {len(codes)} rows")
    shapes = [(), (len(codes), *[1] * (codes.ndim - 1))]
    if codes.ndim == 3:
        shapes.append((*codes.shape[:2], 1))
    return reshaped(scale, "weight_scale", *shapes)


def swizzled_scales(scales: Tensor, codes: Tensor, blocks: int) -> Tensor:
    """Block scales in tiled order, for `codes` with `blocks` blocks in a row."""
    *experts, rows, _ = codes.shape
    tiled = (*experts, *swizzled_shape(rows, blocks))
    return reshaped(scales, "weight_scale", tiled)


def flag(options: Options, key: str) -> bool:
    value = options.get(key, False)
    if str(value).lower() not in _WORDS:
        raise LayoutError(f"the option {key} is {excerpt(value)}, but should be true or false")
    return _WORDS[str(value).lower()]


def count(options: Options, key: str, default: int) -> int:
    """A positive whole number, however JSON spells it."""
    value: Any = options.get(key)
    if value is None:
        return default
    digits = str(value).removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 10 and int(digits)):
        raise LayoutError(f"the option {key} is {excerpt(value)}, but should be a positive whole number")
    return int(digits)


def rotation_option(options: Options, columns: int) -> int:
    group = count(options, "convrot_groupsize", DEFAULT_GROUP)
    if not is_power_of_four(group) or columns % group:
        raise LayoutError(f"convrot_groupsize {group} is not a power of 4 that divides the {columns} inputs")
    return group
