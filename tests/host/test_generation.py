"""Text generation gives stock's logits, and the statistics show the bytes that it moves."""

import pytest

from paged_quant.benchmarks.harness import Graph
from paged_quant.tests.host.support import assert_same_bits

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("emptied")]

TOKENS = 3
MIB = 2**20


def generate(host, name, paged=True, watermark=-1):
    graph = Graph()
    clip = graph.clip(name, type="stable_diffusion", paged=paged)
    if paged:
        clip = graph.add("SetCLIPWatermark", clip=clip, watermark_gb=watermark, keep_gb=0, priority="normal")
    graph.record(graph.add("ProbeGenerate", clip=graph.rerun(clip), tokens=TOKENS))
    return host.server.run(graph).tensor


def decodings_from_ram(host):
    graph = Graph()
    graph.add("ProbeCountCalls", function=".runtime.layer:PagedLayer._decoded", nonce=str(host.fresh_path()))
    return host.server.run(graph).ui("calls")[0]


def test_a_tied_vocabulary_is_multiplied_from_the_pages(host):
    name, before = host.models.model("qwen3_06b"), decodings_from_ram(host)
    logits = generate(host, name)
    resident = host.entry(name)
    assert_same_bits(generate(host, name, watermark=0), logits)
    streamed = host.entry(name)
    assert decodings_from_ram(host) == before

    # Only the rows of the prompt's tokens and of the new ones come from outside the pages.
    assert 0 < resident["bytes_streamed"] < MIB
    assert resident["total_bytes"] > 0.99 * host.path(f"../text_encoders/{name}").stat().st_size
    moved = streamed["bytes_streamed"] - resident["bytes_streamed"]
    ahead = streamed["staging_bytes"]  # the ring is filled for a token that never comes
    assert 0 <= moved - TOKENS * streamed["total_bytes"] <= ahead + MIB
    assert ahead < 385 * MIB

    graph = Graph()
    graph.add("ProbeRestore", nonce=name)
    host.server.run(graph)
    host.assert_matches(logits, generate(host, name, paged=False), rounding=5e-3)
