"""The figures of each family of models where the GPU is the limit: pictures on the slice, and video."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from .cases import Case, Model
from .figures import Measure, Speedup, activation_ratio, peak_vram, same_bits


class Family(NamedTuple):
    key: str
    title: str
    case: Case
    other_card: int | None = None  # on which the bits must be the same; it streams another share of the model


def _picture(model: Model, card: int, *, mma: bool = False) -> Case:
    return Case(model, card, "split", sliced=True, mma=mma)


def title_of(name: str, case: Case) -> str:
    place = "slice" if case.sliced else "all multiprocessors"
    return f"{name}, {case.card} GiB, {place}{', mma' if case.mma else ''}"


FLUX = Family("flux", "Flux.1 int8", _picture("int8", 8, mma=True))
PICTURES = (
    FLUX,
    Family("klein", "Flux.2 Klein 4B fp8", _picture("klein", 8), other_card=4),
    Family("z-image", "Z-Image int8", _picture("z_image", 8, mma=True), other_card=4),
    Family("krea2", "Krea 2 fp8", _picture("krea2", 8)),
    Family("qwen", "Qwen-Image fp8", _picture("qwen", 12)),
)
WAN = Family("wan", "Wan 14B fp8, 832x480x33", Case("wan", 12, "split"))
LTX = Family("ltx", "LTX-2.3 fp8, 1280x704x121", Case("ltx", 12, "split"))
H3 = Family("h3", "H3 int8, 864x480x124", Case("h3", 12, "split"))
VIDEOS = WAN, LTX, H3

H3_LONG = Case("h3", 8, "split", clip="long")
H3_LONG_6, H3_LONGEST = replace(H3_LONG, card=6), replace(H3_LONG, clip="longest")
LONG_CLIP = "H3 int8, 1344x768x124"
Q4_0 = _picture("q4_0", 12)
Z_IMAGE_BF16 = _picture("z_image_bf16", 12)


def _speedup(group: str, family: Family) -> Speedup:
    return Speedup(f"{group}-{family.key}", title_of(family.title, family.case), family.case)


def _with_other_kernels(family: Family) -> Speedup:
    return _speedup("other", family._replace(case=replace(family.case, mma=not family.case.mma)))


SPEEDUPS = (
    *(_speedup("slice", family) for family in PICTURES),
    *(_speedup("video", family) for family in VIDEOS),
    Speedup("long-h3", title_of(LONG_CLIP, H3_LONG), H3_LONG),
    *(_with_other_kernels(family) for family in (*PICTURES, H3)),
    Speedup("other-z-image-bf16", title_of("Z-Image bf16", Z_IMAGE_BF16), Z_IMAGE_BF16),
    Speedup("rival-gguf", title_of("Flux.1 Q4_0 against ComfyUI-GGUF", Q4_0), Q4_0, rival="gguf"),
    Speedup(
        "rival-gguf-fast",
        title_of("Flux.1 Q4_0 with `matmul=fast` against ComfyUI-GGUF", Q4_0),
        replace(Q4_0, matmul="fast"),
        rival="gguf",
    ),
)


def _activations(key: str, name: str, case: Case) -> Measure:
    title = f"Activations over stock's: {name}"
    return Measure(f"memory-{key}", title, activation_ratio, (case, case.on("stock")))


def _on_another_card(family: Family) -> Measure:
    other = replace(family.case, card=family.other_card)
    where = f"{other.card} GiB" if other.card else "the whole card"
    return same_bits(f"sizes-{family.key}", f"{family.title} on {where}", family.case, other)


MEASURES = (
    *(_activations(family.key, family.title, family.case) for family in (WAN, LTX)),
    _activations("h3", LONG_CLIP, H3_LONG),
    Measure("memory-h3-6", f"{LONG_CLIP} finishes on 6 GiB: peak VRAM", peak_vram, (H3_LONG_6,), " GiB"),
    Measure(
        "memory-h3-243",
        "H3 int8, 1344x768x243 finishes on 8 GiB: peak VRAM",
        peak_vram,
        (H3_LONGEST,),
        " GiB",
    ),
    # Flux.1 and Wan have such figures among those of paging.
    *(_on_another_card(family) for family in (*PICTURES[1:], LTX)),
    same_bits("sizes-h3", f"{LONG_CLIP} on 6 GiB", H3_LONG, H3_LONG_6),
)
