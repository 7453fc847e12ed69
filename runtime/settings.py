"""What the environment sets, read once."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

from .. import aimdo


@dataclass(frozen=True)
class Settings:
    page_size: int
    verify: bool
    fuse: bool


@functools.cache
def settings() -> Settings:
    page_size = os.environ.get("PAGED_QUANT_PAGE_SIZE") or str(aimdo.PAGE_SIZE)
    if not page_size.isdecimal() or not int(page_size):
        raise ValueError(f"PAGED_QUANT_PAGE_SIZE is {page_size!r}. Give a number of bytes, or unset it.")
    verify = os.environ.get("PAGED_QUANT_VERIFY", "0") not in ("", "0")
    return Settings(int(page_size), verify, os.environ.get("PAGED_QUANT_FUSE") != "0")
