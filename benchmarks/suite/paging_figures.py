"""The figures of paging, LoRAs and loading, taken with all of the card's multiprocessors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from .cases import Case, Model
from .figures import (
    Limit,
    Speedup,
    more_vram,
    over_bound,
    peak_vram,
    percent_slower,
    polling_cost,
    ram_growth,
    same_bits,
    time_ratio,
)

CARD_SIZES = (4, 6, 8, 12)

FP8, FP8_WHOLE = Case("fp8", 8), Case("fp8", None)
INT8, INT8_WHOLE = Case("int8", 8), Case("int8", None)
FP8_LORA, FP8_512 = replace(FP8, loras=1), replace(FP8_WHOLE, half_size=True)
REPLAY = replace(FP8_512, replay=True)
WAN, WAN_WHOLE = Case("wan", 12), Case("wan", None)
TRIPLE = Case("triple", 8)
# On one card a larger model also streams a larger share. With nothing resident, only the size differs.
ALL_STREAMED = replace(TRIPLE, streamed=True), replace(FP8, streamed=True)
CURVE = tuple(Case("fp8", size) for size in CARD_SIZES)

UNSLICED = Speedup("fp8-8", "fp8, 8 GiB", FP8, 1.5)
SPEEDUPS = (
    UNSLICED,
    Speedup("fp8-8-lora", "fp8 with a rank-32 LoRA, 8 GiB", FP8_LORA, 1.85),
    Speedup("int8-8", "int8 ConvRot, 8 GiB", INT8, 1.45),
    Speedup("int8-8-lora", "int8 ConvRot with that LoRA, 8 GiB", replace(INT8, loras=1), 1.7),
    Speedup("fp8-whole", "fp8, whole card", FP8_WHOLE, 1.2),
    Speedup("int8-whole", "int8 ConvRot, whole card", INT8_WHOLE, 1.15),
    Speedup("fp8-512", "fp8, 512 px, whole card", FP8_512, 1.6),
    Speedup("fp8-512-replay", "fp8, 512 px, whole card, with replay", REPLAY, 3),
    Speedup("nvfp4-fast", "nvfp4 with `matmul=fast`, 8 GiB", Case("nvfp4", 8, matmul="fast"), 1.4),
    Speedup("mxfp8-fast", "mxfp8 with `matmul=fast`, whole card", Case("mxfp8", None, matmul="fast"), 1.6),
    Speedup("first-step", "Queueing to the first step, 8 GiB", replace(FP8, task="load"), 2),
    Speedup("strength", "A new LoRA strength to the first step", replace(FP8_LORA, task="strength"), 3),
    Speedup("prompt", "A whole prompt with new text, 8 GiB", replace(FP8, task="prompt"), 1.3),
    *(Speedup(f"curve-{case.card}", f"fp8, {case.card} GiB", case) for case in CURVE if case != FP8),
    Speedup("wan-stock", "Wan 14B fp8, 832x480x33, 12 GiB", WAN),
)


def _lora_cost(base: Case, count: int, target: float) -> Limit:
    where = f"{base.card} GiB" if base.card else "whole card"
    title = f"Cost of {'one LoRA' if count == 1 else f'{count} LoRAs'}, {where}"
    cases = replace(base, loras=count), base
    return Limit(f"lora-cost-{count}-{base.card or 'whole'}", title, percent_slower, cases, target, "%")


def _native_cost(model: Model, target: float) -> Limit:
    cases = Case(model, None, kernels="native"), Case(model, None, kernels="kitchen")
    title = f"{model}: `kernels=native` slower than `kitchen` by"
    return Limit(f"native-{model}", title, percent_slower, cases, target, "%")


_BOUND = "over the larger of the resident step and the link's time"
_STREAMED = "Three times the model, nothing resident in either"
LIMITS = (
    *(
        Limit(f"bound-{case.card}", f"Step at {case.card} GiB {_BOUND}", over_bound, (case, FP8_WHOLE), 1.1)
        for case in CURVE
    ),
    Limit("wan", "Wan 14B at 12 GiB slower than resident by", percent_slower, (WAN, WAN_WHOLE), 5, "%"),
    *(_lora_cost(base, count, target) for base in (FP8, FP8_WHOLE) for count, target in ((1, 10), (4, 20))),
    Limit("ram", "Growth of private RAM for a 12 GB model, 8 GiB", ram_growth, (FP8,), 2, " GB"),
    Limit("triple-vram", "Three times the model: peak VRAM", peak_vram, (TRIPLE,), 8, " GiB"),
    Limit("triple-time", "Three times the model: step time, 8 GiB", time_ratio, (TRIPLE, FP8), 3),
    Limit(
        "triple-bound",
        f"Three times the model: step {_BOUND}",
        partial(over_bound, scale=3),
        (TRIPLE, FP8_WHOLE),
        1.1,
    ),
    Limit("triple-streamed-time", f"{_STREAMED}: step time", time_ratio, ALL_STREAMED, 3),
    Limit("triple-streamed-vram", f"{_STREAMED}: more VRAM", more_vram, ALL_STREAMED, None, " GiB"),
    _native_cost("fp8", 5),
    _native_cost("nvfp4", 5),
    _native_cost("int8", 15),
    Limit("polling", "Cost of the open panel", polling_cost, (replace(FP8, task="polling"),), 1, "%"),
    same_bits("bits-fp8", "fp8 at 8 GiB against the whole card", FP8_WHOLE, FP8),
    same_bits("bits-curve", "fp8 at 4, 6 and 12 GiB", FP8_WHOLE, *(case for case in CURVE if case != FP8)),
    same_bits("bits-int8", "int8 ConvRot at 8 GiB", INT8_WHOLE, INT8),
    same_bits("bits-lora", "fp8 with a LoRA at 8 GiB", replace(FP8_WHOLE, loras=1), FP8_LORA),
    same_bits("bits-wan", "Wan at 12 GiB", WAN_WHOLE, WAN),
    same_bits("bits-replay", "replayed against eager", FP8_512, REPLAY),
)


def _kept(figure: Speedup) -> Limit:
    """The allowance is for noise, of which a single interval with a load in it has more than a step."""
    allowance = 3 if figure.ours.task == "steps" else 10
    cases = figure.ours, figure.ours.on("baseline")
    return Limit(
        f"kept-{figure.key}",
        f"Slower than the baseline: {figure.title}",
        percent_slower,
        cases,
        allowance,
        "%",
    )


KEPT = tuple(_kept(figure) for figure in SPEEDUPS)
QUICK = (
    "fp8-*",
    "int8-*",
    "first-step",
    "strength",
    "ram",
    "bound-8",
    "bits-fp8",
    "bits-int8",
    "bits-replay",
)
PROFILED = tuple(replace(case, side="profiled") for case in (FP8, FP8_LORA, FP8_512, INT8))
