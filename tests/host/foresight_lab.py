"""What is compiled ahead for a miniature, beside what it then asks for. It runs in a lab (lab.py)."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import comfy.cli_args
import comfy.model_management
import comfy.sample
import torch
from comfy.nested_tensor import NestedTensor

from paged_quant.harness import SAMPLING
from paged_quant.nodes.host.blocks import fusion, rehearsal
from paged_quant.nodes.host.load import compiling, loading
from paged_quant.nodes.host.options import LoadOptions
from paged_quant.quant import open_checkpoint
from paged_quant.quant.kernels import builds, cache, card
from paged_quant.quant.kernels.passes import PrepareKind
from paged_quant.quant.ops import foresight, passes
from paged_quant.tests.host import channels_lab, file_lab

ADA = card.Card(torch.device("cpu"), 89, 89, 16)
WITH_SOUND = {"h3_tiny": [(1, 24, 2, 4, 4), (1, 32, 2, 8)], "ltx_tiny": [(1, 128, 2, 2, 2), (1, 8, 9, 16)]}


@contextlib.contextmanager
def _as_an_rtx_40(**more):
    describe = card._describe
    with (
        mock.patch.object(card, "_describe", lambda *given: replace(describe(*given), generation=89, **more)),
        mock.patch.object(comfy.model_management, "should_use_bf16", lambda *_, **__: True),
    ):
        yield


def _write(name, format):
    stored = file_lab.floats(name)
    for key, weight in channels_lab._packed(stored, format).items() if format else ():
        stored |= weight.state_dict(key.removesuffix("weight"))
    return file_lab.write_safetensors(stored, metadata=file_lab.described(name)[1])


def _sample(model, name):
    if name not in WITH_SOUND:
        return file_lab.sample(model, name)
    latent = NestedTensor([torch.zeros(shape) for shape in WITH_SOUND[name]])
    prompt = [[torch.ones(1, 4, SAMPLING[name].context_dim), {"unprocessed_ltxav_embeds": True}]]
    return comfy.sample.sample(
        model, latent, 1, 1.0, "euler", "simple", prompt, prompt, latent, disable_pbar=True, seed=0
    )


def passes_of(name, format):
    """The kernels of the passes in a real run, and those that the rehearsal finds."""
    with _as_an_rtx_40():
        model = loading.load_model(_write(name, format), LoadOptions())
        blocks = [
            (module, fusion.FAMILIES[host])
            for module in model.model.modules()
            if (host := f"{type(module).__module__}.{type(module).__name__}") in fusion.FAMILIES
        ]
        rehearsed = rehearsal.rehearse(blocks, model.paged.dtype)
        _sample(model, name)  # The blocks' trials make passes too, but never on a card.
        with passes.noting() as noted:
            _sample(model, name)
    kinds = [kind for note in noted for kind in ([note] if isinstance(note, PrepareKind) else note)]
    return {
        "used": sorted({repr(kind.source()) for kind in kinds}),
        "foreseen": list(map(repr, foresight.sources_of(rehearsed, ADA, int8_attention=False))),
    }


def asked_for(name, format):
    """In two starts with one cache: what the header asks for, what the plans do, and what is only expected.

    The queue only takes notes, so that no kernel is ever ready to be loaded on a machine without a card.
    """
    path, starts = _write(name, format), []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(cache, "cache_folder", lambda: Path(folder)),
        mock.patch.object(builds, "_enqueue"),
        _as_an_rtx_40(target=89),
    ):
        for _ in range(2):
            builds._builds.clear()
            compiling.begin([open_checkpoint(path)], LoadOptions())
            header = {source for source, _, _ in builds._builds}
            model = loading.load_model(path, LoadOptions())
            planned = {source for source, _ in model.paged.plans._promises.kernels}
            expected = {source.name for source, _, _ in builds._builds if source not in planned | header}
            starts.append([sorted(map(repr, header)), sorted(map(repr, planned)), sorted(expected)])
    return starts


def dtypes_of(name, format):
    """The type that the header suggests, and the one that the loaded model computes in."""
    with _as_an_rtx_40(), mock.patch.object(comfy.model_management, "should_use_fp16", lambda *_, **__: True):
        path = _write(name, format)
        guess = compiling._dtype_of(open_checkpoint(path), torch.device("cpu"))
        return str(guess), str(loading.load_model(path, LoadOptions()).paged.dtype)
