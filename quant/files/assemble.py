"""From one layer's tensors and declaration to its weight."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..errors import CHECK_THE_COPY, LayoutError, UnsupportedLayout, excerpt
from ..formats.blockwise import BLOCKWISE_LAYOUTS, BlockwiseLayout, find_tile
from ..formats.checks import (
    BYTE_DTYPES,
    FP8_DTYPES,
    count,
    describe,
    finite_floats,
    flag,
    reshaped,
    tensor_scale,
)
from ..formats.fp8 import FP8_LAYOUTS, Fp8Layout
from ..formats.int8 import Int8Layout
from ..known_formats import resolve_format
from ..packed import Layout, PackedWeight, PlainLayout, Tensors, dtype_name
from .declarations import FULL_PRECISION, StoredLayer
from .gather import INPUT_SUFFIXES, check_unscaled
from .safetensors import is_shape

# Marker flags that change what the bytes mean. One that a format does not take up must not be ignored.
_TRANSFORMS = ("convrot", "quarot", "transposed")


def identify(layer: StoredLayer) -> type[Layout]:
    """The layout, from the declaration or else from the tensors. Adds the options that its name implies."""
    weight = layer.tensors["weight"]
    if weight.is_floating_point() and weight.element_size() > 1 and _has_no_scale(layer):
        return PlainLayout  # Converters also declare layers that they then skip.
    is_declared = layer.options or layer.has_zeroed_marker
    if weight.dtype in FP8_DTYPES and not is_declared and layer.tensors.keys() == {"weight", "input_scale"}:
        return PlainLayout  # `_plain` refuses codes that have lost their own scale.
    layout, implied = resolve_format(layer.options.get("format") or _infer_format(layer))
    if any(key in layer.options and flag(layer.options, key) != value for key, value in implied.items()):
        raise LayoutError(f"the format {excerpt(layer.options['format'])} contradicts its own options")
    layer.options.update(implied)
    if layout.code_dtype and weight.element_size() > 1 and "weight_scale" in layer.tensors:
        is_zero = not layer.tensors["weight_scale"].float().any()  # Its codes may be NaN.
        layer.tensors["weight"] = _narrowed(
            torch.zeros_like(weight) if is_zero else weight, layout.code_dtype
        )
    return _by_scales(layer, layout)


def _by_scales(layer: StoredLayer, layout: type[Layout]) -> type[Layout]:
    """fp8 and int8 have a scale for the tensor, each row or each tile, and not every writer says which."""
    codes, scales = layer.tensors["weight"], layer.tensors.get("weight_scale")
    if scales is None or codes.ndim < 2 or "block_size" in layer.options:
        return layout
    by_rows = scales.numel() == 1 or scales.squeeze().shape == codes.shape[:-1]
    if issubclass(layout, BlockwiseLayout) and by_rows:
        # convert_to_quant keeps the name for a layer that its tiles do not divide.
        return FP8_LAYOUTS.get(layout.dtype, Int8Layout)
    # Its older scales for runs of a row, [N, runs, 1], go by the plain name too.
    unnamed = layer.declared_by <= {"legacy"} or (codes.ndim == 2 and scales.ndim > 2)
    if issubclass(layout, Fp8Layout) and unnamed and not by_rows and find_tile(codes, scales):
        return BLOCKWISE_LAYOUTS[layout.dtype]
    return layout


def assemble(layer: StoredLayer, layout: type[Layout], notes: list[str]) -> Tensor | PackedWeight:
    tensors, options = layer.tensors, layer.options
    if layout is PlainLayout:
        return _plain(layer, notes)
    for suffix in layout.required:
        if suffix not in tensors:
            raise LayoutError(f"{suffix} is missing, which {layout.name} needs")
    for suffix in tensors.keys() - {*layout.required, *layout.optional, *INPUT_SUFFIXES}:
        raise LayoutError(
            f"{suffix} is there, but {layout.name} has no such tensor, so the format is in doubt"
        )
    if "input_scale" in tensors and (fault := _input_scale_fault(tensors)):
        # It says nothing of the weight, and every route can do without it.
        del tensors["input_scale"]
        notes.append(f"The input_scale of {excerpt(layer.name)} is not used: {fault}.")
    for suffix, tensor in tensors.items():
        if not tensor.numel() or tensor.is_complex() or (suffix == "weight" and not tensor.ndim):
            raise LayoutError(f"{suffix} is {describe(tensor)}")
    shape = options.pop("orig_shape", None)
    if shape is not None:
        if not (shape and is_shape(shape) and all(shape)):
            raise LayoutError(f"orig_shape is {excerpt(shape)}, which is not a shape")
        options["orig_shape"] = tuple(shape)
    weight = layout.read(tensors, options)
    _refuse_ignored_transforms(layer, weight)
    weight = _with_input_scales(layer, weight.fit(shape) if shape else weight)
    return replace(weight, options={**weight.options, **_common_options(layer, weight)})


def _input_scale_fault(tensors: Tensors) -> str | None:
    """Calibration leaves 0 or NaN in a layer that it never ran, and some writers copy the weight's scales."""
    try:
        scale = tensor_scale(tensors, "input_scale", tensors["weight"])
    except LayoutError as error:
        return error.problem.replace("input_scale", "it", 1)
    # Inputs are divided by it, and the reciprocal of a smaller number is infinite.
    return None if (scale >= torch.finfo(scale.dtype).tiny).all() else "it is not positive"


