"""Other packs write to weights. That must change the picture as it changes stock's, or raise."""

import dataclasses
import json

import pytest

from paged_quant.harness import Graph
from paged_quant.harness.client import PromptError
from paged_quant.tests.host.support import PICTURE, assert_same_bits, decoded_fp8, error

pytestmark = pytest.mark.comfy

WAYS = [
    *("data", "parameter", "_parameters", "in place", "slice", "transposed", "chunk", "copy", "out", "item"),
    *("init", "state_dict", "state_dict's slice", "parameters", "early view", "assigned"),
    *("to", "contiguous", "a copy"),
]
QKV = "double_blocks.0.img_attn.qkv"
FOUR_STEPS = dataclasses.replace(PICTURE, steps=4)


def written(graph, name, writes, **loader):
    return graph.add("ProbeWrite", model=graph.model(name, **loader), writes=json.dumps(writes))


@pytest.mark.parametrize("parameter", ["weight", "bias"])
def test_every_way_of_writing_gives_stocks_values_and_picture(host, parameter):
    tensors = host.tensors(host.flux_file())
    layers = sorted(key.removesuffix(".bias") for key in tensors if key.endswith(".bias"))
    assert len(layers) >= len(WAYS)
    writes = [(way, layer, parameter) for way, layer in zip(WAYS, layers, strict=False)]
    name = host.copy_of(host.flux_file()).name
    # A first run, so that pages, staged biases and fused blocks are in use.
    before = host.latent(name)
    ours = host.run(lambda graph: written(graph, name, writes))

    def in_stock(graph):
        # Under dynamic VRAM, stock's weights lie in the file's mapping too.
        model = graph.model(host.copy_of(host.flux_file()).name, paged=False)
        model = graph.add("ProbeWithoutDynamicVRAM", model=model)
        return graph.add("ProbeWrite", model=model, writes=json.dumps(writes))

    stock = host.run(in_stock)
    assert ours.ui("sums") == pytest.approx(stock.ui("sums"), rel=1e-2, abs=1e-2)
    host.assert_matches(ours.tensor, stock.tensor, without=before)
    assert host.path(name).read_bytes() == host.path(host.flux_file()).read_bytes()


def test_a_write_through_numpy_takes_effect(host):
    tensors = {key: tensor.half() for key, tensor in host.tensors(host.flux_file()).items()}
    name = host.save(tensors)
    for parameter in ("weight", "bias"):
        tensors[f"final_layer.linear.{parameter}"][:8] *= 2
    writes = [("numpy", "final_layer.linear", parameter) for parameter in ("weight", "bias")]
    ours = host.run(lambda graph: written(graph, name, writes)).tensor
    host.assert_matches(ours, host.latent(host.save(tensors)), without=host.latent(host.flux_file()))


def test_a_weight_that_is_put_back_or_only_moved_is_paged_again(host):
    name = host.copy_of(host.flux_file("fp8")).name
    before = host.latent(name)
    writes = [("and back", QKV, parameter) for parameter in ("weight", "bias")]
    assert_same_bits(host.run(lambda graph: written(graph, name, writes)).tensor, before)


@pytest.mark.parametrize("way", ["in place", "parameter"])
def test_a_written_layer_takes_loras_and_is_saved(host, way):
    name, lora = host.copy_of(host.flux_file("fp8")).name, host.adapter()
    tensors = decoded_fp8(host.tensors(name))
    writes = [(way, layer, "weight") for layer in (QKV, "double_blocks.0.img_mlp.0", "img_in")]
    writes.append((way, QKV, "bias"))
    for _, layer, parameter in writes:
        tensors[f"{layer}.{parameter}"] = tensors[f"{layer}.{parameter}"] * 2
    wanted = host.save({key: tensor.float() for key, tensor in tensors.items()})

    def model(graph):
        return written(graph, name, writes, matmul="exact")  # cached after the first prompt

    plain = host.run(model).tensor
    host.assert_matches(plain, host.stock_latent(wanted), without=host.stock_latent(host.flux_file("fp8")))
    patched = host.run(lambda graph: graph.lora(model(graph), lora)).tensor
    host.assert_matches(patched, host.stock_latent(wanted, loras=[lora]), without=plain)
    assert_same_bits(host.run(model).tensor, plain)
    saved = host.saved_by(
        lambda graph, prefix: graph.add("ModelSave", model=model(graph), filename_prefix=prefix)
    )
    assert error(host.latent(saved, matmul="exact"), plain) < 2e-2


def test_a_write_under_a_lora_is_refused_with_advice(host):
    name, lora = host.copy_of(host.flux_file()).name, host.adapter()
    before = host.latent(name, loras=[lora])
    for way in ("data", "slice", "state_dict"):
        graph = Graph()
        written(graph, name, [(way, QKV, "weight")])
        with pytest.raises(PromptError, match=f"{QKV}.weight cannot be changed.*add_patches"):
            host.server.run(graph)
    assert_same_bits(host.latent(name, loras=[lora]), before)


def test_replayed_steps_see_every_write(host):
    name, twin = (host.copy_of(host.flux_file()).name for _ in range(2))

    results = {}
    for file, replay in ((name, True), (twin, False)):
        for ways in ([], ["in place"], ["out"]):
            graph = Graph()
            model = graph.model(file)
            model = graph.add("ReplaySteps", model=model) if replay else model
            writes = json.dumps([(way, "img_in", "weight") for way in ways])
            graph.record(graph.sample(graph.add("ProbeWrite", model=model, writes=writes), FOUR_STEPS))
            results.setdefault(replay, []).append(host.server.run(graph).tensor)
    for replayed, eager in zip(results[True], results[False], strict=True):
        assert_same_bits(replayed, eager)
    assert error(results[True][1], results[True][0]) > host.rounding
