"""Interrupts, files that change between prompts, and a short long run."""

import os
from dataclasses import replace

import pytest
import torch

from paged_quant.harness import Graph, PromptError
from paged_quant.harness.endurance import Endurance
from paged_quant.tests.host.support import PICTURE, PINNED, assert_same_bits

pytestmark = pytest.mark.comfy


def interrupt(host, graph, node):
    """Interrupts a node once it reports progress."""
    with pytest.raises(PromptError) as stopped:
        host.server.run(graph, during=(node, host.server.interrupt))
    assert stopped.value.interrupted
    assert stopped.value.node == graph.nodes[node.node]["class_type"]


@pytest.mark.parametrize("streamed", [False, True])
def test_an_interrupt_while_sampling(host, streamed):
    name, loras = host.flux_file("fp8"), [host.adapter()]
    watermark = host.half_of(name) if streamed else -1
    expected = host.latent(name, loras=loras, watermark=watermark)
    graph = Graph()
    model = graph.watermark(graph.lora(graph.model(name), *loras), watermark)
    latent = graph.sample(model, replace(PICTURE, steps=1000))
    graph.record(latent)

    interrupt(host, graph, latent)
    assert not any(page & PINNED for page in host.entry(name)["pages"])
    assert_same_bits(host.latent(name, loras=loras, watermark=watermark), expected)


@pytest.fixture
def slow_to_convert(host, emptied):
    """Big enough that converting it outlasts an interrupt's round trip."""
    return host.models.model("qwen_image_shallow" if host.on_gpu else "flux_small")


def test_an_interrupt_while_loading(host, slow_to_convert):
    graph = Graph()
    model = graph.model(slow_to_convert, quantize="nvfp4")
    graph.stats(model)
    interrupt(host, graph, model)
    host.server.free()
    assert host.server.stats()["models"] == []
    host.assert_matches(host.latent(host.flux_file()), host.stock_latent(host.flux_file()))


def test_an_interrupt_while_saving_leaves_no_file(host, slow_to_convert):
    graph = Graph()
    options = {"format": "nvfp4", "filename_prefix": "interrupted/model", "skip_layers": ""}
    interrupt(host, graph, graph.add("SaveQuantizedModel", model=graph.model(slow_to_convert), **options))
    assert list((host.server.output_folder / "interrupted").iterdir()) == []


def rename_over(path, new):
    os.replace(new, path)


def overwrite(path, new):
    with path.open("r+b") as file:
        file.write(new.read_bytes())


def shorten(path, new):
    os.truncate(path, path.stat().st_size // 3)


def delete(path, new):
    path.unlink()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("change", [rename_over, overwrite, shorten, delete])
def test_a_file_that_changes_between_prompts(host, change, streamed):
    """The next prompt gives one whole file's result or names the file, and a repaired file loads again."""
    old, new = host.flux_file("fp8"), host.flux_file("fp8", seed=1)
    whole_results = [host.latent(old), host.latent(new)]
    path = host.copy_of(old)
    watermark = host.half_of(old) if streamed else -1
    assert_same_bits(host.latent(path.name, watermark=watermark), whole_results[0])

    change(path, host.copy_of(new))
    try:
        latent = host.latent(path.name, watermark=watermark)
    except PromptError as refused:
        assert change in (shorten, delete), "a complete file should load"
        assert path.name in refused.message
    else:
        assert any(torch.equal(latent, whole) for whole in whole_results)

    os.replace(host.copy_of(new), path)
    assert_same_bits(host.latent(path.name, watermark=watermark), whole_results[1])


def test_random_prompts_repeat_themselves_and_leak_nothing(host):
    report = Endurance(host.server, host.models, host.flux, seed=1).run(prompts=20)
    assert report.problems == []
    assert report.repeated >= 5
    assert report.interrupt_seconds
    assert report.polls > 0
    assert report.uses["fused blocks"] >= 20
