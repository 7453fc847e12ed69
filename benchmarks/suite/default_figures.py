"""The figures with defaults on both sides. In all others, the pack is given the host's attention."""

from __future__ import annotations

from dataclasses import replace

from .cases import Case
from .family_figures import (
    FLUX,
    H3_LONG,
    H3_LONGEST,
    LONG_CLIP,
    PICTURES,
    Q4_0,
    VIDEOS,
    Z_IMAGE_BF16,
    title_of,
)
from .figures import Measure, Speedup, activation_ratio, peak_vram, same_bits


def _at_defaults(case: Case, *, mma: bool = False) -> Case:
    return replace(case, attention="auto", mma=mma)


def _speedup(key: str, name: str, case: Case, *, mma: bool = False) -> Speedup:
    title = f"{name}, {case.card} GiB"
    return Speedup(f"default-{key}", title, _at_defaults(case, mma=mma), tuned="int8_attention")


_FAMILIES = (*PICTURES, *VIDEOS)
_LONG = _at_defaults(H3_LONG)
_LONG_6 = replace(_LONG, card=6)

#: With the kernels that GeForce cards get.
MMA = tuple(_speedup(f"mma-{family.key}", family.title, family.case, mma=True) for family in _FAMILIES)
#: With the kernels of the card that measures.
OWN = (
    *(_speedup(family.key, family.title, family.case) for family in _FAMILIES),
    _speedup("long-h3", LONG_CLIP, H3_LONG),
    _speedup("z-image-bf16", "Z-Image bf16", Z_IMAGE_BF16),
    Speedup("default-gguf", "Flux.1 Q4_0, 12 GiB, against ComfyUI-GGUF", _at_defaults(Q4_0), rival="gguf"),
)
SPEEDUPS = (*MMA, *OWN)
MEMORY = (
    Measure(
        "default-memory-h3",
        f"{LONG_CLIP}: activations over stock's",
        activation_ratio,
        (_LONG, _LONG.on("stock")),
    ),
    Measure("default-memory-h3-6", f"{LONG_CLIP} on 6 GiB: peak VRAM", peak_vram, (_LONG_6,), " GiB"),
    Measure(
        "default-memory-h3-243",
        "H3 int8, 1344x768x243 on 8 GiB: peak VRAM",
        peak_vram,
        (_at_defaults(H3_LONGEST),),
        " GiB",
    ),
)
MEASURES = (
    *MEMORY,
    same_bits("default-sizes-h3", f"defaults, {LONG_CLIP} on 6 GiB", _LONG, _LONG_6),
    *(
        same_bits(
            f"default-sizes-{key}",
            f"defaults, {title_of(FLUX.title, case)}, on 4 GiB",
            case,
            replace(case, card=4),
        )
        for key, case in (("flux", _at_defaults(FLUX.case)), ("flux-mma", _at_defaults(FLUX.case, mma=True)))
    ),
)
