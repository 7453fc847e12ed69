"""Gives tensors back the dimensions that a converter dropped, folded or added.

ggml has four dimensions at most and does not record leading ones of size 1. A tensor that the model only
loads can take its shape from the model. Those that ComfyUI measures to detect the model cannot wait for that.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence

from ..errors import LayoutError
from ..packed import Entry, PackedWeight, Shape, as_floats

_SD1_CONTEXT = 768


def _leading_ones(rank: int) -> Callable[[Shape], Shape]:
    def pad(shape: Shape) -> Shape:
        sizes = tuple(itertools.dropwhile(lambda size: size == 1, shape))
        return (1,) * (rank - len(sizes)) + sizes

    return pad


def _kernel(*sizes: int) -> Callable[[Shape], Shape]:
    return lambda shape: (shape[0], math.prod(shape[1:]) // math.prod(sizes), *sizes)


def _frame_added(shape: Shape) -> Shape:
    return _kernel(1, 2, 2)(shape) if shape[2:] == (2, 2) else shape


# A key that marks a family of models, the keys that it has in a known shape, and that shape.
_KNOWN: tuple[tuple[str, str, Callable[[Shape], Shape]], ...] = (
    ("head.modulation", r"(.*\.)?modulation|img_emb\.emb_pos", _leading_ones(3)),
    ("head.modulation", r"(vace_)?patch_embedding\.weight", _kernel(1, 2, 2)),
    ("cap_embedder.1.weight", r"(x|cap|siglip)_pad_token", _leading_ones(2)),
    ("x_embedder.proj.weight", r"pos_embed", _leading_ones(3)),
    ("cond_seq_linear.weight", r"positional_encoding|register_tokens", _leading_ones(3)),
    ("txtfusion.projector.weight", r"txtfusion\.projector\.weight", _leading_ones(2)),
    ("txt_in.input_embedder.weight", r"img_in\.proj\.weight", _frame_added),
    ("vision_in.proj.0.weight", r"img_in\.proj\.weight", _kernel(1, 1, 1)),
)
_PROJECTION = re.compile(r"(.*\.\d+\.)proj_(?:in|out)\.weight")


def restore_shapes(entries: dict[str, Entry], from_ggml: bool) -> None:
    """Rules that hold for nearly every layer, and not for all, apply only to what has been through ggml."""
    for key, entry in entries.items():
        if from_ggml and key.endswith((".weight", ".bias")):
            _set(entries, key, _unfolded(entries, key, tuple(entry.shape)))
    for found in filter(None, map(_PROJECTION.fullmatch, entries)):
        context = entries.get(found[1] + "transformer_blocks.0.attn2.to_k.weight")
        if context is not None and len(context.shape) == 2:
            # SD 1's are 1 x 1 convolutions, and later UNets' are linear. stable-diffusion.cpp has one kind.
            kernel = (1, 1) if context.shape[1] == _SD1_CONTEXT else ()
            _set(entries, found.string, (*entries[found.string].shape[:2], *kernel))
    for sign, pattern, rule in _KNOWN:
        prefixes = [key.removesuffix(sign) for key in entries if key == sign or key.endswith("." + sign)]
        if prefixes:
            keys = re.compile(f"{re.escape(min(prefixes, key=len))}(?:{pattern})")
            for key in filter(keys.fullmatch, entries):
                if entries[key].shape:
                    _set(entries, key, rule(tuple(entries[key].shape)))


def regroups(stored: Sequence[int], wanted: Sequence[int]) -> bool:
    """Whether one shape is the other with neighbouring dimensions folded, and any of size 1 added or dropped.

    The values are then in the same order, which a transposed matrix's are not.
    """
    first, second = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (stored, wanted))
    return math.prod(stored) == math.prod(wanted) != 0 and (first <= second or second <= first)


def reshaped(entry: Entry, shape: Sequence[int]) -> Entry:
    """A view where the format allows one, and else the decoded values."""
    if not isinstance(entry, PackedWeight):
        return entry.reshape(shape)
    try:
        return entry.reshape(shape) if len(shape) > 1 else as_floats(entry).reshape(shape)
    except LayoutError:
        return as_floats(entry).reshape(shape)


def _set(entries: dict[str, Entry], key: str, shape: Shape) -> None:
    if shape != tuple(entries[key].shape) and regroups(entries[key].shape, shape):
        entries[key] = reshaped(entries[key], shape)


def _unfolded(entries: Mapping[str, Entry], key: str, shape: Shape) -> Shape:
    bias = entries.get(key.rpartition(".")[0] + ".bias")
    outputs = 0 if bias is None else math.prod(bias.shape)
    if len(shape) == 4 and shape[:2] == (1, 1) and outputs != 1:
        # Padded to ggml's four dimensions. Only a convolution of one channel starts so by right.
        return shape[3:] if shape[2] == 1 else shape[2:]
    if len(shape) in (1, 4) and 0 < outputs < shape[0] and outputs not in shape[1:2]:
        # The outputs were folded into the next dimension. A transposed convolution has them second.
        shape = (outputs, shape[0] // outputs, *shape[1:]) if shape[0] % outputs == 0 else shape
    return shape
