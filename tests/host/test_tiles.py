"""H3's decoder is fused, and takes the host's tiles several at a time."""

import pytest

from paged_quant.harness import Graph
from paged_quant.harness.vaes import latent_shape
from paged_quant.tests.host import lab
from paged_quant.tests.host.support import error
from paged_quant.tests.host.test_vaes import tiny

pytestmark = pytest.mark.comfy


@pytest.fixture(scope="module")
def call(comfy_path, tmp_path_factory):
    with lab.started("tiles_lab", comfy_path, tmp_path_factory.mktemp("tiles")) as call:
        yield call


@pytest.mark.parametrize("format", ["int8_convrot", None])
def test_a_block_is_four_products_and_attention_whose_kernels_are_asked_for_ahead(call, format):
    found = call("plan", format)
    assert found["steps"] == ["Product", "Attention", "Product, residual", "Product", "Product, residual"]
    assert found["copies"] == 0
    assert [(group["count"], group["fused"], group["breaks"]) for group in found["blocks"]] == [(2, True, [])]
    assert found["used"] and set(found["used"]) <= set(found["foreseen"])
    assert any("rope" in source for source in found["foreseen"])


@pytest.mark.parametrize(
    ("items", "most_tokens", "is_foreseen", "sizes"),
    [
        (1, 5 * 256, True, [3, 3]),
        (2, 4 * 256, True, [4, 4, 4]),
        (1, 1, True, [1] * 6),
        (1, 5 * 256, False, [1, 1, 1, 1, 1, 3]),
    ],
)
def test_batches_of_tiles_give_the_picture_of_the_hosts_own_loop(
    call, items, most_tokens, is_foreseen, sizes
):
    found, distance = call("batched", items, most_tokens, is_foreseen)
    assert found == sizes and distance < 1e-5


def test_streaming_gives_the_same_bits_and_copies_each_weight_once_for_four_tiles(call):
    is_same, copies = call("streamed")
    assert is_same and 0.9 < copies < 1.5


def test_a_clip_of_several_tiles_gives_stocks_frames(host):
    name, frames = tiny(host, "h3", "int8_convrot"), []
    for paged in (True, False):
        graph = Graph()
        latent = graph.rerun(graph.random_latent(latent_shape("vae_h3", 480, 32, 39)))
        graph.record(graph.add("VAEDecode", samples=latent, vae=graph.vae(name, paged=paged)))
        frames.append(host.server.run(graph).tensor)
        assert not paged or [group["fused"] for group in host.entry(name)["blocks"]] == [True]
    assert frames[1].shape == (39, 32, 480, 3) and error(*frames) < 0.02
