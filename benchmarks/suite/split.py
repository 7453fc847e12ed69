"""Sorts a traced step's kernels into attention, matmul and the rest, by their names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

PARTS = ("attention", "matmul", "rest")

# The first that matches counts: attention's kernels have the names of matmul libraries in theirs.
_PATTERNS = {
    "link": r"^Memcpy (HtoD|DtoH)",
    # FlashAttention, torch's own and cuDNN's; then comfy-kitchen's and ours, with their quantizers.
    "attention": r"flash_|fmha|sdpa|_attn_kernel|\bquant_(q|k|v|qk)_|detect_k_anchor|^attention_",
    # cuBLAS, CUTLASS, comfy-kitchen's and ours; `project` is a LoRA's down-projection.
    "matmul": r"gemm|gemv|nvjet|xmma|cutlass|cublas|matmul|scaled_mm|^project$|^convolve"
    r"|^aten::(mm|addmm|_int_mm)$",
}


def part_of(name: str) -> str:
    """One of PARTS, or "link" for a copy to or from RAM, which runs beside the kernels."""
    return next((part for part, pattern in _PATTERNS.items() if re.search(pattern, name, re.I)), "rest")


def split(kernels: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """The seconds of each of PARTS, and of "link"."""
    seconds = dict.fromkeys((*PARTS, "link"), 0.0)
    for kernel in kernels:
        seconds[part_of(kernel["name"])] += kernel["seconds"]
    return seconds
