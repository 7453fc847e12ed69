"""Starts compiling a model's kernels from its file's header, before the host has built the model.

The host runs a model's loader only after the text is encoded, so the prompt's first loader does this for
those that are to come. It is a guess that decides nothing: each model makes its own plans as it loads.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import comfy.model_detection
import comfy.model_management
import comfy.utils
import torch
from torch import Tensor

from .... import quant
from ....quant.kernels import builds
from ....quant.kernels.card import describe
from ....quant.kernels.launcher import promising
from ....quant.ops import foresight
from ....runtime import LazyWeight
from ....runtime.fusing.foresight import compile_ahead
from ....workflows import PAGED_LOADERS, STOCK_LOADERS, stand_in_for
from ..options import LoadOptions
from ..server import folders, runs
from . import compute_type

log = logging.getLogger("paged_quant")

_LOADERS = {*PAGED_LOADERS, *map(stand_in_for, STOCK_LOADERS)}
_MODEL_FOLDERS = {"unet_name": "diffusion_models", "ckpt_name": "checkpoints"}
_CHOOSING_KERNELS = ("matmul", "kernels", "attention")
_ENCODER_PARTS = ("cond_stage_model.", "conditioner.", "text_encoders.")


def begin(files: Sequence[quant.Checkpoint], options: LoadOptions, are_encoders: bool = False) -> None:
    """For a loader's own files, and then for the diffusion models of the prompt's later loaders."""
    if not _has_a_card():
        return
    try:
        for file in files:
            if _is_new(file.files[0].path, options):
                _compile_for(file, options, are_encoders)
        for path, chosen in _models_to_come():
            if _is_new(path, chosen):
                _compile_for(quant.open_checkpoint(path), chosen, is_encoder=False)
    except Exception:  # A strange file or a full card is reported by the loader that meets it.
        log.debug("PagedQuant could not compile ahead.", exc_info=True)


def for_a_vae(vae: Any, options: LoadOptions) -> None:
    """Once it is paged. Its convolutions' passes do not show in a header."""
    card = describe(vae.device)
    # Many checkpoints hold the same VAE, so it is known by its layers and not by its file.
    layers = [(each.name, each.weight.label, each.weight.shape) for each in vae.patcher.paged.paged_layers]
    subject = "decoder", layers, options.matmul, vae.vae_dtype
    if card.is_cuda and options.kernels in ("auto", "native") and builds.is_new(subject, card):
        from ..blocks.rehearsal import rehearse  # imports what the probe has only now vouched for

        rehearse(vae, functools.partial(compile_ahead, vae.device, False))


def _has_a_card() -> bool:
    return describe(comfy.model_management.get_torch_device()).is_cuda


def _models_to_come() -> Iterator[tuple[Path, LoadOptions]]:
    for node in runs.nodes_to_come():
        # An input that comes through a link is not known yet.
        inputs = {name: value for name, value in node["inputs"].items() if isinstance(value, str)}
        for name in inputs.keys() & _MODEL_FOLDERS.keys() if node["class_type"] in _LOADERS else ():
            matmul, kernels, attention = (inputs.get(key, "auto") for key in _CHOOSING_KERNELS)
            options = LoadOptions(matmul, kernels, attention=attention)
            yield from (
                (path, options) for path in folders.model_files(_MODEL_FOLDERS[name], inputs[name])[:1]
            )


def _is_new(path: Path, options: LoadOptions) -> bool:
    is_sparse = options.attention == "sparse"
    subject = path.resolve(), folders.identity(path), options.matmul, options.kernels, is_sparse
    return builds.is_new(subject, describe(comfy.model_management.get_torch_device()))


def _compile_for(file: quant.Checkpoint, options: LoadOptions, is_encoder: bool) -> None:
    matrices = {
        key: entry if isinstance(entry, quant.PackedWeight) else quant.PackedWeight.plain(entry)
        for key, entry in file.entries.items()
        if len(entry.shape) == 2 and (isinstance(entry, quant.PackedWeight) or entry.is_floating_point())
    }
    of_encoder = [matrices.pop(key) for key in list(matrices) if is_encoder or key.startswith(_ENCODER_PARTS)]
    matmul = "exact" if options.matmul == "auto" else options.matmul
    _plan(of_encoder, torch.float32, comfy.model_management.text_encoder_device(), matmul, options.kernels)
    if matrices:
        device = comfy.model_management.get_torch_device()
        are_floats = all(weight.is_float for weight in matrices.values())
        dtype, card = _dtype_of(file, device), describe(device)
        _plan(matrices.values(), dtype, device, options.matmul, options.kernels, are_floats)
        is_sparse, is_quantized = options.attention == "sparse", not are_floats and options.matmul != "exact"
        if (is_sparse or is_quantized) and options.kernels in ("auto", "native"):
            for source in foresight.sources_of_usual_attention(dtype, card, is_sparse):
                builds.expect(source, card)


def _plan(
    weights: Iterable[quant.PackedWeight],
    dtype: torch.dtype,
    device: torch.device,
    matmul: str,
    kernels: str,
    round_floats: bool = False,
) -> None:
    """Planning is what asks for the kernels. One layer of each kind is enough."""
    kinds = {(weight.label, weight.shape, *weight.tensors): weight for weight in weights}
    with promising():
        for weight in kinds.values():
            quant.plan_linear(weight, dtype, device, matmul, kernels, round_floats=round_floats)


def _dtype_of(file: quant.Checkpoint, device: torch.device) -> torch.dtype:
    """What the host will have the model compute in. That depends on which model it is."""
    prefix = comfy.model_detection.unet_prefix_from_state_dict(file.entries)
    keys = [key for key in file.entries if key.startswith(prefix)] or file.entries
    state = {key.removeprefix(prefix): _as_tensor(file.entries[key]) for key in keys}
    config = comfy.model_detection.model_config_from_unet(state, "", metadata=file.metadata)
    allowed = list(config.supported_inference_dtypes) if config else [torch.bfloat16, torch.float16]
    host = comfy.model_management
    stored: Any = None
    if not compute_type.signs(file, is_converted=False):
        size, usual = comfy.utils.calculate_parameters(state), comfy.utils.weight_dtype(state)
        stored = host.unet_dtype(model_params=size, supported_dtypes=allowed, weight_dtype=usual)
    dtype: torch.dtype = host.unet_manual_cast(stored, device, allowed) or stored
    return dtype


def _as_tensor(entry: Tensor | quant.PackedWeight) -> Tensor:
    return entry if isinstance(entry, Tensor) else LazyWeight.of(entry, torch.bfloat16)
