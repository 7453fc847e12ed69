"""A model's share of the card, as the user set it."""

from __future__ import annotations

import math
from dataclasses import dataclass

GIB = 1 << 30
TIERS = {"normal": 0, "high": 1, "low": -1}


@dataclass(frozen=True)
class Limits:
    #: The most that the pages may hold; None follows the free memory.
    cap_bytes: int | None = None
    #: Resident bytes that other models cannot take.
    floor_bytes: int = 0
    priority: str = "normal"

    def __post_init__(self) -> None:
        if self.priority not in TIERS:
            raise ValueError(f"priority is {self.priority!r}. Choose one of: {', '.join(TIERS)}.")
        if self.floor_bytes < 0 or (self.cap_bytes or 0) < 0:
            raise ValueError("A cap or a floor cannot be negative.")

    @classmethod
    def from_gib(cls, watermark_gb: float, keep_gb: float, priority: str) -> Limits:
        """A negative watermark is automatic. A floor above the cap is cut to it."""
        if not (math.isfinite(watermark_gb) and math.isfinite(keep_gb)):
            raise ValueError("watermark_gb and keep_gb must be finite. Use -1 for an automatic watermark.")
        if watermark_gb < 0:
            return cls(None, int(keep_gb * GIB), priority)
        return cls(int(watermark_gb * GIB), int(min(keep_gb, watermark_gb) * GIB), priority)
