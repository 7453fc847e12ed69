"""What all probe nodes share."""

from __future__ import annotations

from typing import Any

Input = tuple[str, dict[str, Any]]
ANY: Input = ("*", {})
NONCE: Input = ("STRING", {})
COUNT: Input = ("INT", {"min": 0, "max": 2**31})
MODEL: Input = ("MODEL", {})


class Probe:
    CATEGORY = "probe"
    FUNCTION = "run"
    RETURN_TYPES: tuple[str, ...] = ()
    INPUTS: dict[str, Input]

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": cls.INPUTS}
