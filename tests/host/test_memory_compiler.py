"""Steps under comfy-aimdo's real allocation graph. Put a release that has one first on PYTHONPATH."""

import importlib.util
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from paged_quant.harness import SAMPLING, TINY_MODELS, Graph, write_adapter
from paged_quant.tests.host.support import Host, assert_same_bits
from paged_quant.tests.host.test_blocks import probe

pytestmark = pytest.mark.comfy

SIZE = replace(SAMPLING["h3_tiny"], width=768, height=768)  # enough tokens for int8 attention


@pytest.fixture(scope="module")
def recording(testbed):
    if not (importlib.util.find_spec("comfy_aimdo") and importlib.util.find_spec("comfy_aimdo.malloc_graph")):
        pytest.skip("the installed comfy-aimdo has no malloc_graph")
    if not testbed.models.has("h3_tiny"):
        pytest.skip("this ComfyUI has no MiniMax H3")
    server = testbed.server("recording", args=["--cuda-malloc"], env=testbed.small_pages)
    shutil.copy(Path(__file__).with_name("recording_host.py"), server.base / "custom_nodes")
    server.start()
    try:
        host = Host(testbed, server)
        host.models.model("h3_tiny", "int8_convrot")  # while the server starts
        server.wait_ready()
        yield host
    finally:
        server.stop()


def recorded(host, event, kind, watermark, attention="auto"):
    """What the graph saw of a sampling, which must give the bits of one without a graph, in fused blocks."""
    name, adapter = host.models.model("h3_tiny", "int8_convrot"), write_adapter(host.models, "h3_tiny", kind)
    if not host.server.running:
        host.server.start()
        host.server.wait_ready()
    graph = Graph()
    model = graph.watermark(graph.lora(graph.model(name, attention=attention), adapter), watermark)
    latent = graph.sample(graph.add("Recorded", model=graph.rerun(model), event=event), SIZE)
    graph.record(graph.stats(latent))
    graph.add("Record", after=latent)
    try:
        expected = host.latent(name, loras=[adapter], size=SIZE, attention=attention)
        result = host.server.run(graph)
    finally:
        print(host.server.log()[-3000:])
    assert_same_bits(result.tensor, expected)
    assert {group["reason"] for group in host.entry(name, result)["blocks"]} == {None}
    (seen,) = result.ui("seen")
    assert seen["peak"] > 0, "the graph served nothing"
    return seen


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "watermark", "attention"), [("lora", -1, "int8"), ("dora", 0, "auto"), ("loha", 0, "exact")]
)
@pytest.mark.parametrize("event", ["nothing", "pause"])
def test_a_block_leaves_nothing_in_the_graph(recording, event, kind, watermark, attention):
    seen = recorded(recording, event, kind, watermark, attention)
    assert (seen["outlived_a_block"], seen["aborts"], seen["attempts"]) == (0, 0, SIZE.steps)


@pytest.mark.gpu
@pytest.mark.parametrize("watermark", [-1, 0])
@pytest.mark.parametrize("place", ["layer", "attention"])
def test_a_step_survives_running_out_of_memory(recording, place, watermark):
    # The failure in attention comes from an override, which takes the place of ours.
    seen = recorded(recording, place, "lora", watermark, "int8" if place == "layer" else "host")
    assert (seen["failures"], seen["aborts"], seen["attempts"]) == (1, 1, SIZE.steps + 1)


@pytest.mark.parametrize("architecture", TINY_MODELS)
def test_a_step_leaves_no_tensor_to_the_collector(host, architecture):
    """One that is freed in a later block would fail a graph, and without one it raises the peak."""
    if not host.models.has(architecture):
        pytest.skip(f"this ComfyUI has no {architecture}")
    name, size = host.models.model(architecture, "fp8"), replace(SAMPLING[architecture], steps=1)
    host.latent(name, size=size, attention="int8")  # the blocks' trials run on tensors of their own
    host.run(lambda graph: graph.add("ProbeNoGarbage", model=graph.model(name, attention="int8")), size)


@pytest.mark.usefixtures("emptied")
def test_a_model_that_places_a_cache_is_not_told_that_its_pages_are_free(host):
    """Qwen-Image 2.1 asks inside its step. The sampler asks between steps, when the pages can give way."""
    name, free, seen = host.flux_file(), 500 << 20, len(host.server.log())
    probe(host, "ProbeFreeMemory", free_mib=free >> 20, needs_mib=1)
    try:
        result = host.run(lambda graph: graph.add("ProbeLogFreeMemory", model=graph.model(name)))
    finally:
        probe(host, "ProbeRestore")
    found = re.findall(r"Probe: (\d+) bytes are free (\w+)", host.server.log()[seen:])
    last = {place: int(size) for size, place in found}
    pages = host.entry(name, result)["resident_bytes"]
    assert pages > 0
    assert last == {"before": free + pages, "inside": free}
