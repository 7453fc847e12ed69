"""Every format through the loader: as accurate as stock, and the same at every watermark."""

import pytest

from paged_quant.harness import FORMATS
from paged_quant.tests.host.support import GIB, RESIDENT, assert_same_bits, error

pytestmark = pytest.mark.comfy

QUANTIZED = [*FORMATS, "fp8+nvfp4+bf16+mxfp8", "int8_convrot+fp8_e5m2"]
# The loader's names for what it can convert to, and the harness's names for comfy-kitchen's files.
WRITABLE = {
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8_e5m2",
    "nvfp4": "nvfp4",
    "mxfp8": "mxfp8",
    "int8_convrot": "int8_convrot",
}


def error_against_bf16(host, latent):
    return error(latent, host.stock_latent(host.flux_file()))


def test_an_unquantized_model_matches_stock(host):
    host.assert_matches(host.latent(host.flux_file()), host.stock_latent(host.flux_file()))


@pytest.mark.parametrize("format", QUANTIZED)
def test_as_close_to_bf16_as_stock(host, format):
    host.skip_unless_stock_reads(format)
    name = host.flux_file(format)
    ours, stock = (
        error_against_bf16(host, host.latent(name)),
        error_against_bf16(host, host.stock_latent(host.runnable_in_stock(name))),
    )
    print(f"{format}: ours {ours:.2%}, stock {stock:.2%}")
    assert 0 < stock < 0.15
    assert ours <= 1.25 * stock


@pytest.mark.parametrize("format", ["bf16", *QUANTIZED])
def test_same_bits_at_every_watermark(host, format):
    name = host.flux_file(format)
    automatic = host.result(name, watermark=-1)
    whole = host.entry(name, automatic)
    assert whole["resident_bytes"] >= whole["total_bytes"]

    streamed = whole["bytes_streamed"]
    for cap in (host.half_of(name), 0):
        capped = host.result(name, watermark=cap)
        entry = host.entry(name, capped)
        assert_same_bits(capped.tensor, automatic.tensor)
        assert entry["id"] == whole["id"]
        assert 0.5 * cap * GIB <= entry["resident_bytes"] <= cap * GIB
        assert entry["resident_bytes"] == entry["page_bytes"] * sum(p & RESIDENT for p in entry["pages"])
        assert entry["bytes_streamed"] - streamed >= entry["total_bytes"] - entry["resident_bytes"]
        streamed = entry["bytes_streamed"]


@pytest.mark.parametrize("format", WRITABLE)
def test_quantizing_on_load_is_as_good_as_a_quantized_file(host, format):
    name = host.flux_file()
    converted = host.result(name, quantize=format)
    from_file = host.latent(host.flux_file(WRITABLE[format]))
    assert error_against_bf16(host, converted.tensor) <= 1.25 * error_against_bf16(host, from_file)
    assert host.entry(name, converted)["total_bytes"] < 0.75 * host.path(name).stat().st_size
    assert_same_bits(host.latent(name, quantize=format, watermark=0), converted.tensor)


def test_a_model_saved_in_w4a8_opens_in_both_loaders(host):
    host.skip_unless_stock_reads("asym_w4a8_int8")

    def save(graph, prefix):
        inputs = {"format": "asym_w4a8_int8", "filename_prefix": prefix, "skip_layers": ""}
        graph.add("SaveQuantizedModel", model=graph.model(host.flux_file()), **inputs)

    saved = host.saved_by(save)
    allowed = error_against_bf16(host, host.stock_latent(host.flux_file("nvfp4")))
    assert error_against_bf16(host, host.stock_latent(saved)) < allowed
    assert error_against_bf16(host, host.latent(saved)) < allowed
    assert host.path(saved).stat().st_size < 0.5 * host.path(host.flux_file()).stat().st_size


@pytest.mark.parametrize("format", WRITABLE)
def test_a_saved_model_opens_in_the_stock_loader(host, format):
    host.skip_unless_stock_reads(format)

    def save(graph, prefix):
        model = graph.model(host.flux_file(), paged=False)
        graph.add("SaveQuantizedModel", model=model, format=format, filename_prefix=prefix, skip_layers="")

    saved, kitchens = host.saved_by(save), host.flux_file(WRITABLE[format])
    allowed = 1.1 * error_against_bf16(host, host.stock_latent(host.runnable_in_stock(kitchens)))
    assert error_against_bf16(host, host.stock_latent(saved)) <= allowed
    assert host.path(saved).stat().st_size < 0.75 * host.path(host.flux_file()).stat().st_size
