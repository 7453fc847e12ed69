"""The figures that a layer's route is chosen from. docs/kernels.md gives their sources."""

from __future__ import annotations

from ..kernels.card import ADA, AMPERE, BLACKWELL, GEFORCE_BLACKWELL, HOPPER, TURING

#: The dense rate of each type with 32-bit sums, as a multiple of the same card's rate for 16-bit floats.
#: A generation's figures hold until the next that is listed, and are its GeForce cards' if it has any.
RATES: dict[int, dict[str, int]] = {
    TURING: {"int8": 4},
    AMPERE: {"int8": 4},
    ADA: {"int8": 4, "fp8": 2},
    HOPPER: {"int8": 2, "fp8": 2},
    # These cards reach their int8 rate only through an instruction that our matmuls do not use.
    BLACKWELL: {"int8": 1, "fp8": 2, "mxfp8": 2, "nvfp4": 4},
    GEFORCE_BLACKWELL: {"int8": 4, "fp8": 2, "mxfp8": 4, "nvfp4": 8},
}

#: The relative error of a format's weights, which follows from its codes and hardly from the model: the
#: Weights column of `python -m benchmarks.accuracy`. It lists the formats that some card must rewrite.
#: One that is missing counts as having no error, so that `auto` never adds to an error that it does not know.
#: int8_blockwise is left out for that reason: with small tiles it is as accurate as Q8_0.
FORMAT_ERRORS: dict[str, float] = {
    "float8_e4m3fn": 0.0265,
    "float8_e5m2": 0.0527,
    "float8_e4m3fn_blockwise": 0.0264,
    "float8_e5m2_blockwise": 0.0526,
    "mxfp8": 0.0265,
    "nvfp4": 0.0949,
    "gguf_q8_0": 0.0055,
    "gguf_q6_k": 0.0180,
    "gguf_q5_1": 0.0383,
    "gguf_q5_0": 0.0435,
    "gguf_q5_k": 0.0365,
    "gguf_q4_1": 0.0791,
    "gguf_q4_0": 0.0874,
    "gguf_q4_k": 0.0722,
    "gguf_iq4_nl": 0.0770,
    "gguf_iq4_xs": 0.0776,
    "gguf_q3_k": 0.1525,
    "gguf_q2_k": 0.2994,
}
#: What rounding the input to each type adds to that. Independent errors add as squares.
INPUT_ERRORS = {"int8": 0.0078, "fp8": 0.0265, "mxfp8": 0.0265, "nvfp4": 0.0949}
#: What rounding both the weight and the input to rotated int8 is expected to add, on rows as long as a
#: diffusion model's. It puts Q6_K just beyond the limit. What it really adds is measured in each run.
REWRITE_ERROR = 0.014

#: `auto` takes no route that errs more than this many times as much as stock's route for the same file.
ALLOWED_RATIO = 1.25
#: What that lets a route add to e4m3's error. It is the measure where a layer has none of its own.
USUAL_ALLOWANCE = FORMAT_ERRORS["float8_e4m3fn"] * (ALLOWED_RATIO**2 - 1) ** 0.5


def rates_of(generation: int) -> dict[str, int]:
    return next((RATES[first] for first in sorted(RATES, reverse=True) if first <= generation), {})


def prefers_int8(generation: int) -> bool:
    """Whether an fp8 weight is rewritten as int8, which errs hardly more than decoding it."""
    rates = rates_of(generation)
    return rates.get("int8", 0) > rates.get("fp8", 1)
