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

#: The error of a layer's output, in percent, when its weight is decoded: the `exact` column of
#: `python -m benchmarks.accuracy`. It lists the formats that some card must rewrite for an 8-bit matmul.
#: One that is missing counts as having no error, so that `auto` never adds to an error that it does not know.
#: int8_blockwise is left out for that reason: with small tiles it is as accurate as Q8_0.
FORMAT_ERRORS: dict[str, float] = {
    "float8_e4m3fn": 2.03,
    "float8_e5m2": 4.00,
    "float8_e4m3fn_blockwise": 1.97,
    "float8_e5m2_blockwise": 3.94,
    "mxfp8": 2.08,
    "nvfp4": 7.11,
    "gguf_q8_0": 0.42,
    "gguf_q6_k": 1.39,
    "gguf_q5_1": 2.95,
    "gguf_q5_0": 3.34,
    "gguf_q5_k": 2.83,
    "gguf_q4_1": 6.11,
    "gguf_q4_0": 6.71,
    "gguf_q4_k": 5.58,
    "gguf_iq4_nl": 5.85,
    "gguf_iq4_xs": 5.90,
    "gguf_q3_k": 11.70,
    "gguf_q2_k": 23.31,
}
#: What rounding the input to each type adds to that. Independent errors add as squares.
INPUT_ERRORS = {"int8": 0.60, "fp8": 2.08, "mxfp8": 2.06, "nvfp4": 6.93}
#: What rounding both the weight and the input to rotated int8 adds. It is 0.85 in that benchmark, and a third
#: more on rows as long as a diffusion model's, which puts Q6_K just beyond the limit.
REWRITE_ERROR = 1.15

#: `auto` takes no route that errs more than this many times as much as stock's route for the same file.
ALLOWED_RATIO = 1.25


def rates_of(generation: int) -> dict[str, int]:
    return next((RATES[first] for first in sorted(RATES, reverse=True) if first <= generation), {})


def prefers_int8(generation: int) -> bool:
    """Whether an fp8 weight is rewritten as int8, which errs hardly more than decoding it."""
    rates = rates_of(generation)
    return rates.get("int8", 0) > rates.get("fp8", 1)
