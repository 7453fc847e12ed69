"""Settings that pass between the nodes and the host's objects. Imports nothing of the host."""

from __future__ import annotations

from dataclasses import dataclass

#: Keys of a patcher's attachments, which its clones inherit.
LIMITS = "paged_quant_limits"
REPLAY = "paged_quant_replay"

ATTENTION_MODES = ("auto", "exact", "int8", "host", "sparse")


@dataclass(frozen=True)
class LoadOptions:
    matmul: str = "auto"
    kernels: str = "auto"
    quantize: str = "none"
    attention: str = "auto"
    #: The model is built and checked against its files, but not paged. It cannot run.
    only_check: bool = False

    def __post_init__(self) -> None:
        """The host checks a widget's value, but not one that comes through a link."""
        if self.attention not in ATTENTION_MODES:
            raise ValueError(f"attention is {self.attention!r}. Choose one of: {', '.join(ATTENTION_MODES)}.")
