"""The two ways to take Python out of a step."""

from dataclasses import replace

import pytest

from paged_quant.harness import Graph, write_adapter
from paged_quant.tests.host.support import PICTURE, assert_same_bits, error
from paged_quant.tests.host.test_attention import short_is_enough  # noqa: F401 (a fixture)
from paged_quant.tests.host.test_blocks import faults, probe, restored  # noqa: F401 (a fixture)

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("emptied")]

LONG = replace(PICTURE, steps=6)


def test_a_compiled_model_does_not_recompile_as_pages_move(host):
    name = host.models.model("flux_tiny")
    # On the CPU, inductor needs a C++ compiler and minutes; the other backend traces just the same.
    backend = "inductor" if host.on_gpu else "cudagraphs"

    def run(watermark):
        graph = Graph()
        compiled = graph.add("TorchCompileModel", model=graph.model(name), backend=backend)
        latent = graph.stats(graph.sample(graph.watermark(compiled, watermark), PICTURE))
        graph.record(latent)
        graph.add("ProbeCompilations", after=latent)
        return host.server.run(graph)

    results = [run(watermark) for watermark in (-1, 0, host.half_of(name), -1)]
    # Inductor skips roundings to bf16, so stock has to be compiled too.
    stock = host.run(
        lambda graph: graph.add("TorchCompileModel", model=graph.model(name, paged=False), backend=backend)
    )
    host.assert_matches(results[0].tensor, stock.tensor)
    assert results[0].ui("compiled_graphs")[0] > 0
    assert host.entry(name, results[1])["resident_bytes"] == 0
    for result in results[1:]:
        assert_same_bits(result.tensor, results[0].tensor)
        assert result.ui("compiled_graphs") == results[0].ui("compiled_graphs")


@pytest.mark.usefixtures("restored", "short_is_enough")
@pytest.mark.parametrize(
    ("lists", "graphs"), [("single_blocks", 1), ("double_blocks single_blocks", 2), ("", 1)]
)
def test_what_the_user_compiles_becomes_whole_graphs_that_its_like_share(host, lists, graphs):
    name, lora = host.models.model("flux_tiny", "fp8"), write_adapter(host.models, "flux_tiny")
    probe(host, "ProbeResetCompiler")
    graph, backend = Graph(), "inductor" if host.on_gpu and lists == "single_blocks" else "aot_eager"
    model = graph.watermark(graph.lora(graph.model(name, attention="int8"), lora), 0)
    latent = graph.stats(
        graph.sample(graph.add("ProbeCompileBlocks", model=model, lists=lists, backend=backend), PICTURE)
    )
    graph.record(latent)
    graph.add("ProbeCompilations", after=latent)
    result = host.server.run(graph)
    assert result.ui("compiled_graphs") == [graphs]
    compiled = {
        names.partition(".")[0] for names, fault in faults(name, result).items() if "torch.compile" in fault
    }
    assert compiled == set((lists or "double_blocks single_blocks final_layer").split())
    assert all(row["reason"] is None for row in host.entry(name, result)["attention"])
    assert error(result.tensor, host.latent(name, loras=[lora], attention="int8")) < 0.03


@pytest.mark.parametrize("format", ["fp8", "int8_convrot", "nvfp4"])
def test_replay_gives_the_eager_bits_through_every_change(host, format):
    """Without CUDA the node falls back, and must still give the same bits."""
    name, lora = host.flux_file(format), host.adapter()
    changes = [
        (-1, 0.0, LONG),
        (-1, 0.0, replace(LONG, seed=2)),
        (host.half_of(name), 0.0, LONG),
        (0, 1.0, LONG),
        (0, 0.5, replace(LONG, width=64)),
    ]
    replays = 0
    for watermark, strength, size in changes if host.on_gpu or format == "fp8" else changes[-1:]:

        def replayed(graph, watermark=watermark, strength=strength):
            model = graph.watermark(graph.lora(graph.model(name), lora, strength), watermark)
            return graph.add("ReplaySteps", model=model)

        result = host.run(replayed, size)
        replay = host.entry(name, result)["replay"]
        if host.on_gpu:
            assert replay["disabled"] is None
            assert replay["replays"] > replays
            replays = replay["replays"]
        else:
            assert replay == {"replays": 0, "captures": 0, "disabled": "it needs a CUDA device"}
        eager = host.result(name, loras=[(lora, strength)], size=size)
        assert_same_bits(result.tensor, eager.tensor)
        assert host.entry(name, eager)["replay"] is None, "the node has reached a clone that it is not on"
