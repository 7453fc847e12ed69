"""Takes the place of tensors that a file leaves out. That is an error only if the model reads them."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .... import quant
from ....runtime import LazyWeight
from .completeness import is_paged_layer, name_in_file
from .refusals import INCOMPLETE

# A language model or a CLIP runs these after the hidden state that most image models take from it.
_TAIL = re.compile(r"\.(model\.(layers\.\d+|norm)|text_model\.(encoder\.layers\.\d+|final_layer_norm))\.")
_CLIP_LAYER = re.compile(r"\.text_model\.encoder\.layers\.")
# The encoders of SD 1 and SD 2. They pass on the last layer's pooled output, which neither model reads.
_POOLED_IN_VAIN = ("clip_l", "clip_h")
_VISION = re.compile(r"\.(visual|vision_model|multi_modal_projector)\.")
_NEEDS_TOWER = (
    "Pictures need the vision tower. For a GGUF encoder, give its mmproj file as the loader's second file."
)
_NEEDS_LAYER = (
    "This CLIP was saved without its last layers. Use a whole one, or for SD 1 stop before them with "
    "CLIP Set Last Layer."
)


class Placeholders:
    """The model keeps this, so it keeps no module: a cycle would hold the pages until the collector runs."""

    def __init__(self, model: nn.Module, missing: Iterable[str], name: str) -> None:
        self._name, self._has_tail = name, False
        #: While a prompt is encoded, the tensors of the tail that it has read.
        self._tail_reads: list[str] | None = None
        for key in missing:
            path, _, leaf = key.rpartition(".")
            self._place(model.get_submodule(path), leaf, key)
            self._has_tail |= bool(_TAIL.search(key))

    def watch_tail(self, encoder: Any) -> None:
        """Lets a prompt through an absent tail, as NaN, and raises only if that reaches the conditioning."""
        stacks = [path for path, _ in encoder.named_modules() if path.endswith(".model.layers")]
        # With a second language model, the host draws tokens while it encodes, and those would hide a NaN.
        if not self._has_tail or len(stacks) > 1:
            return
        encode = encoder.encode_token_weights
        pools_in_vain = getattr(encoder, "clip", None) in _POOLED_IN_VAIN

        @functools.wraps(encode)
        def checked(*args: Any, **kwargs: Any) -> Any:
            reads = self._tail_reads = list[str]()
            try:
                result = encode(*args, **kwargs)
            finally:
                self._tail_reads = None
            if reads and pools_in_vain:
                result = (result[0], torch.zeros_like(result[1]), *result[2:])
            if reads and any(isinstance(leaf, Tensor) and leaf.isnan().any() for leaf in tree_leaves(result)):
                raise self._refusal(reads[0])
            return result

        encoder.encode_token_weights = checked

    def _place(self, module: Any, leaf: str, key: str) -> None:
        read = functools.partial(self._read, key)
        if is_paged_layer(module):
            if leaf == "weight":
                module.stand_in(read)
            return
        own = getattr(module, leaf)
        # As a plain attribute, it is not moved, cast or saved with the rest.
        if module._buffers.pop(leaf, None) is None:
            module._parameters[leaf] = None
        vars(module)[leaf] = LazyWeight(own.shape, own.dtype, own.device, functools.partial(read, own.shape))
        if leaf == "weight" and hasattr(module, "normalize"):
            # Our norms take a missing parameter for one that needs no cast to the input's type and device.
            module.normalize = lambda x: x * read(x.shape[-1:], x.device, x.dtype)

    def _read(self, key: str, shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Tensor:
        if key.endswith("text_projection.weight"):  # always computed, and unused where files lack it
            return torch.zeros(shape, device=device, dtype=dtype)
        if self._tail_reads is None or not _TAIL.search(key):
            raise self._refusal(key)
        self._tail_reads.append(key)
        return torch.full(shape, torch.nan, device=device, dtype=dtype)

    def _refusal(self, key: str) -> quant.CheckpointError:
        layer, _, leaf = name_in_file(key).rpartition(".")
        fix = _NEEDS_TOWER if _VISION.search(key) else _NEEDS_LAYER if _CLIP_LAYER.search(key) else INCOMPLETE
        problem = f"this workflow needs its {leaf}, but the file lacks it"
        return quant.CheckpointError(self._name, problem, fix, layer or None)
