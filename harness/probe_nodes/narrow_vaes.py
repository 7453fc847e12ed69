"""Lets a file's header give the sizes of Wan 2.2's and H3's VAEs, which the host fixes at gigabytes.

The host's own detection and classes still build them. Any other file is built as ever.
"""

from __future__ import annotations

import contextlib
import functools
import json
from typing import Any
from unittest import mock

import comfy.sd

_build = comfy.sd.VAE.__init__


def _resized(module: Any, name: str, sizes: dict[str, int]) -> Any:
    cls = getattr(module, name)
    return mock.patch.object(module, name, lambda **given: cls(**given | sizes))


@functools.wraps(_build)
def _build_narrow(vae: Any, *args: Any, **kwargs: Any) -> None:
    metadata = kwargs.get("metadata") or {}
    with contextlib.ExitStack() as stack:
        if sizes := json.loads(metadata.get("narrow_wan22", "{}")):
            stack.enter_context(_resized(comfy.ldm.wan.vae2_2, "WanVAE", sizes))
        if sizes := json.loads(metadata.get("narrow_h3", "{}")):
            stack.enter_context(_resized(comfy.ldm.minimax.vae, "ViT3DDecoder", sizes.pop("decoder")))
            stack.enter_context(_resized(comfy.ldm.minimax.vae, "MiniMaxH3VideoVAE", sizes))
        _build(vae, *args, **kwargs)


comfy.sd.VAE.__init__ = _build_narrow
