"""Gathers a file's loose tensors into quantized layers, so that no scale is left behind."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from ..errors import USE_ANOTHER, LayoutError, UnsupportedFile, UnsupportedLayout, excerpt
from ..formats.checks import FP8_DTYPES, describe
from ..known_formats import QUANT_ALGOS
from ..packed import MARKER, Entry, PackedWeight, as_floats
from ..selection import is_lookup_table
from .declarations import (
    LEGACY_MARKER,
    StoredLayer,
    blaming,
    header_declarations,
    legacy_declaration,
    match_layers,
    parse_marker,
)
from .makers import refuse_other_makers
from .mapped import MappedFile

INPUT_SUFFIXES = ("input_scale", "pre_quant_scale")

_OTHER_SPELLINGS = {
    "scale_weight": "weight_scale",
    "weight_scale_inv": "weight_scale",  # The inverse of what the weight was multiplied by to quantize it.
    "scale_input": "input_scale",
    "activation_scale": "input_scale",
    "input_quantizer._pre_quant_scale": "pre_quant_scale",
}
# Calibration for steps that never run here: quantizing the attention cache or a layer's output, asymmetric
# inputs, and convert_to_quant's second, coarser scale for mxfp8.
_UNUSED = re.compile(
    r"(?:^|\.)(?:[qkv]_scale|output_(?:scale|zero_point)|input_zero_point|weight_scalar|\w+_quantizer\._amax)$"
)
_LOOKS_LIKE_A_SCALE = re.compile(r"(?<!dora_)scale|zero|^SCB$")

# Scaled codes fill a range of 448 or more. The mean size of a trained layer's weights is far below this.
_TYPICAL_CODE = 8.0
_SAMPLE = 2048


def gather_layers(
    file: MappedFile, tensors: dict[str, Entry], metadata: Mapping[str, str], notes: list[str]
) -> list[StoredLayer]:
    """Takes markers and scales out of `tensors`. Each layer's weight stays there, to keep its place."""
    refuse_other_makers(file, tensors)
    legacy = {
        key.removesuffix(LEGACY_MARKER): _loose(tensors.pop(key))
        for key in list(tensors)
        if key.rpartition(".")[2] == LEGACY_MARKER
    }
    layers = _group_by_layer(file, tensors)
    _apply_header(file, layers, tensors, metadata, notes)
    # Where a program has widened fp8 codes, any float weight may be codes that have lost their scale.
    widened = bool(legacy) and not any(
        isinstance(entry, Tensor) and entry.dtype in FP8_DTYPES and entry.ndim > 1
        for entry in tensors.values()
    )
    for layer in list(layers.values()):
        weight = tensors.get(layer.name + ".weight")
        with blaming(file, layer.name):
            if weight is None:
                there = next(iter(layer.tensors), "marker")
                raise LayoutError(f"the weight is missing, though its {there} is there")
            if isinstance(weight, PackedWeight):
                _check_blocks(layers.pop(layer.name), weight)
                continue
        layer.tensors["weight"] = weight
        if "weight_scale" in layer.tensors and weight.dtype != torch.int8:
            widened |= weight.element_size() > 1 and bool((layer.tensors["weight_scale"].float() != 1).any())
            marker = _legacy_marker(layer.name, legacy)
            if marker is not None and not layer.declared_by:
                layer.declare("legacy", legacy_declaration(marker))
    _take_leftovers(file, tensors, notes)
    _check_undeclared(file, tensors, layers, widened)
    return list(layers.values())


def check_unscaled(name: str, weight: Entry) -> None:
    """Raises if a weight that has no scale looks as if it had lost one."""
    if len(weight.shape) < 2 or 0 in weight.shape:
        return
    if isinstance(weight, PackedWeight):
        weight = as_floats(weight.take_rows(torch.tensor([0])) or weight)
    if not weight.is_floating_point():
        raise LayoutError(f"the weight is {describe(weight)}, it has no marker, and its scale is missing")
    if not is_lookup_table(name) and weight.flatten()[:_SAMPLE].float().abs().mean() > _TYPICAL_CODE:
        raise LayoutError("the weight's values are as large as scaled codes, but its weight_scale is missing")


def _loose(entry: Entry) -> Tensor:
    return as_floats(entry) if isinstance(entry, PackedWeight) else entry


def _legacy_marker(name: str, markers: Mapping[str, Tensor]) -> Tensor | None:
    """The one under the longest prefix of the layer's name."""
    prefixes = (name[: dot + 1] for dot in range(len(name), -2, -1) if dot < 0 or name[dot : dot + 1] == ".")
    return next((markers[prefix] for prefix in prefixes if prefix in markers), None) if markers else None


def _check_blocks(layer: StoredLayer, weight: PackedWeight) -> None:
    """GGUF's blocks have their scales inside. Any beside them come from an earlier quantizer."""
    for suffix, tensor in layer.tensors.items():
        if suffix != "input_scale" and not (suffix == "weight_scale" and bool((tensor.float() == 1).all())):
            raise UnsupportedLayout(
                f"{suffix} lies beside {weight.label} blocks, so the GGUF was made from a quantized file",
                "Use a GGUF made from the unquantized model, or the scaled safetensors file itself.",
            )
    check_unscaled(layer.name, weight)


