"""LoRAs add no quantization error, never touch the pages, and leave nothing behind."""

import pytest
import safetensors.torch
import torch

from paged_quant.harness import FORMATS, Graph, write_adapter
from paged_quant.tests.host.support import PICTURE, assert_same_bits, error

pytestmark = pytest.mark.comfy


@pytest.mark.parametrize("format", FORMATS)
def test_a_lora_adds_no_error(host, format):
    """The reference is stock's merge into the decoded weights. test_matmul_modes.py rounds the inputs too."""
    name, loras = host.flux_file(format), [host.adapter()]
    decoded = host.unpacked_copy(name)
    ours, merged = host.latent(name, loras=loras, matmul="exact"), host.stock_latent(decoded, loras=loras)
    host.assert_matches(ours, merged, without=host.stock_latent(decoded))


@pytest.mark.parametrize("format", ["bf16", *FORMATS])
def test_same_bits_at_every_watermark_cold_and_warm(host, format):
    name, loras = host.flux_file(format), [host.adapter()]
    latents = []
    for watermark in (-1, host.half_of(name), 0):
        cold = host.copy_of(name).name
        latents += [host.latent(cold, loras=loras, watermark=watermark) for _ in ("cold", "warm")]
    for latent in latents[1:]:
        assert_same_bits(latent, latents[0])


@pytest.mark.parametrize("format", ["bf16", *FORMATS])
def test_changing_a_lora_moves_no_base_weight(host, format):
    name, lora = host.copy_of(host.flux_file(format)).name, host.adapter()
    plain = host.result(name)
    strong, weak = host.result(name, loras=[(lora, 1.0)]), host.result(name, loras=[(lora, 0.5)])
    removed = host.result(name)

    assert 0.01 < error(weak.tensor, plain.tensor) < error(strong.tensor, plain.tensor)
    assert_same_bits(removed.tensor, plain.tensor)
    entries = [host.entry(name, result) for result in (plain, strong, weak, removed)]
    assert entries[0]["bytes_loaded"] > 0
    assert {(entry["id"], entry["bytes_loaded"]) for entry in entries} == {
        (entries[0]["id"], entries[0]["bytes_loaded"])
    }
    assert [entry["adapter_bytes"] > 0 for entry in entries] == [False, True, True, False]


@pytest.mark.parametrize("format", ["bf16", "fp8", "int8_convrot"])
def test_a_large_lora_is_paged_with_the_weights(host, format):
    name, large, small = host.copy_of(host.flux_file(format)).name, host.paged_lora(), host.adapter(seed=1)
    loras, decoded = [(large, 0.5), small], host.unpacked_copy(name)
    plain, patched = (host.result(name, loras=each, matmul="exact") for each in ([], loras))
    host.assert_matches(patched.tensor, host.stock_latent(decoded, loras=loras), without=plain.tensor)
    before, after = host.entry(name, plain), host.entry(name, patched)
    growth = after["total_bytes"] - before["total_bytes"]
    assert growth > 32 * after["page_bytes"]
    assert 0 < after["adapter_bytes"] < growth / 2

    resident = host.latent(name, loras=loras)
    for watermark in (host.half_of(name), 0):
        assert_same_bits(host.latent(name, loras=loras, watermark=watermark), resident)
    removed = host.result(name, matmul="exact")
    assert_same_bits(removed.tensor, plain.tensor)


@pytest.mark.parametrize("kind", ["dora", "lokr", "loha"])
def test_a_large_lora_stays_off_the_device_before_a_patch_that_is_not_merged(host, kind):
    name, large = host.copy_of(host.flux_file("fp8")).name, host.paged_lora()
    loras = [(large, 0.5), host.adapter(kind, seed=1)]
    result = host.result(name, loras=loras, matmul="exact")
    decoded = host.unpacked_copy(name)
    stock, without = (host.stock_latent(decoded, loras=each) for each in (loras, loras[1:]))
    host.assert_matches(result.tensor, stock, without=without)
    assert host.entry(name, result)["adapter_bytes"] < (host.models.root / "loras" / large).stat().st_size / 2


def test_a_lora_is_as_large_as_it_would_be_on_the_device(host):
    name, folder = host.copy_of(host.flux_file("fp8")).name, host.models.root / "loras"
    before = host.entry(name, host.result(name, loras=[host.adapter()]))
    limit = 32 * before["page_bytes"]
    rank = int(0.75 * limit * 16 / before["adapter_bytes"])  # A rank of 8 is padded to 16.
    narrow = safetensors.torch.load_file(folder / write_adapter(host.models, host.flux, rank=rank))
    wide = folder / f"wide-{name}"
    safetensors.torch.save_file({key: tensor.double() for key, tensor in narrow.items()}, wide)
    assert wide.stat().st_size > limit
    after = host.entry(name, host.result(name, loras=[wide.name]))
    assert (after["total_bytes"], after["bytes_loaded"]) == (before["total_bytes"], before["bytes_loaded"])


def test_a_new_strength_of_a_dora_beside_a_paged_lora_fills_no_page(host):
    name, dora = host.copy_of(host.flux_file("fp8")).name, host.adapter("dora", seed=1)
    weak, strong = (host.result(name, loras=[(dora, each), host.paged_lora()]) for each in (0.5, 1.0))
    assert not torch.equal(weak.tensor, strong.tensor)
    assert host.entry(name, strong)["bytes_loaded"] == host.entry(name, weak)["bytes_loaded"]


def test_two_clones_with_different_loras_share_their_pages(host):
    name = host.copy_of(host.flux_file("fp8")).name
    loras = [host.adapter(), host.adapter(seed=1)]
    graph = Graph()
    model = graph.model(name)
    for lora in loras:
        graph.record(graph.sample(graph.lora(model, lora), PICTURE))
    together = host.server.run(graph).tensors

    (entry,) = [entry for entry in host.server.stats()["models"] if entry["name"] == name]
    assert 0 < entry["bytes_loaded"] <= entry["resident_bytes"]
    for latent, lora in zip(together, loras, strict=True):
        assert_same_bits(latent, host.latent(host.flux_file("fp8"), loras=[lora]))
