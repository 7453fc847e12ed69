"""The figures with defaults on both sides. In all others, the pack is given the host's attention."""

from __future__ import annotations

from dataclasses import replace

from .cases import Case, Side
from .family_figures import (
    FLUX,
    H3,
    H3_LONG,
    H3_LONGEST,
    LONG_CLIP,
    LTX,
    PICTURES,
    Q4_0,
    WAN,
    Z_IMAGE_BF16,
    title_of,
)
from .figures import Limit, Speedup, activation_ratio, peak_vram, same_bits
from .paging_figures import UNSLICED


def _at_defaults(case: Case) -> Case:
    return replace(case, attention="auto")


def _speedup(key: str, name: str, case: Case, target: float | None = None, rival: Side = "stock") -> Speedup:
    return Speedup(f"default-{key}", f"Defaults: {title_of(name, case)}", _at_defaults(case), target, rival)


def _against_both(key: str, name: str, case: Case, stock: float, int8: float) -> tuple[Speedup, Speedup]:
    return _speedup(key, name, case, stock), _speedup(f"rival-{key}", name, case, int8, "int8_attention")


_FLUX, _LONG = replace(FLUX.case, mma=False), _at_defaults(H3_LONG)
_LONG_6 = replace(_LONG, card=6)

SPEEDUPS = (
    *_against_both(H3.key, H3.title, H3.case, 1.9, 1.7),
    *_against_both(WAN.key, WAN.title, WAN.case, 1.6, 1.4),
    *_against_both(FLUX.key, FLUX.title, _FLUX, 2.0, 1.9),
    *_against_both("flux-mma", FLUX.title, FLUX.case, 1.45, 1.4),
    _speedup("gguf", "Flux.1 Q4_0", Q4_0, 2.8, "gguf"),
    *(_speedup(family.key, family.title, family.case) for family in (*PICTURES[1:], LTX)),
    _speedup("z-image-bf16", "Z-Image bf16", Z_IMAGE_BF16),
    _speedup("h3-mma", H3.title, replace(H3.case, mma=True)),
    _speedup("long-h3", LONG_CLIP, H3_LONG),
)
_BY_KEY = {figure.key.removeprefix("default-"): figure for figure in SPEEDUPS}
#: The README's rows.
HEADLINES = {
    "Z-Image int8, 1024 px, 8 GiB, mma": _BY_KEY["z-image"],
    "Flux.1 int8, 1024 px, 8 GiB, mma": _BY_KEY["flux-mma"],
    "Flux.1 Q4_0, 1024 px, 12 GiB, against ComfyUI-GGUF": _BY_KEY["gguf"],
    "Krea 2 fp8, 1024 px, 8 GiB": _BY_KEY["krea2"],
    "Qwen-Image fp8, 1024 px, 12 GiB": _BY_KEY["qwen"],
    "MiniMax H3 int8, 864x480x124, 12 GiB": _BY_KEY["h3"],
    "Wan 14B fp8, 832x480x33, 12 GiB": _BY_KEY["wan"],
    "Flux.1 fp8, 1024 px, 8 GiB, all of the H100, ComfyUI's attention": UNSLICED,
}
LIMITS = (
    Limit(
        "default-memory-h3",
        f"Defaults: activations over stock's: {LONG_CLIP}",
        activation_ratio,
        (_LONG, _LONG.on("stock")),
        0.7,
    ),
    Limit(
        "default-memory-h3-6",
        f"Defaults: {LONG_CLIP} finishes on 6 GiB: peak VRAM",
        peak_vram,
        (_LONG_6,),
        6,
        " GiB",
    ),
    Limit(
        "default-memory-h3-243",
        "Defaults: H3 int8, 1344x768x243 finishes on 8 GiB: peak VRAM",
        peak_vram,
        (_at_defaults(H3_LONGEST),),
        8,
        " GiB",
    ),
    same_bits("default-sizes-h3", f"defaults, {LONG_CLIP} on 6 GiB", _LONG, _LONG_6),
    *(
        same_bits(
            f"default-sizes-{key}",
            f"defaults, {title_of(FLUX.title, case)}, on 4 GiB",
            _at_defaults(case),
            replace(_at_defaults(case), card=4),
        )
        for key, case in (("flux", _FLUX), ("flux-mma", FLUX.case))
    ),
)
