"""Gathers a file's loose tensors into quantized layers, so that no scale is left behind."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from ..errors import CheckpointError, LayoutError, UnsupportedFile, excerpt
from ..formats.checks import BYTE_DTYPES, FP8_DTYPES, describe
from ..layout import QUANT_ALGOS
from ..packed import MARKER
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
from .mapped import MappedFile

INPUT_SUFFIXES = ("input_scale", "pre_quant_scale")

_OTHER_SPELLINGS = {
    "scale_weight": "weight_scale",
    "scale_input": "input_scale",
    "input_quantizer._pre_quant_scale": "pre_quant_scale",
}
# Calibration for steps that never run here: quantizing the attention cache, or a layer's output.
_UNUSED = re.compile(r"(?:^|\.)(?:[qkv]_scale|output_scale|\w+_quantizer\._amax)$")
_LOOKS_LIKE_A_SCALE = re.compile(r"^weight[._]|scale|zero|^SCB$")
_FOREIGN = {
    re.compile(r"\.weight\.(absmax|quant_map|quant_state)|\.SCB$"): "bitsandbytes (NF4, FP4 or LLM.int8)",
    re.compile(r"\.qweight$"): "GPTQ, AWQ or Nunchaku (SVDQuant)",
    re.compile(r"\.weight_packed$"): "compressed-tensors",
    re.compile(r"\.weight\._data$"): "optimum-quanto",
}
_USE_ANOTHER = "Use a release of this model in fp8, int8, nvfp4, mxfp8 or GGUF."

# Scaled codes fill a range of 448 or more. The mean size of a trained layer's weights is far below this.
_TYPICAL_CODE = 8.0
_SAMPLE = 2048


def gather_layers(
    file: MappedFile, tensors: dict[str, Tensor], metadata: Mapping[str, str], notes: list[str]
) -> list[StoredLayer]:
    """Takes markers and scales out of `tensors`. Each layer's weight stays there, to keep its place."""
    _refuse_foreign(file, tensors)
    legacy = {
        key.removesuffix(LEGACY_MARKER): tensors.pop(key)
        for key in list(tensors)
        if key.rpartition(".")[2] == LEGACY_MARKER
    }
    layers = _group_by_layer(file, tensors)
    _apply_header(file, layers, tensors, metadata, notes)
    for layer in layers.values():
        if layer.name + ".weight" not in tensors:
            raise CheckpointError(
                file.path,
                f"the weight is missing, though its {next(iter(layer.tensors), 'marker')} is there",
                "The file was cut or merged badly. Download or convert it again.",
                layer.name,
            )
        layer.tensors["weight"] = tensors[layer.name + ".weight"]
        prefixes = [prefix for prefix in legacy if layer.name.startswith(prefix)]
        scaled_floats = "weight_scale" in layer.tensors and layer.tensors["weight"].dtype != torch.int8
        if prefixes and scaled_floats and not layer.declared_by:
            layer.declare("legacy", legacy_declaration(legacy[max(prefixes, key=len)]))
    _check_leftovers(file, tensors, layers, notes)
    return list(layers.values())


def check_unscaled(name: str, weight: Tensor) -> None:
    """Raises if a weight that has no scale looks as if it had lost one."""
    if weight.ndim < 2 or not weight.numel():
        return
    if weight.dtype in BYTE_DTYPES:
        raise LayoutError(f"the weight is {describe(weight)}, and its scale is missing")
    if not is_lookup_table(name) and weight.flatten()[:_SAMPLE].float().abs().mean() > _TYPICAL_CODE:
        raise LayoutError("the weight's values are as large as scaled codes, but its scale is missing")


def _refuse_foreign(file: MappedFile, tensors: Mapping[str, Tensor]) -> None:
    for pattern, maker in _FOREIGN.items():
        for key in filter(pattern.search, tensors):
            raise UnsupportedFile(file.path, f"{maker} weights are not supported", _USE_ANOTHER, key)


def _group_by_layer(file: MappedFile, tensors: dict[str, Tensor]) -> dict[str, StoredLayer]:
    suffixes = {suffix for layout in QUANT_ALGOS.values() for suffix in (*layout.required, *layout.optional)}
    suffixes = (suffixes - {"weight"}) | {MARKER, *INPUT_SUFFIXES, *_OTHER_SPELLINGS}
    pattern = re.compile(rf"\.({'|'.join(map(re.escape, suffixes))})$")
    layers: dict[str, StoredLayer] = {}
    for found in filter(None, map(pattern.search, list(tensors))):
        name, spelling = found.string[: found.start()], found[1]
        if spelling == "input_scale" and name + ".weight" not in tensors:
            continue  # Some models have a parameter of that name.
        layer, tensor = layers.setdefault(name, StoredLayer(name)), tensors.pop(found.string)
        suffix = _OTHER_SPELLINGS.get(spelling, spelling)
        with blaming(file, name):
            if suffix == MARKER:
                layer.declare("markers", parse_marker(tensor))
            elif spelling == "scale_input" and tensor.flatten()[:2].tolist() == [1]:
                continue  # Legacy writers put 1 for "none".
            elif not _same_values(layer.tensors.setdefault(suffix, tensor), tensor):
                raise LayoutError(f"{suffix} is there under two names, with different values")
    return layers


def _same_values(first: Tensor, second: Tensor) -> bool:
    return first is second or torch.equal(first.flatten().float(), second.flatten().float())


def _apply_header(
    file: MappedFile,
    layers: dict[str, StoredLayer],
    tensors: Mapping[str, Tensor],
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


def _check_leftovers(
    file: MappedFile, tensors: dict[str, Tensor], layers: Mapping[str, StoredLayer], notes: list[str]
) -> None:
    """Whatever sits beside packed codes and is named like a scale must not be passed on as a parameter."""
    packed = {
        key for key, tensor in tensors.items() if tensor.dtype in FP8_DTYPES + BYTE_DTYPES and tensor.ndim > 1
    }
    unused = []
    for key in tensors:
        splits = [key.rsplit(".", depth) for depth in (1, 2)]
        name = next((parts[0] for parts in splits if len(parts) > 1 and parts[0] + ".weight" in packed), None)
        suffix = key[len(name) + 1 :] if name else ""
        if name in layers and _UNUSED.search(suffix):
            unused.append(key)
        elif _is_stray_scale(suffix) or (key.endswith("_scale") and key.removesuffix("_scale") in packed):
            problem = f"{excerpt(key, 200)} belongs to a format that is not supported, and cannot be left out"
            raise UnsupportedFile(file.path, problem, _USE_ANOTHER, name)
    for key in unused:
        del tensors[key]
    if unused:
        notes.append(
            f"{len(unused)} scales for outputs or caches are not used, such as {excerpt(unused[0])}."
        )
    for key in sorted(packed):
        name = key.removesuffix(".weight")
        if key != name and name not in layers:
            with blaming(file, name):
                check_unscaled(name, tensors[key])


def _is_stray_scale(suffix: str) -> bool:
    # "norm.scale" beside a weight is a submodule's parameter.
    own = "." not in suffix or suffix.startswith("weight")
    return own and bool(_LOOKS_LIKE_A_SCALE.search(suffix))
