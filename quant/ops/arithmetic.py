"""What a layer computes in, before any thought of who implements it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..kernels.card import TURING
from ..kernels.readers import rotation_of
from ..packed import PackedWeight, dtype_name
from ..rotation import rotation_group
from .ratings import ALLOWED_RATIO, FORMAT_ERRORS, INPUT_ERRORS, REWRITE_ERROR, rates_of

MATMUL_MODES = ("auto", "exact", "fast")


class Allowance(NamedTuple):
    """The errors that a rewrite is judged by, as shares of the weights."""

    #: The format's own, and that of stock's route, which may round the input too.
    own: float
    stock: float

    @property
    def added(self) -> float:
        """The most that the rewrite may add."""
        return math.sqrt((ALLOWED_RATIO * self.stock) ** 2 - self.own**2)

    def ratio(self, added: float) -> float:
        return math.hypot(self.own, added) / self.stock


@dataclass(frozen=True)
class Arithmetic:
    #: What both sides of the matmul are in: "fp8", "int8", "nvfp4" or "mxfp8". "stored" stands for a
    #: format from another pack, whose own implementation knows.
    operands: str
    reason: str
    #: The weight is rewritten as balanced and rotated int8.
    recoded: bool = False
    #: What `auto` holds that to. None where nothing is promised.
    allowance: Allowance | None = None

    def rotation(self, weight: PackedWeight) -> int | None:
        """The group by which the input is rotated."""
        if self.recoded:
            # One outlier would take most of a row's 8 bits, so both sides are rotated as ConvRot files are.
            return rotation_group(weight.shape[1])
        return rotation_of(weight)


@dataclass(frozen=True)
class Route:
    """One way to multiply a weight on a card, with its ratings."""

    #: None where the weight is decoded and the input left alone.
    arithmetic: Arithmetic | None
    #: Its tensor cores' rate, as a multiple of that for 16-bit floats.
    rate: int
    #: As a share of the weights.
    error: float


def routes_of(weight: PackedWeight, generation: int) -> tuple[list[Route], Route]:
    """Every route that the card has for this weight, fastest first, and the one that stock ComfyUI takes.

    Of two with the same rate, the one that leaves the weight as it is stored comes first.
    """
    rates, format = rates_of(generation), _rated_as(weight)
    own = FORMAT_ERRORS.get(format, 0.0)
    stock = decoded = Route(None, 1, own)
    routes = [decoded]
    operands = weight.layout.operands or ("fp8" if weight.is_plain and format in FORMAT_ERRORS else None)
    if operands in rates:
        as_stored = Arithmetic(operands, "the card multiplies this format as it is stored")
        routes.insert(0, Route(as_stored, rates[operands], math.hypot(own, INPUT_ERRORS[operands])))
        # Stock decodes an fp8 file that has no scales, and has no matmul for e5m2.
        if not weight.is_plain and format != "float8_e5m2":
            stock = routes[0]
    if "int8" in rates and operands != "int8":
        recoded = Arithmetic("int8", f"the fastest route within {ALLOWED_RATIO}x of stock's error", True)
        routes.append(Route(recoded, rates["int8"], math.hypot(own, REWRITE_ERROR)))
    return sorted(routes, key=lambda route: -route.rate), stock


def choose_arithmetic(
    weight: PackedWeight, generation: int, matmul: str, round_floats: bool = False
) -> tuple[list[Arithmetic], str]:
    """The ways to quantize the input, best first, and why the weight is decoded if none of them serves."""
    if matmul not in MATMUL_MODES:
        raise ValueError(f"matmul is {matmul!r}. Choose one of: {', '.join(MATMUL_MODES)}.")
    if weight.is_float and not (matmul == "fast" and round_floats):
        return [], "the weight is not quantized"
    if matmul == "exact":
        return [], "matmul is exact"
    if weight.options.get("full_precision_matrix_mult"):
        return [], "the file asks for full precision in this layer"
    if obstacle := weight.layout.matmul_obstacle(weight):
        return [], obstacle
    if generation < TURING:
        return [], "the device has no 8-bit tensor cores"

    routes, stock = routes_of(weight, generation)
    ways, why_decoded = [], "no 8-bit matmul of ours is rated faster on this card"
    for route in routes:
        if route.arithmetic is None:
            break
        # A rating is a mean over layers. Any route but stock's own must be one that each run checks.
        if (route is stock or route.arithmetic.recoded) and route.error <= ALLOWED_RATIO * stock.error:
            is_held = matmul == "auto" and route.arithmetic.recoded
            allowance = Allowance(FORMAT_ERRORS.get(_rated_as(weight), 0.0), stock.error) if is_held else None
            ways.append(replace(route.arithmetic, allowance=allowance))
        elif matmul == "fast":
            ways.append(replace(route.arithmetic, reason="matmul is fast"))
        elif not stock.error:
            why_decoded = "auto does not know this format's error, and so adds none"
        else:
            why_decoded = "8-bit inputs would add too much to this format's error (matmul=fast allows it)"
    if ways:
        why_decoded = "an 8-bit matmul of this format needs our own kernels"
    if stock.arithmetic is None and not weight.is_plain:
        ways.insert(0, Arithmetic("stored", "another pack multiplies this format as it is stored"))
    return ways, why_decoded


def _rated_as(weight: PackedWeight) -> str:
    """fp8 with no scale errs at least as much as fp8 with one."""
    return dtype_name(weight.tensors["weight"]) if weight.is_plain else weight.format
