"""Our watermark and statistics on models from stock loaders."""

import pytest
import torch

pytestmark = pytest.mark.comfy

PAGE = 32 << 20
PAGE_GB = PAGE / (1 << 30)


def sample(harness, server, name, **limits):
    """The latent and the snapshot of a stock model, with a watermark node if there are limits."""
    graph = harness.Graph()
    model = graph.model(name, paged=False)
    latent = graph.sample(graph.watermark(model, **limits) if limits else model, harness.Sampling())
    graph.record(graph.stats(latent))
    result = server.run(graph)
    return result.tensor, result.ui("vbar_stats")[0]


def test_without_the_hosts_pager_the_model_passes_and_both_nodes_say_so(harness, server, models):
    name = models.model("flux_tiny")
    plain, _ = sample(harness, server, name)
    capped, snapshot = sample(harness, server, name, gb=0)
    assert torch.equal(capped, plain)
    assert f"{name} is passed on unchanged" in server.log()
    assert snapshot["models"] == []
    (entry,) = snapshot["unpaged_models"]
    assert entry["name"] == name
    assert snapshot["devices"][0]["host_bytes"] == entry["loaded_bytes"] > 0


@pytest.fixture(scope="module")
def gpu_server(harness, comfy_path, models, tmp_path_factory):
    with harness.Server(comfy_path, tmp_path_factory.mktemp("gpu"), models.root, cpu=False) as server:
        if "DynamicVRAM support detected" not in server.log():
            pytest.skip("this ComfyUI runs without dynamic VRAM")
        yield server


@pytest.fixture
def run(harness, gpu_server, models):
    def run(**limits):
        latent, snapshot = sample(harness, gpu_server, models.model("flux_small"), **limits)
        (entry,) = snapshot["models"]
        return latent, entry

    return run


@pytest.mark.gpu
def test_pages_layers_and_the_cards_bar_are_reported(run, gpu_server, models):
    _, entry = run()
    assert (entry["owner"], entry["name"]) == ("comfy", models.model("flux_small"))
    assert entry["bytes_loaded"] is None
    assert len(entry["pages"]) >= 4
    assert entry["resident_bytes"] == sum(flags & 1 for flags in entry["pages"]) * PAGE > 2 * PAGE

    layers = gpu_server.get(f"/paged_quant/layers/{entry['id']}")["layers"]
    assert layers[0]["offset"] == 0
    assert layers[-1]["offset"] + layers[-1]["bytes"] == entry["total_bytes"]
    assert any(layer["name"].endswith("img_attn.qkv") for layer in layers)

    (card,) = gpu_server.stats()["devices"]
    assert card["paged_bytes"] == 0
    assert entry["resident_bytes"] <= card["host_bytes"] < entry["resident_bytes"] + PAGE


@pytest.mark.gpu
def test_a_cap_holds_across_prompts_and_stays_with_its_clone(run):
    whole, _ = run()
    for pages in (2, 2, 0):
        latent, entry = run(gb=(pages + 0.5) * PAGE_GB, keep_gb=pages * PAGE_GB / 2, priority="low")
        assert (entry["watermark_pages"], entry["floor_pages"]) == (pages, pages // 2)
        assert entry["resident_bytes"] == pages * PAGE
        torch.testing.assert_close(latent, whole)
    assert run()[1]["resident_bytes"] > 2 * PAGE


@pytest.mark.gpu
def test_release_and_prioritize_work_on_an_idle_server(run, gpu_server):
    before, entry = run(gb=3 * PAGE_GB)

    def after(action):
        # The host collects garbage after a prompt, which can outlast the first request's wait.
        answers = (gpu_server.post(f"/paged_quant/{action}/{entry['id']}", {}) for _ in range(10))
        assert {"status": "done"} in answers
        return gpu_server.stats()["models"][0]

    assert entry["resident_bytes"] > 0
    assert after("release")["resident_bytes"] == 0
    assert after("prioritize")["watermark_pages"] == 3
    torch.testing.assert_close(run(gb=3 * PAGE_GB)[0], before)
