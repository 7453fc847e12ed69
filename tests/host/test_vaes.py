"""A paged VAE decodes and encodes as stock's does, in a real server."""

import pytest

from paged_quant.harness import Graph
from paged_quant.harness.vaes import latent_shape
from paged_quant.tests.host.support import error

pytestmark = pytest.mark.comfy

FRAMES = {"flux": 1, "sdxl": 1, "wan21": 9, "wan22": 5, "ltx2": 9, "h3": 5}


def tiny(host, family, format="bf16"):
    if not host.models.has(f"vae_{family}_tiny"):
        pytest.skip("this ComfyUI is older than the models of the labs")
    return host.models.model(f"vae_{family}_tiny", format)


def round_trip(host, family, name, **loader):
    """The frames of a random latent, and the latent of those frames."""
    graph = Graph()
    vae = graph.vae(name, **loader)
    latent = graph.random_latent(latent_shape(f"vae_{family}", 96, 64, FRAMES[family]))
    frames = graph.add("VAEDecode", samples=graph.rerun(latent), vae=vae)
    graph.record(frames)
    graph.record(graph.add("VAEEncode", pixels=frames, vae=vae))
    return host.server.run(graph).tensors


@pytest.mark.parametrize(("family", "format"), [*((name, "bf16") for name in FRAMES), ("h3", "int8_convrot")])
def test_decoding_and_encoding_give_stocks_result(host, family, format):
    name = tiny(host, family, format)
    ours = round_trip(host, family, name)
    entry = host.entry(name)
    stock = round_trip(host, family, name, paged=False)
    assert entry["part"] == "VAE" and len(entry["steps"]) == 2
    assert ours[0].shape == (FRAMES[family], 64, 96, 3) and 0.05 < ours[0].std() < 0.45
    assert 0.1 < ours[1].std() < 10
    for value, reference in zip(ours, stock, strict=True):
        assert error(value, reference) < max(host.rounding, 0.02 if format != "bf16" else 0)