def _group_by_layer(file: MappedFile, tensors: dict[str, Entry]) -> dict[str, StoredLayer]:
    suffixes = {suffix for layout in QUANT_ALGOS.values() for suffix in (*layout.required, *layout.optional)}
    suffixes = (suffixes - {"weight"}) | {MARKER, *INPUT_SUFFIXES, *_OTHER_SPELLINGS}
    pattern = re.compile(rf"\.({'|'.join(map(re.escape, suffixes))})$")
    layers: dict[str, StoredLayer] = {}
    for found in filter(None, map(pattern.search, list(tensors))):
        name, spelling = found.string[: found.start()], found[1]
        if spelling in ("input_scale", "activation_scale") and name + ".weight" not in tensors:
            continue  # Some models have a parameter of that name.
        layer, tensor = layers.setdefault(name, StoredLayer(name)), _loose(tensors.pop(found.string))
        suffix = _OTHER_SPELLINGS.get(spelling, spelling)
        with blaming(file, name):
            if suffix == MARKER:
                layer.declare("markers", parse_marker(tensor))
                layer.has_zeroed_marker = bool(tensor.numel()) and not tensor.view(-1).view(torch.uint8).any()
            elif spelling == "scale_input" and tensor.numel() and bool((tensor.float() == 1).all()):
                continue  # Legacy writers put 1 for "none".
            elif not _same_values(layer.tensors.setdefault(suffix, tensor), tensor):
                raise LayoutError(f"{_names_of(suffix)} name one tensor, but their values differ")
    return layers


def _names_of(suffix: str) -> str:
    return ", ".join([suffix, *(other for other, own in _OTHER_SPELLINGS.items() if own == suffix)])


def _same_values(first: Tensor, second: Tensor) -> bool:
    return first is second or torch.equal(first.flatten().float(), second.flatten().float())


def _apply_header(
    file: MappedFile,
    layers: dict[str, StoredLayer],
    tensors: Mapping[str, Entry],
    metadata: Mapping[str, str],
    notes: list[str],
) -> None:
    with blaming(file, None):
        declared = header_declarations(metadata)
    if not declared:
        return
    matches = match_layers(
        declared, (key.removesuffix(".weight") for key in tensors if key.endswith(".weight"))
    )
    for declared_name, name in matches.items():
        with blaming(file, name):
            layers.setdefault(name, StoredLayer(name)).declare("header", declared[declared_name])
    if absent := [name for name in declared if name not in matches]:
        notes.append(
            f"The header declares {len(absent)} layers that the file lacks, such as {excerpt(absent[0])}."
        )


def _take_leftovers(file: MappedFile, tensors: dict[str, Entry], notes: list[str]) -> None:
    """Whatever sits beside a weight and is named like a scale must not be passed on as a parameter."""
    matrices = {key: entry for key, entry in tensors.items() if len(entry.shape) > 1}
    unused = []
    for key, entry in tensors.items():
        splits = [key.rsplit(".", depth) for depth in (1, 2)]
        name = next(
            (parts[0] for parts in splits if len(parts) > 1 and parts[0] + ".weight" in matrices), None
        )
        suffix = key[len(name) + 1 :] if name else ""
        base = matrices.get(key.removesuffix("_inv").removesuffix("_scale")) if "_scale" in key else None
        # "norm.scale" and "attn.q_scale" beside a weight are a submodule's parameters.
        is_own = "." not in suffix or suffix.startswith("weight")
        if (_UNUSED.search(suffix) and (is_own or "_quantizer." in suffix)) or (
            suffix == "weight_zero_point" and not _loose(entry).float().any()
        ):
            unused.append(key)
        elif (name and is_own and _is_stray(suffix, matrices[name + ".weight"])) or (
            base is not None and base is not entry and _is_codes(base)
        ):
            problem = f"{excerpt(key, 200)} belongs to a format that is not supported, and cannot be left out"
            raise UnsupportedFile(file.path, problem, USE_ANOTHER, name)
    for key in unused:
        del tensors[key]
    if unused:
        notes.append(
            f"{len(unused)} scales and zero points play no part in the weights, such as {excerpt(unused[0])}."
        )


def _is_codes(entry: Entry) -> bool:
    return isinstance(entry, PackedWeight) or entry.element_size() == 1 or not entry.is_floating_point()


def _is_stray(suffix: str, weight: Entry) -> bool:
    named_after_codes = suffix.startswith(("weight_", "weight.")) and _is_codes(weight)
    return named_after_codes or bool(_LOOKS_LIKE_A_SCALE.search(suffix))


def _check_undeclared(
    file: MappedFile, tensors: Mapping[str, Entry], layers: Mapping[str, StoredLayer], widened: bool
) -> None:
    """Wide floats are looked at only where there is a reason to, since each costs a read of the disk."""
    for key, entry in tensors.items():
        name = key.removesuffix(".weight")
        if (
            key != name
            and name not in layers
            and (widened or (isinstance(entry, Tensor) and _is_codes(entry)))
        ):
            with blaming(file, name):
                check_unscaled(name, entry)
