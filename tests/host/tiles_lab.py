"""H3's decoder from close by: its plans, its batches of tiles and its kernels. It runs in a lab (lab.py)."""

import contextlib
from unittest import mock

import comfy.cli_args
import comfy.ldm.minimax.vae
import comfy.ldm.modules.attention
import torch

from paged_quant.harness.probe_nodes import narrow_vaes  # noqa: F401
from paged_quant.nodes.host.load import loading
from paged_quant.nodes.host.options import LIMITS, LoadOptions
from paged_quant.nodes.host.step import tiles
from paged_quant.runtime.limits import Limits
from paged_quant.tests.host import foresight_lab
from paged_quant.tests.host.support import error


@contextlib.contextmanager
def _loaded(format="int8_convrot", in_fp16=True):
    """With the attention and the type that the host chooses on a GPU."""
    with (
        foresight_lab._as_an_rtx_40(),
        mock.patch.object(comfy.cli_args.args, "fp16_vae", in_fp16),
        mock.patch.object(
            comfy.ldm.minimax.vae, "optimized_attention", comfy.ldm.modules.attention.attention_pytorch
        ),
    ):
        yield loading.load_vae(foresight_lab._write("vae_h3_tiny", format), LoadOptions())


def _latent(items, height, width):
    return torch.randn(items, 24, 1, height, width, generator=torch.Generator().manual_seed(0))


def _batches_of(vae):
    sizes = []
    vae.first_stage_model.decoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


def plan(format):
    with _loaded(format) as vae, foresight_lab.noting_kernels() as found:
        vae.decode(_latent(1, 4, 20))
    (steps,) = found.pop("plans")
    steps = [each for step in steps for each in (getattr(step, "feeder", None), step) if each]
    return found | {
        "steps": [type(step).__name__ + ", residual" * bool(getattr(step, "residual", 0)) for step in steps],
        "copies": sum(view.gathered for step in steps for view in step.views()),
        "blocks": vae.patcher.paged.block_report,
    }


def batched(items, most_tokens, is_foreseen):
    """The sizes of the batches, and how far their picture is from that of the host's own loop."""
    latent, tiles_of = _latent(items, 17, 30), tiles._tiles_of
    with _loaded(None, in_fp16=False) as vae:
        model, sizes = vae.first_stage_model, _batches_of(vae)
        with (
            mock.patch.object(tiles, "MOST_TOKENS", most_tokens),
            mock.patch.object(
                tiles, "_tiles_of", lambda *given: tiles_of(*given)[:: 1 if is_foreseen else -1]
            ),
        ):
            together, found = vae.decode(latent), sizes[:]
        assert "_decode_pixels" not in vars(model)
        del model.tiled_decode
        return found, error(together, vae.decode(latent))


def streamed():
    """Whether the bits are those of a resident decode, and how many times each weight was copied."""
    latent = _latent(1, 17, 17)
    with _loaded() as vae:
        paged, resident = vae.patcher.paged, vae.decode(latent)
        vae.patcher.set_attachments(LIMITS, Limits(cap_bytes=0))
        is_same = torch.equal(vae.decode(latent), resident) and bool(resident.isfinite().all())
        before = paged.stats()["bytes_streamed"]
        vae.decode(latent)
        of_decoder = sum(row["bytes"] for row in paged.layers() if row["name"].startswith("decoder."))
        return is_same, (paged.stats()["bytes_streamed"] - before) / of_decoder