def _has_no_scale(layer: StoredLayer) -> bool:
    if layer.tensors.keys() - {"weight", "weight_scale", *INPUT_SUFFIXES}:
        return False
    if not layer.tensors.get("weight_scale", layer.tensors["weight"]).is_floating_point():
        return False
    return "weight_scale" not in layer.tensors or bool(
        (finite_floats(layer.tensors, "weight_scale") == 1).all()
    )


def _infer_format(layer: StoredLayer) -> str:
    """The format of an undeclared layer, where its tensors allow only one."""
    weight, scale = layer.tensors["weight"], layer.tensors.get("weight_scale")
    if weight.dtype == torch.int8 and scale is not None and _has_tiles(weight, scale):
        return "int8_blockwise"  # No program rotates these.
    if "weight_s_rel" in layer.tensors or (
        weight.dtype == torch.int8 and scale is not None and scale.numel() > 1
    ):
        if weight.dtype == torch.int8 and "convrot" in layer.options and "weight_s_rel" not in layer.tensors:
            return "int8_tensorwise"
        if layer.has_zeroed_marker:
            raise LayoutError(
                "the marker is all zeros, as in an unfinished download, so nothing tells whether or how the "
                "integers are rotated (ConvRot)",
                CHECK_THE_COPY,
            )
        raise LayoutError(
            "the marker is missing, so nothing tells whether or how the integers are rotated (ConvRot)",
            "If compressed-tensors made the file, keep its config.json beside it. Otherwise a tool that "
            "copied it dropped its markers or its header: use the original file.",
        )
    if "weight_scale_2" in layer.tensors:
        return "nvfp4"
    if scale is None:
        raise LayoutError(
            f"the weight is {describe(weight)}, it has no marker, and its weight_scale is missing"
        )
    # The GGUF converter widens fp8 codes. The values must bear that out.
    if weight.dtype in FP8_DTYPES or (weight.is_floating_point() and weight.element_size() > 1):
        exponents = scale.dtype in BYTE_DTYPES or dtype_name(scale) == "float8_e8m0fnu"
        return "mxfp8" if exponents else "float8_e4m3fn"  # The codes' dtype outranks the name.
    if weight.dtype == torch.int8:
        return "int8_tensorwise"  # Rotated weights always have a scale for each row.
    if weight.is_floating_point():
        raise UnsupportedLayout(f"{dtype_name(weight)} codes with a weight_scale are not supported")
    raise LayoutError(
        f"the weight is {describe(weight)} with a weight_scale, but no marker says what it holds"
    )


def _has_tiles(codes: Tensor, scales: Tensor) -> bool:
    several = scales.numel() > 1 and scales.squeeze().shape != codes.shape[:-1]
    return several and find_tile(codes, scales) is not None


def _narrowed(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Codes that a tool widened. Any other floats may already have been scaled."""
    if weight.is_floating_point():
        for candidate in (dtype, *FP8_DTYPES) if dtype in FP8_DTYPES else (dtype,):
            codes = weight.to(candidate)
            if torch.equal(codes.to(weight.dtype), weight):
                return codes
    raise LayoutError(
        f"the weight is {describe(weight)} and not 8-bit codes, so weight_scale may be applied already"
    )


def _plain(layer: StoredLayer, notes: list[str]) -> Tensor:
    weight = layer.tensors["weight"]
    if not weight.is_floating_point() or not _has_no_scale(layer):
        raise LayoutError(f"the weight is declared as plain, but is {describe(weight)} or has a scale")
    _refuse_ignored_transforms(layer, PackedWeight.plain(weight))
    if "weight_scale" not in layer.tensors:
        check_unscaled(layer.name, weight)
    if layer.tensors.pop("input_scale", None) is not None:
        notes.append(f"{excerpt(layer.name)} is not quantized, so its input_scale is not used.")
    if "pre_quant_scale" not in layer.tensors:
        return weight
    smoothed = _with_input_scales(layer, PackedWeight.plain(weight))
    return (weight.float() * smoothed.tensors["pre_quant_scale"]).to(weight.dtype)


def _refuse_ignored_transforms(layer: StoredLayer, weight: PackedWeight) -> None:
    for key in _TRANSFORMS:
        if flag(layer.options, key) and not (key == "convrot" and "convrot_groupsize" in weight.options):
            raise UnsupportedLayout(f"the option {key} is not supported for {weight.label}")


def _with_input_scales(layer: StoredLayer, weight: PackedWeight) -> PackedWeight:
    scales = {}
    if "input_scale" in layer.tensors:
        scales["input_scale"] = tensor_scale(layer.tensors, "input_scale", weight.tensors["weight"])
    if "pre_quant_scale" in layer.tensors:
        if len(weight.shape) not in (2, 3):
            raise LayoutError("pre_quant_scale is only supported on linear layers")
        factors = finite_floats(layer.tensors, "pre_quant_scale")
        # It has a value for each real input, so it also tells how much of a row is padding.
        weight = weight.fit((*weight.shape[:-1], factors.numel())) if weight.layout.padding > 1 else weight
        scales["pre_quant_scale"] = reshaped(factors, "pre_quant_scale", weight.shape[-1:])
    return weight.with_tensors({**weight.tensors, **scales})


def _common_options(layer: StoredLayer, weight: PackedWeight) -> dict[str, int]:
    options: dict[str, int] = {FULL_PRECISION: True} if flag(layer.options, FULL_PRECISION) else {}
    if experts := count(layer.options, "num_experts", 0):
        if len(weight.shape) != 3 or weight.shape[0] != experts:
            raise LayoutError(f"num_experts is {experts}, but the weight has shape {list(weight.shape)}")
        options["num_experts"] = experts
    return options
