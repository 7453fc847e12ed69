"""The two things about nvfp4 and mxfp8 that no marker records: nibble order and the order of block scales.

ComfyUI puts even columns in the high nibble and tiles its scales. NVIDIA ModelOpt puts them in the low
nibble and tiles only on request. One program writes a whole file, so what one layer shows holds for all.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..errors import CheckpointError, UnsupportedFile
from ..formats import mxfp8, nvfp4
from ..nibbles import swap_nibbles
from ..packed import Layout
from ..swizzle import swizzle, swizzled_shape, unswizzle
from .declarations import StoredLayer
from .makers import CONFIG_KEY, sidecar_mentions
from .mapped import MappedFile

_BLOCK_BYTES: dict[type[Layout], int] = {nvfp4.Nvfp4Layout: nvfp4.BLOCK // 2, mxfp8.Mxfp8Layout: mxfp8.BLOCK}
_SIDECARS = ("hf_quant_config.json", "config.json")
_FROM_THE_ORIGINAL = (
    "Convert the unquantized model with `paged-quant convert`, or use a file made for ComfyUI."
)

# The scales' own structure settles their order only at this many standard deviations from chance.
_DECISIVE = 12.0
_SAMPLED_LAYERS = 16
_SAMPLED_ROWS = 1024


class Origin(enum.Enum):
    """What shows that ModelOpt wrote the file."""

    NONE = enum.auto()
    HEADER = enum.auto()
    SIDECAR = enum.auto()


def modelopt_origin(file: MappedFile, metadata: Mapping[str, str], layers: Sequence[StoredLayer]) -> Origin:
    config = metadata.get(CONFIG_KEY, "").lower()
    if "modelopt" in config or "quant_algo" in config:
        return Origin.HEADER
    # ModelOpt names a format after its algorithm, a name that ComfyUI would not load.
    if any("awq" in layer.options.get("format", "").lower() for layer in layers):
        return Origin.HEADER
    if layers and not any(map(_sources, layers)):
        for name in _SIDECARS:
            if sidecar_mentions(file, name, b'"modelopt"'):
                return Origin.SIDECAR
    return Origin.NONE


def restore_comfy_order(
    file: MappedFile, identified: Sequence[tuple[StoredLayer, type[Layout]]], origin: Origin, notes: list[str]
) -> None:
    """Rewrites the layers' tensors, in RAM, where the file has another order. Raises where it is in doubt."""
    for layout, block_bytes in _BLOCK_BYTES.items():
        layers = [layer for layer, own in identified if own is layout and _is_well_formed(layer)]
        if not layers:
            continue
        orders = {_row_order_by_shape(layer, block_bytes) for layer in layers} - {None}
        low_first = layout is nvfp4.Nvfp4Layout and _is_low_nibble_first(file, layers, origin, True in orders)
        if len(orders) == 1:
            row_order = orders.pop()
        elif not orders and origin is Origin.SIDECAR:
            row_order = True  # When ModelOpt tiles, it also moves its configuration into the header.
        elif not orders and origin is Origin.NONE and any(map(_sources, layers)):
            row_order = False
        else:
            row_order = (
                None if orders else row_order_by_content([layer.tensors["weight_scale"] for layer in layers])
            )
            if row_order is None:
                problem = f"nothing tells whether the {layout.name} block scales are swizzled or in row order"
                raise UnsupportedFile(file.path, problem, _FROM_THE_ORIGINAL, layers[0].name)
            order = "in row order" if row_order else "swizzled"
            notes.append(
                f"The file does not record the order of its block scales. Their values show them {order}."
            )
        for layer in layers:
            if row_order and layer.tensors["weight_scale"].shape == _untiled_shape(layer, block_bytes):
                layer.tensors["weight_scale"] = swizzle(layer.tensors["weight_scale"])
            elif row_order:
                problem = "weight_scale does not have one value for each block"
                raise CheckpointError(file.path, problem, _FROM_THE_ORIGINAL, layer.name)
            if low_first:
                stored = layer.tensors["weight"]
                layer.tensors["weight"] = swap_nibbles(stored)
                file.release(stored)


