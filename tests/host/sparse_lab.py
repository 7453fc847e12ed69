"""Sparse attention under conditionings that only an encoder's nodes make. It runs in a lab (lab.py)."""

import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import comfy.ldm.modules.attention as host
import comfy.sample
import comfy.samplers
import torch
from comfy.clip_vision import Output

from paged_quant.harness import architectures
from paged_quant.nodes.host.attention import checks, kernels, sparse
from paged_quant.nodes.host.load import compiling, loading
from paged_quant.nodes.host.options import LoadOptions
from paged_quant.quant import open_checkpoint
from paged_quant.quant.kernels import builds, cache
from paged_quant.tests.host import file_lab, foresight_lab

TEXT = 16
architectures.ARCHITECTURES |= {
    "joyimage_tiny": partial(
        architectures.recent,
        *("joyimage.model", "JoyImageTransformer3DModel"),
        **{"num_layers": 1, "hidden_size": 256, "num_attention_heads": 2},
    ),
    "hunyuan_video_15_tiny": partial(
        architectures.recent,
        *("hunyuan_video.model", "HunyuanVideo"),
        **{"in_channels": 65, "out_channels": 32, "vec_in_dim": None, "context_in_dim": 768},
        **{"hidden_size": 256, "mlp_ratio": 4.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 0},
        **{"axes_dim": [16, 56, 56], "theta": 256, "patch_size": [1, 1, 1], "qkv_bias": True},
        **{"guidance_embed": False, "byt5": True, "meanflow": False, "meanflow_sum": False},
        **{"use_cond_type_embedding": True, "vision_in_dim": 1152},
    ),
}


def _normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _load(name):
    path = file_lab.write_safetensors(file_lab.floats(name))
    return loading.load_model(path, LoadOptions(attention="sparse"))


def _sample(model, extra, cfg=1.0, width=768):
    """Two steps that are late enough. Gives the exact keys of each sparse call."""
    format, found, judge = model.model.model_config.latent_format, [], checks.Checks.judge
    noise = _normal(1, format.latent_channels, *[1] * (format.latent_dimensions - 2), 32, 32)
    extra = extra | {"pooled_output": torch.ones(1, 768)}
    prompts = [[[_normal(1, TEXT, width, seed=seed), extra]] for seed in (1, 2)]

    def noting(self, slots, operands, result):
        found.extend([operands.sparsity.exact_keys] if operands.sparsity else [])
        return judge(self, slots, operands, result)

    with (
        mock.patch.object(sparse, "FEWEST_TOKENS", 256),
        mock.patch.object(kernels, "FEWEST_TOKENS", 256),
        mock.patch.object(checks.Checks, "judge", noting),
    ):
        sampler, sigmas = comfy.samplers.sampler_object("euler"), torch.tensor([0.5, 0.3, 0])
        comfy.sample.sample_custom(model, noise, cfg, sampler, sigmas, *prompts, noise, disable_pbar=True)
    return found


def _conditioning(kind, frames=()):
    if kind == "mask":
        return {"attention_mask": (torch.arange(TEXT) < TEXT - 3).long()[None]}
    if kind == "bare references":
        return {"reference_latents": [_normal(1, 16, *frames, 8, 8)] * 2}
    if kind == "references":
        captions = [_normal(1, tokens, 768) for tokens in (5, 40, 3)]
        return _conditioning("bare references") | {"reference_latents_text_embeds": captions}
    if kind == "glyphs and a picture":
        picture = Output()
        picture["last_hidden_state"] = _normal(1, 100, 1152)
        return {"conditioning_byt5small": _normal(1, 30, 1472), "clip_vision_output": picture}
    return {}


def outcome(name, kind):
    """The exact keys of the sparse calls, and why there were none."""
    model = _load(name)
    frames = [1] * (model.model.latent_format.latent_dimensions - 2)
    found = _sample(model, _conditioning(kind, frames), width=4096 if name == "joyimage_tiny" else 768)
    return sorted(set(found)), model.paged.attention_report[0].get("why_dense")


def across_batchings():
    """The sizes of the batches, and whether each conditioning's results have the same bits in both.

    The model's own q, k and v move with the batching, so a patch calls attention on fixed ones.
    """
    model, runs = _load("flux_tiny"), []
    fixed = _normal(3, 2, 700, 128).bfloat16()

    def patch(q, k, v, extra_options, **_):
        if (extra_options["block_type"], extra_options["block_index"]) == ("single", 0):
            conds = extra_options["cond_or_uncond"]
            result = host.optimized_attention(*fixed[:, conds], 2, transformer_options=extra_options)
            runs[-1] += [(cond, len(conds), own) for cond, own in zip(conds, result, strict=True)]
        return {}

    def one_by_one(given):
        rest = given["input"], given["sigma"], given["model_options"]
        calculate, (positive, negative) = (
            partial(comfy.samplers.calc_cond_batch, given["model"]),
            given["conds"],
        )
        return calculate([positive, None], *rest)[0], calculate([None, negative], *rest)[1]

    model.set_model_patch(patch, "attn1_patch")
    apart = model.clone()
    apart.set_model_sampler_calc_cond_batch_function(one_by_one)
    for each in (model, apart):
        runs.append([])
        _sample(each, {}, cfg=2.0)
    together, alone = ([result for *_, result in sorted(run, key=lambda call: call[0])] for run in runs)
    exact = host.optimized_attention(*fixed[:, :1], 2)[0].float()
    return {
        "batches": [[call[1] for call in run] for run in runs],
        "same": all(torch.equal(*pair) for pair in zip(together, alone, strict=True)),
        "error": float((together[0] - exact).norm() / exact.norm()),
    }


def compiled_ahead(format):
    """The kernels that the loader's input adds, for a file that has been loaded without it before."""
    file, asked = open_checkpoint(foresight_lab._write("flux_tiny", format)), []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(cache, "cache_folder", lambda: Path(folder)),
        mock.patch.object(builds, "_enqueue"),
        mock.patch.dict(builds._builds, clear=True),
        foresight_lab._as_an_rtx_40(target=89),
    ):
        for mode in ("auto", "sparse"):
            compiling.begin([file], LoadOptions(attention=mode))
            asked.append({source.name for source, _, _ in builds._builds})
    return sorted(asked[1] - asked[0])
