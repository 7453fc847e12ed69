"""What the pager does during a model's `extra_conds`. It runs in a lab (lab.py)."""

import collections
import contextlib
import functools
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from paged_quant.aimdo import Pager
from paged_quant.aimdo.prefetch import Prefetcher
from paged_quant.nodes.host.load import loading
from paged_quant.nodes.host.options import LIMITS, LoadOptions
from paged_quant.runtime import Limits
from paged_quant.runtime.device_arbiter import DeviceArbiter
from paged_quant.tests.host import file_lab
from paged_quant.tests.host.blueprints import models
from paged_quant.tests.host.blueprints.weights import in_scaled_fp8, write

OPTIONS = LoadOptions()
COUNTED = {
    "plans": (DeviceArbiter, "plan"),
    "steps": (Pager, "begin"),
    "layers": (Pager, "acquire"),
    "copies": (Prefetcher, "_send"),
    "unforeseen": (Prefetcher, "_demand"),
}


def _loads(name, cap, count):
    """Separate loads of one file, and a function that samples with any of them."""
    if name == "h3":
        path, is_checkpoint = file_lab.write_safetensors(file_lab.floats("h3_tiny")), False
        use = functools.partial(models.sample, shapes=[(24, 2, 4, 4), (32, 2, 8)], width=768, seed=0)
    else:
        family = models.MODELS[name]
        path = write(name, in_scaled_fp8(family.tensors()), family.metadata)
        is_checkpoint, use = family.is_checkpoint, family.use
    loaded = [
        loading.load_checkpoint(path, OPTIONS)[0] if is_checkpoint else loading.load_model(path, OPTIONS)
        for _ in range(count)
    ]
    for model in loaded:
        model.set_attachments(LIMITS, Limits(cap))
    return *loaded, use


@contextlib.contextmanager
def _counting(counts):
    def counted(name, function):
        return lambda *args, **kwargs: counts.update([name]) or function(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name, (owner, method) in COUNTED.items():
            stack.enter_context(mock.patch.object(owner, method, counted(name, getattr(owner, method))))
        yield


def _two_prompts(model, use):
    """The results, and the counts of each call of `extra_conds`."""
    calls, extra_conds = [], model.model.extra_conds

    def watched(**conditioning):
        calls.append(collections.Counter(dict.fromkeys(COUNTED, 0)))
        with _counting(calls[-1]):
            return extra_conds(**conditioning)

    model.add_object_patch("extra_conds", watched)
    results = [use(model), use(model)]
    pager = model.paged.pager
    steps = {
        "order": pager._schedule.order.blocks,
        "offsets": pager.offsets,
        "recorded": len(model.paged.stats()["steps"]),
    }
    return tree_leaves(results), calls, steps


def beside_stray_steps(name, cap):
    """A second load of the model has the host's own `extra_conds`, in which each layer is a step."""
    model, other, use = _loads(name, cap, 2)
    del other.model.extra_conds
    (ours, calls, steps), (strays, stray_calls, stray_steps) = (_two_prompts(m, use) for m in (model, other))
    return {
        "same_bits": len(ours) == len(strays) > 0 and all(map(torch.equal, ours, strays)),
        "same_steps": steps == stray_steps,
        "calls": calls,
        "stray_calls": stray_calls,
    }


def calls_of_a_later_replacement():
    model, use = _loads("anima", 0, 1)
    host = type(model.model)
    with mock.patch.object(host, "extra_conds", autospec=True, side_effect=host.extra_conds) as replacement:
        use(model)
    return replacement.call_count