def row_order_by_content(scales: Sequence[Tensor]) -> bool | None:
    """Whether scales that could be in either order are in row order; None unless they show it beyond doubt.

    In trained weights some rows and some columns are larger than others. Read in the right order, the
    scales are therefore closer to a row term plus a column term than read in the wrong one.
    """
    verdicts = set()
    for stored in scales[:: -(-len(scales) // _SAMPLED_LAYERS)]:
        if stored.ndim < 2 or not stored.numel() or stored.shape[-2:] != swizzled_shape(*stored.shape[-2:]):
            continue
        # A float's bytes are close to its logarithm.
        sample = stored.view(torch.uint8).flatten(0, -2)[:_SAMPLED_ROWS]
        as_rows, as_tiles = _residual(sample), _residual(unswizzle(sample, *sample.shape))
        chance = 2 * math.sqrt(sum(sample.shape)) * max(as_rows, as_tiles) / sample.numel()
        if abs(as_rows - as_tiles) > _DECISIVE * chance:
            verdicts.add(as_rows < as_tiles)
    return verdicts.pop() if len(verdicts) == 1 else None


def _sources(layer: StoredLayer) -> set[str]:
    """A marker of zeros names no format, but still shows that the file was written for ComfyUI."""
    return layer.declared_by | ({"markers"} if layer.has_zeroed_marker else set())


def _residual(matrix: Tensor) -> float:
    centred = matrix.double() - matrix.double().mean(dim=1, keepdim=True)
    return float((centred - centred.mean(dim=0)).square().sum())


def _is_well_formed(layer: StoredLayer) -> bool:
    """The layout's own checks give the better message for a layer that is not."""
    weight, scale = layer.tensors["weight"], layer.tensors.get("weight_scale")
    return scale is not None and weight.ndim in (2, 3) and weight.element_size() == scale.element_size() == 1


def _untiled_shape(layer: StoredLayer, block_bytes: int) -> tuple[int, ...]:
    *rows, row_bytes = layer.tensors["weight"].shape
    return (*rows, row_bytes // block_bytes)


def _row_order_by_shape(layer: StoredLayer, block_bytes: int) -> bool | None:
    """Tiled scales are padded, so the shape tells the order unless no padding is needed."""
    untiled = _untiled_shape(layer, block_bytes)
    tiled = (*untiled[:-2], *swizzled_shape(*untiled[-2:]))
    scales = layer.tensors["weight_scale"]
    if untiled == tiled or (scales.shape != untiled and scales.numel() != math.prod(tiled)):
        return None
    return scales.shape == untiled


def _is_low_nibble_first(
    file: MappedFile, layers: Sequence[StoredLayer], origin: Origin, untiled: bool
) -> bool:
    sources = set().union(*map(_sources, layers))
    if origin is not Origin.NONE and "markers" not in sources:
        return True
    if origin is Origin.NONE and sources and not untiled:
        return False
    fix = _FROM_THE_ORIGINAL
    if origin is not Origin.NONE:
        cause = "the file has signs of NVIDIA ModelOpt and also ComfyUI's markers"
        fix = f"If the stock loader gives good pictures with it, remove {CONFIG_KEY} from its header."
    elif sources:
        cause = "its scales are not swizzled, so it was not written for ComfyUI"
    else:
        cause = "no marker or header says which program wrote it"
        fix = (
            f"If it is a ModelOpt export, keep its {_SIDECARS[0]} or {_SIDECARS[1]} beside it. Otherwise "
            "use another release: the stock loader cannot read this one either."
        )
    raise UnsupportedFile(file.path, f"the nibble order of nvfp4 is in doubt: {cause}", fix, layers[0].name)
