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
from paged_quant.nodes.host.blocks import rehearsal
from paged_quant.nodes.host.load import compiling, loading
from paged_quant.nodes.host.options import LoadOptions
from paged_quant.quant import open_checkpoint
from paged_quant.quant.kernels import builds, cache, card
from paged_quant.quant.kernels.passes import PrepareKind
from paged_quant.quant.ops import passes
from paged_quant.runtime.fusing.foresight import sources_of
from paged_quant.runtime.fusing.planner import Plan
from paged_quant.tests.host import channels_lab, file_lab, vae_lab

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
    format = model.model.model_config.latent_format
    picture = 1, format.latent_channels, *[1] * (format.latent_dimensions - 2), 8, 8
    streams = [torch.zeros(shape) for shape in WITH_SOUND.get(name, [picture])]
    latent = NestedTensor(streams) if name in WITH_SOUND else streams[0]
    extra = {"unprocessed_ltxav_embeds": True, "pooled_output": torch.ones(1, 768)}
    prompt = [[torch.ones(1, 8, SAMPLING[name].context_dim), extra]]
    return comfy.sample.sample(
        model, latent, 1, 1.0, "euler", "simple", prompt, prompt, latent, disable_pbar=True, seed=0
    )


def _kind(prologue, form, floats):
    x, others = prologue.x, prologue.others
    columns, operands = x.shape[2], [(x.dtype, 1, True)]
    for values, entries in others:
        _, rows, width = values.shape
        operands.append((values.dtype, columns // width, entries is None and rows > 1 and width == columns))
    plain = form and form._replace(factors=None)
    sizes = prologue.columns, prologue.columns - columns
    return PrepareKind(
        prologue.formula, tuple(operands), prologue.dtype, *sizes, plain, floats, bool(form and form.factors)
    )


@contextlib.contextmanager
def noting_kernels():
    """The kernels of the passes before the matmuls of a real run, and all that its plans have asked for."""
    used, foreseen, plans, found = set(), set(), {}, {}
    prepare_for, run = passes.prepare_for, Plan.run

    def noting(prologue, forms):
        codes = [form for form in forms if form]
        used.update(_kind(prologue, form, None in forms and not prologue.is_plain) for form in codes)
        used.update([] if codes or prologue.is_plain else [_kind(prologue, None, False)])
        return prepare_for(prologue, forms)

    def foreseeing(plan, given, context):
        plans[plan] = plan.steps
        foreseen.update(sources_of(plan.steps, given, ADA, int8_attention=False))
        with mock.patch.object(passes, "prepare_for", noting):
            return run(plan, given, context)

    with mock.patch.object(Plan, "run", foreseeing):
        yield found
    found["used"], found["foreseen"] = sorted(repr(kind.source()) for kind in used), list(map(repr, foreseen))
    found["plans"] = list(plans.values())


def passes_of(name, format):
    with _as_an_rtx_40(), noting_kernels() as found:
        _sample(loading.load_model(_write(name, format), LoadOptions()), name)
    del found["plans"]
    return found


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


def rehearsals(families):
    """Whether each VAE is rehearsed, when each has a file of its own and all share one cache."""
    found = []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(cache, "cache_folder", lambda: Path(folder)),
        mock.patch.object(builds, "_enqueue"),
        _as_an_rtx_40(target=89),
    ):
        for family in families:
            with mock.patch.object(rehearsal, "rehearse") as rehearse:
                loading.load_vae(vae_lab.write(family), LoadOptions())
            found.append(rehearse.called)
    return found


def dtypes_of(name, format):
    """The type that the header suggests, and the one that the loaded model computes in."""
    with _as_an_rtx_40(), mock.patch.object(comfy.model_management, "should_use_fp16", lambda *_, **__: True):
        path = _write(name, format)
        guess = compiling._dtype_of(open_checkpoint(path), torch.device("cpu"))
        return str(guess), str(loading.load_model(path, LoadOptions()).paged.dtype)
