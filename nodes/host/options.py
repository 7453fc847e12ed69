"""Settings that pass between the nodes and the host's objects. Imports nothing of the host."""

from __future__ import annotations

from dataclasses import dataclass

#: Keys of a patcher's attachments, which its clones inherit.
LIMITS = "paged_quant_limits"
REPLAY = "paged_quant_replay"


@dataclass(frozen=True)
class LoadOptions:
    matmul: str = "auto"
    kernels: str = "auto"
    quantize: str = "none"
