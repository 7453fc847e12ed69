"""The figures of paging, LoRAs and loading, taken with all of the card's multiprocessors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from .cases import Case, Model
from .figures import (
    Measure,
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

# Each case with --fast costs another load of the model, so the secondary figures go without.
SPEEDUPS = (
    Speedup("fp8-8", "fp8, 8 GiB", FP8, "fast"),
    Speedup("fp8-8-lora", "fp8 with a rank-32 LoRA, 8 GiB", FP8_LORA, "fast"),
    Speedup("int8-8", "int8 ConvRot, 8 GiB", INT8, "fast"),
    Speedup("int8-8-lora", "int8 ConvRot with that LoRA, 8 GiB", replace(INT8, loras=1), "fast"),
    Speedup("fp8-whole", "fp8, whole card", FP8_WHOLE, "fast"),
    Speedup("int8-whole", "int8 ConvRot, whole card", INT8_WHOLE, "fast"),
    Speedup("fp8-512", "fp8, 512 px, whole card", FP8_512, "fast"),
    Speedup("fp8-512-replay", "fp8, 512 px, whole card, with replay", REPLAY, "fast"),
    Speedup("nvfp4-fast", "nvfp4 with `matmul=fast`, 8 GiB", Case("nvfp4", 8, matmul="fast"), "fast"),
    Speedup("mxfp8-fast", "mxfp8 with `matmul=fast`, whole card", Case("mxfp8", None, matmul="fast"), "fast"),
    Speedup("first-step", "Queueing to the first step, 8 GiB", replace(FP8, task="load"), "fast"),
    Speedup("strength", "A new LoRA strength to the first step", replace(FP8_LORA, task="strength"), "fast"),
    Speedup("prompt", "A whole prompt with new text, 8 GiB", replace(FP8, task="prompt")),
    *(Speedup(f"curve-{case.card}", f"fp8, {case.card} GiB", case) for case in CURVE if case != FP8),
    Speedup("wan-stock", "Wan 14B fp8, 832x480x33, 12 GiB", WAN),
)


def _lora_cost(base: Case, count: int) -> Measure:
    where = f"{base.card} GiB" if base.card else "whole card"
    title = f"Cost of {'one LoRA' if count == 1 else f'{count} LoRAs'}, {where}"
    cases = replace(base, loras=count), base
    return Measure(f"lora-cost-{count}-{base.card or 'whole'}", title, percent_slower, cases, "%")


def _native_cost(model: Model) -> Measure:
    cases = Case(model, None, kernels="native"), Case(model, None, kernels="kitchen")
    title = f"{model}: `kernels=native` slower than `kitchen` by"
    return Measure(f"native-{model}", title, percent_slower, cases, "%")


_BOUND = "over the larger of the resident step and the link's time"
_STREAMED = "Three times the model, nothing resident in either"
MEASURES = (
    *(
        Measure(f"bound-{case.card}", f"Step at {case.card} GiB {_BOUND}", over_bound, (case, FP8_WHOLE))
        for case in CURVE
    ),
    Measure("wan", "Wan 14B at 12 GiB slower than resident by", percent_slower, (WAN, WAN_WHOLE), "%"),
    *(_lora_cost(base, count) for base in (FP8, FP8_WHOLE) for count in (1, 4)),
    Measure("ram", "Growth of private RAM for a 12 GB model, 8 GiB", ram_growth, (FP8,), " GB"),
    Measure("triple-vram", "Three times the model: peak VRAM", peak_vram, (TRIPLE,), " GiB"),
    Measure("triple-time", "Three times the model: step time, 8 GiB", time_ratio, (TRIPLE, FP8)),
    Measure(
        "triple-bound",
        f"Three times the model: step {_BOUND}",
        partial(over_bound, scale=3),
        (TRIPLE, FP8_WHOLE),
    ),
    Measure("triple-streamed-time", f"{_STREAMED}: step time", time_ratio, ALL_STREAMED),
    Measure("triple-streamed-vram", f"{_STREAMED}: more VRAM", more_vram, ALL_STREAMED, " GiB"),
    _native_cost("fp8"),
    _native_cost("nvfp4"),
    _native_cost("int8"),
    Measure("polling", "Cost of the open panel", polling_cost, (replace(FP8, task="polling"),), "%"),
    same_bits("bits-fp8", "fp8 at 8 GiB against the whole card", FP8_WHOLE, FP8),
    same_bits("bits-curve", "fp8 at 4, 6 and 12 GiB", FP8_WHOLE, *(case for case in CURVE if case != FP8)),
    same_bits("bits-int8", "int8 ConvRot at 8 GiB", INT8_WHOLE, INT8),
    same_bits("bits-lora", "fp8 with a LoRA at 8 GiB", replace(FP8_WHOLE, loras=1), FP8_LORA),
    same_bits("bits-wan", "Wan at 12 GiB", WAN_WHOLE, WAN),
    same_bits("bits-replay", "replayed against eager", FP8_512, REPLAY),
)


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
