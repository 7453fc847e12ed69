"""Runs a stock H3 on comfy-kitchen's sparse kernel, with the defaults of a later ComfyUI's node for it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import comfy_kitchen
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from .probe import MODEL, Probe

_BLOCK, _CHUNK = 64, 4096


class _Kernel:
    def __init__(self) -> None:
        self._tokens, self._settings = 0, dict[str, Any]()
        #: Each layer's mean of k and scale of v. The chunked kernel takes those of the step before.
        self._earlier: dict[Any, list[Tensor]] = {}

    def around_step(self, executor: Any, *args: Any, **keywords: Any) -> Any:
        (audio, _, _), (video, self._tokens, _) = keywords["minimax_payload"]["layout"].segments[-2:]
        prefix = -(-video // _BLOCK)
        sinks = {"sink_blocks": [0, prefix], "sink_q": [audio // _BLOCK, prefix]}
        self._settings = {"tau": 1.3, "token_aug": 256, **sinks}
        return executor(*args, **keywords)

    def whole(self, usual: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **keywords: Any) -> Any:
        if q.shape[2] != self._tokens:  # the text's refiner
            return usual(q, k, v, *args, **keywords)
        by_tokens = (each.transpose(1, 2) for each in (q, k, v))
        return comfy_kitchen.sol_attn(*by_tokens, **self._settings).flatten(2)

    def chunked(self, layer: Any, x: Tensor, rope_freqs: Tensor, **_: Any) -> Any:
        def projections() -> Iterator[Tensor]:
            return map(layer.qkv_proj, x.split(_CHUNK))

        norms = layer.q_norm, layer.k_norm
        gains = tuple(comfy.model_management.cast_to(norm.weight, device=x.device) for norm in norms)
        result, *self._earlier[layer] = comfy_kitchen.sol_attn_chunked(
            *(projections, len(x), layer.heads, rope_freqs, gains, *self._earlier.get(layer, ())),
            rope_eps=layer.q_norm.eps,
            **self._settings,
        )
        return layer.out_proj(result.view(len(x), -1))


class ProbeKitchenSparse(Probe):
    """Every step is sparse. With `chunked`, q, k and v are never whole, as under that node."""

    INPUTS = {"model": MODEL, "chunked": ("BOOLEAN", {})}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, chunked: bool) -> tuple[Any]:
        clone, kernel = model.clone(), _Kernel()
        clone.add_wrapper(WrappersMP.APPLY_MODEL, kernel.around_step)
        if chunked:
            for number, block in enumerate(model.get_model_object("diffusion_model").blocks):
                forward = functools.partial(kernel.chunked, block.attn)
                clone.add_object_patch(f"diffusion_model.blocks.{number}.attn.forward", forward)
        else:
            clone.model_options["transformer_options"]["optimized_attention_override"] = kernel.whole
        return (clone,)
