"""A UNet beside stock's, with other nodes' code between its convolutions. It runs in a lab (lab.py)."""

import itertools

import comfy.sample
import comfy.sd
import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_model_downscale import PatchModelAddDownscale

from paged_quant.nodes.host.load import loading
from paged_quant.nodes.host.options import LoadOptions
from paged_quant.tests.host import file_lab
from paged_quant.tests.host.support import error


def _change(model, kind):
    calls = itertools.count()

    def meddle(x):
        noisy = x + 0.1 * torch.randn_like(x)
        return (noisy * (1 + 0.01 * next(calls))).view(len(x), -1).view(x.shape)

    if kind == "patch":
        model.set_model_input_block_patch(lambda x, _: meddle(x))
    elif kind == "wrapper":
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda call, *args: meddle(call(*args)))
    elif kind == "hook":
        model.model.diffusion_model.middle_block[0].register_forward_hook(lambda *args: meddle(args[2]))
    elif kind == "attention":
        model.set_model_attn1_output_patch(lambda x, _: meddle(x))
    else:
        return PatchModelAddDownscale.execute(model, 1, 2.0, 0.0, 1.0, True, "bicubic", "bicubic")[0]
    return model


def beside_stock(kind):
    """Our error, and whether the UNet and its first transformer were fused."""
    path, results = file_lab.write_safetensors(file_lab.floats("sd15_tiny")), []
    ours, stock = loading.load_model(path, LoadOptions()), comfy.sd.load_diffusion_model(str(path))
    for model in (ours, stock):
        torch.manual_seed(0)
        text, noise = [[torch.randn(1, 7, 768), {}]], torch.randn(1, 4, 8, 12)
        settings = 2, 1.0, "euler", "simple", text, text, torch.zeros_like(noise)
        results.append(comfy.sample.sample(_change(model, kind), noise, *settings, disable_pbar=True))
    return error(*results), [group["fused"] for group in ours.paged.block_report[:2]]
