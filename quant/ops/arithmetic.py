"""What a layer computes in, before any thought of who implements it."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..kernels.card import ADA, BLACKWELL, TURING
from ..kernels.readers import rotation_of
from ..packed import PackedWeight
from ..rotation import rotation_group

MATMUL_MODES = ("auto", "exact", "fast")


@dataclass(frozen=True)
class Arithmetic:
    #: What both sides of the matmul are in: "fp8", "int8", "nvfp4" or "mxfp8". "stored" stands for a
    #: format from another pack, whose own implementation knows.
    operands: str
    reason: str
    #: The weight is quantized again on each call, since the card cannot multiply it as it is stored.
    recoded: bool = False

    def rotation(self, weight: PackedWeight) -> int | None:
        """The group by which the input is rotated."""
        if self.recoded and self.operands == "int8":
            # One outlier would take most of a row's 8 bits, so both sides are rotated as ConvRot files are.
            return rotation_group(weight.shape[1])
        return rotation_of(weight)


def choose_arithmetic(weight: PackedWeight, generation: int, matmul: str) -> tuple[list[Arithmetic], str]:
    """The ways to quantize the input, best first, and why the weight is decoded if there is none."""
    if matmul not in MATMUL_MODES:
        raise ValueError(f"matmul is {matmul!r}. Choose one of: {', '.join(MATMUL_MODES)}.")
    stored = weight.tensors["weight"].dtype
    if weight.is_plain and stored.itemsize > 1:
        return [], "the weight is not quantized"
    if matmul == "exact":
        return [], "matmul is exact"
    if weight.options.get("full_precision_matrix_mult"):
        return [], "the file asks for full precision in this layer"
    if obstacle := weight.layout.matmul_obstacle(weight):
        return [], obstacle
    if generation < TURING:
        return [], "the device has no 8-bit tensor cores"

    as_stored = "the card multiplies this format as it is stored"
    operands = weight.layout.operands
    if operands == "int8":
        return [Arithmetic("int8", "the file is meant for the int8 tensor cores")], ""
    is_fp8 = operands == "fp8" or (
        matmul == "fast" and weight.is_plain and stored in (torch.float8_e4m3fn, torch.float8_e5m2)
    )
    if is_fp8 and generation >= ADA:
        return [Arithmetic("fp8", as_stored)], ""

    ways = [Arithmetic("stored", as_stored)]
    if operands in ("nvfp4", "mxfp8") and generation >= BLACKWELL:
        ways = [Arithmetic(operands, as_stored)]
    if matmul == "fast":
        ways.append(Arithmetic("fp8" if generation >= ADA else "int8", "matmul is fast", recoded=True))
    if weight.is_plain:
        return ways, "the file has no scales for an 8-bit matmul (matmul=fast uses one anyway)"
    return ways, "the card cannot multiply this format as it is stored (matmul=fast uses 8 bits)"
