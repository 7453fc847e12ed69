"""int8 codes times an f32 scale for the tensor or for each row, with or without ConvRot."""

from __future__ import annotations

import torch
from torch import Tensor

from ..errors import LayoutError
from ..packed import Layout, Options, PackedWeight, Tensors
from ..rotation import rotate, rotation_group
from ..rounding import Scale, choose_scale, round_to_integer
from .checks import as_bytes, broadcast_scale, flag, rotation_option
from .elementwise import elementwise_reader, reshape_elementwise


class IntegerLayout(Layout):
    """A format that widens to int8 with a scale for each row, and so can use the int8 matmul."""

    granule = 1
    operands = "int8"

    @classmethod
    def integers(cls, weight: PackedWeight) -> tuple[Tensor, Tensor]:
        """The int8 codes, still rotated, and the f32 scales: a scalar or [N, 1]."""
        raise NotImplementedError

    @classmethod
    def decode(cls, weight: PackedWeight) -> Tensor:
        codes, scales = cls.integers(weight)
        group = weight.options.get("convrot_groupsize")
        # Rotating before scaling sums small integers, which is exact in any order.
        return (rotate(codes, group) if group else codes.float()).mul_(scales)


class Int8Layout(IntegerLayout):
    """weight: int8, in the logical shape. weight_scale: f32, a scalar or broadcastable by rows.

    A rotated weight has the options convrot and convrot_groupsize; an unrotated one has neither.
    """

    name = "int8_tensorwise"
    code_dtype = torch.int8
    stock_looks_up = True
    reader = staticmethod(elementwise_reader)
    reshape = staticmethod(reshape_elementwise)
    aliases = {
        **{alias: {} for alias in ("int8", "int8_rowwise", "int8_per_row", "int8_per_channel", "int8_sq")},
        **{alias: {"convrot": True} for alias in ("int8_convrot", "convrot_int8")},
    }

    @classmethod
    def read(cls, tensors: Tensors, options: Options) -> PackedWeight:
        codes = as_bytes(tensors, "weight", torch.int8)
        canonical = {"weight": codes, "weight_scale": broadcast_scale(tensors, codes)}
        if "convrot" not in options and options.get("convrot_groupsize"):
            raise LayoutError(
                "the marker has a convrot_groupsize but no convrot flag, so the rotation is in doubt"
            )
        group = rotation_option(options, codes.shape[-1]) if flag(options, "convrot") else None
        return PackedWeight(cls, tuple(codes.shape), canonical, _rotated_by(group))

    @classmethod
    def integers(cls, weight: PackedWeight) -> tuple[Tensor, Tensor]:
        return weight.tensors["weight"], weight.tensors["weight_scale"]

    @classmethod
    def quantize(cls, matrix: Tensor, options: Options, scale: Scale, seed: int | None) -> PackedWeight:
        group = None
        if options.get("convrot"):
            group = options.get("convrot_groupsize") or rotation_group(matrix.shape[1])
        values = rotate(matrix, group) if group else matrix.float()
        step = choose_scale(values, 127, scale, per_row=True)
        codes = round_to_integer(values / step, seed).clamp_(-128, 127).to(torch.int8)
        tensors = {"weight": codes, "weight_scale": step}
        return PackedWeight(cls, tuple(matrix.shape), tensors, _rotated_by(group))

    @classmethod
    def label(cls, weight: PackedWeight) -> str:
        return "int8_convrot" if weight.options.get("convrot") else cls.name

    @classmethod
    def stock_reads(cls, weight: PackedWeight) -> bool:
        # Stock drops the rotation flag when it takes one expert from a bank.
        return len(weight.shape) == 2 or not weight.options.get("convrot")


def _rotated_by(group: int | None) -> Options:
    return {"convrot": True, "convrot_groupsize": group} if group else {}
