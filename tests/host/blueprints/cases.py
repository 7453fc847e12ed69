"""Loads one family with stock and with us, and measures how far apart the results lie. It runs in a lab."""

import contextlib
import logging
from unittest import mock

import comfy.sd
import torch
from torch.utils._pytree import tree_leaves

from paged_quant.nodes.host.load import loading
from paged_quant.nodes.host.options import LIMITS, LoadOptions
from paged_quant.runtime import Limits, PagedLayer

from . import encoders
from .models import MODELS
from .weights import in_floats, in_scaled_fp8, lora_for, write

OPTIONS = LoadOptions()


def distance(values, references):
    """The largest relative error among the tensors. NaN counts as infinite."""
    pairs = zip(tree_leaves(values), tree_leaves(references), strict=True)
    pairs = [
        (value.double(), right.double()) for value, right in pairs if right is not None and right.numel()
    ]
    errors = torch.stack([(value - right).norm() / right.norm() for value, right in pairs])
    return float(errors.nan_to_num(torch.inf).max())


@contextlib.contextmanager
def _warnings():
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("paged_quant").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("paged_quant").removeHandler(handler)


@contextlib.contextmanager
def _read_whole_from_ram():
    """The layers whose weight goes past the pages, which on a card means over the link at every use."""
    names, from_ram = set(), PagedLayer._from_ram

    def noted(layer, weight, *arguments):
        if weight is layer.weight:
            names.add(layer.name)
        return from_ram(layer, weight, *arguments)

    with mock.patch.object(PagedLayer, "_from_ram", noted):
        yield names


def _streamed(patcher):
    clone = patcher.clone()
    clone.set_attachments(LIMITS, Limits(cap_bytes=0))
    return clone


def _patched(model, lora):
    return comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0]


def _judge_encoder(stock, floats, packed, use):
    right = use(stock)
    with _read_whole_from_ram() as unpaged:
        resident = use(packed)
    packed.patcher = _streamed(packed.patcher)
    return {
        "errors": {"floats": distance(use(floats), right), "fp8": distance(resident, right)},
        "streaming": distance(use(packed), resident),
        "unpaged": sorted(unpaged),
        "resident_bytes": packed.patcher.paged.pager.vbar.loaded_size(),
    }


def _write_both(name, tensors, metadata=None):
    return write(name, in_floats(tensors), metadata), write(f"{name}-fp8", in_scaled_fp8(tensors), metadata)


def model(name):
    family = MODELS[name]
    paths = _write_both(name, family.tensors(), family.metadata)
    with _warnings() as warnings:
        if family.is_checkpoint:
            stock = comfy.sd.load_checkpoint_guess_config(str(paths[0]))[0]
            floats, packed = (loading.load_checkpoint(path, OPTIONS)[0] for path in paths)
        else:
            stock = comfy.sd.load_diffusion_model(str(paths[0]))
            floats, packed = (loading.load_model(path, OPTIONS) for path in paths)
        lora = lora_for(stock.model)
        right, right_with_lora = family.use(stock), family.use(_patched(stock, lora))
        with _read_whole_from_ram() as unpaged:
            resident = family.use(_patched(packed, lora))
        return {
            "is_detected": {type(each.model.model_config).__name__ for each in (stock, floats, packed)}
            == {family.detected_as},
            "errors": {
                "floats": distance(family.use(floats), right),
                "fp8 and a LoRA": distance(resident, right_with_lora),
            },
            "lora_effect": distance(right_with_lora, right),
            "streaming": distance(family.use(_streamed(_patched(packed, lora))), resident),
            "resident_bytes": packed.paged.pager.vbar.loaded_size(),
            "unpaged": sorted(unpaged),
            "warnings": warnings,
            "blocks": packed.paged.block_report,
        }


def _encoder(type, floats, packed, use):
    with _warnings() as warnings:
        stock = comfy.sd.load_clip(list(map(str, floats)), clip_type=comfy.sd.CLIPType[type.upper()])
        ours = [loading.load_clip(paths, type, OPTIONS) for paths in (floats, packed)]
        return _judge_encoder(stock, *ours, use) | {"warnings": warnings}


def encoder(name):
    type, files, use = encoders.ENCODERS[name]
    paths = [_write_both(f"{name}-{index}", tensors()) for index, tensors in enumerate(files)]
    return _encoder(type, *zip(*paths, strict=True), use)


def ltx_encoder(name):
    paths = _write_both("gemma", encoders.gemma3()), _write_both(name, MODELS[name].tensors())
    return _encoder("ltxv", *zip(*paths, strict=True), encoders.encode_and_write)


def checkpoint_encoder(name):
    paths = _write_both(name, MODELS[name].tensors())
    with _warnings() as warnings:
        stock = comfy.sd.load_checkpoint_guess_config(str(paths[0]))[1]
        ours = [loading.load_checkpoint(path, OPTIONS)[1] for path in paths]
        return _judge_encoder(stock, *ours, encoders.encode) | {"warnings": warnings}
