"""The routes and the VBARStats node in a real server."""

import json
import time
from urllib.error import HTTPError

import pytest

pytestmark = pytest.mark.comfy

PARTS = ("paged_bytes", "host_bytes", "activation_bytes", "other_bytes", "free_bytes")


@pytest.fixture
def graph_of(harness, models):
    def graph_of(steps=2):
        graph = harness.Graph()
        model = graph.watermark(graph.model(models.model("flux_tiny", "fp8")), gb=0.004)
        return graph, graph.stats(graph.sample(model, harness.Sampling(steps=steps)))

    return graph_of


def wait_for_model(server, condition):
    for _ in range(600):
        found = [model for model in server.stats()["models"] if condition(model)]
        if found:
            return found[0]
        time.sleep(0.1)
    pytest.fail(f"Not reached: {server.stats()}")


def test_the_node_and_the_route_give_the_same_snapshot(server, graph_of):
    graph, stats = graph_of()
    graph.record(stats.output(2))
    graph.add("PreviewAny", source=stats.output(1))
    result = server.run(graph)
    (snapshot,) = result.ui("vbar_stats")
    assert json.loads(result.ui("text")[0]) == snapshot
    assert server.stats()["models"] == snapshot["models"]

    (model,), (device,) = snapshot["models"], snapshot["devices"]
    assert 0 < model["resident_bytes"] <= 0.004 * 2**30
    assert device["paged_bytes"] == model["resident_bytes"] + model["staging_bytes"]
    assert sum(device[part] for part in PARTS) == device["total_bytes"]
    ram = snapshot["ram"]
    assert ram["locked_bytes"] + ram["other_bytes"] + ram["free_bytes"] == ram["total_bytes"]
    assert min(ram.values()) >= 0 and len(model["page_tiers"]) == len(model["pages"])
    assert snapshot["advice"] == model["advice"]
    assert snapshot["advice"]["limit"] != "unknown"

    picture = result.tensor
    assert (picture.shape[0], picture.shape[3]) == (1, 3)
    assert 0 <= picture.min() < picture.max() <= 1

    layers = server.get(f"/api/paged_quant/layers/{model['id']}")["layers"]
    assert max(layer["offset"] + layer["bytes"] for layer in layers) <= model["total_bytes"]
    assert "float8_e4m3fn" in {layer["format"] for layer in layers}


def test_the_node_needs_no_input_and_is_never_cached(server):
    prompt = {"1": {"class_type": "VBARStats", "inputs": {}}}
    first, second = (server.run(prompt).ui("vbar_stats")[0] for _ in range(2))
    assert first["models"] == []
    assert second["time"] > first["time"]


def test_release_takes_effect_on_an_idle_server(server, graph_of):
    (model,) = server.run(graph_of()[0]).ui("vbar_stats")[0]["models"]
    server.post(f"/paged_quant/release/{model['id']}", {})
    released = wait_for_model(server, lambda model: model["resident_bytes"] == 0)
    assert released["recent_evictions"][-1]["cause"] == "released on request"
    assert server.run(graph_of()[0]).ui("vbar_stats")[0]["models"][0]["pages"] == model["pages"]


def test_commands_in_mid_run_leave_the_latent_as_it_was(server, graph_of):
    graph, latent = graph_of(steps=24)
    graph.record(latent)
    prompt_id = server.queue(graph)
    model = wait_for_model(server, lambda model: model["steps"])
    for action in ("release", "prioritize"):
        server.post(f"/paged_quant/{action}/{model['id']}", {})
    disturbed = server.wait(prompt_id)
    assert disturbed.ui("vbar_stats")[0]["models"][0]["evictions"] > 0, "the release came before the end"

    graph, latent = graph_of(steps=24)
    graph.record(latent)
    assert server.run(graph).tensor.equal(disturbed.tensor)


@pytest.mark.parametrize(
    ("model_id", "status"), [("flux", 400), ("-1", 400), ("9" * 40, 400), ("987654", 404)]
)
@pytest.mark.parametrize("action", ["layers", "prioritize", "release"])
def test_a_bad_id_is_refused_with_the_fix(cpu_server, action, model_id, status):
    route = f"/paged_quant/{action}/{model_id}"
    with pytest.raises(HTTPError) as refusal:
        cpu_server.get(route) if action == "layers" else cpu_server.post(route, {})
    assert refusal.value.code == status
    assert "/paged_quant/stats" in json.load(refusal.value)["error"]


def test_an_equal_cap_and_floor_are_the_same_page(harness, server, models):
    graph = harness.Graph()
    limited = graph.watermark(graph.model(models.model("flux_tiny", "fp8")), gb=0.004, keep_gb=0.004)
    graph.stats(graph.sample(limited, harness.Sampling(32, 32, steps=1)))
    (model,) = server.run(graph).ui("vbar_stats")[0]["models"]
    assert model["floor_pages"] == model["cap_pages"] == 65


def test_prioritize_on_an_idle_server_changes_who_gives_way(harness, server, models):
    def two_models():
        graph = harness.Graph()
        return graph, [graph.model(models.model("flux_tiny", format)) for format in ("fp8", "bf16")]

    graph, both = two_models()
    for model in both:
        graph.record(graph.sample(model, harness.Sampling(32, 32, steps=1)))
    server.run(graph)
    first, second = sorted(server.stats()["models"], key=lambda model: model["place"])
    server.post(f"/paged_quant/prioritize/{second['id']}", {})
    assert (
        wait_for_model(server, lambda model: model["place"] == 1 and model["command"])["id"] == second["id"]
    )

    graph, both = two_models()
    graph.add("ProbeTakeOnePage", first=both[0], second=both[1])
    server.run(graph)
    assert {m["id"]: m["evictions"] for m in server.stats()["models"]} == {first["id"]: 1, second["id"]: 0}


def test_a_command_is_listed_as_queued_until_it_has_run(server, graph_of, tmp_path):
    graph, _ = graph_of()
    (model,) = server.run(graph).ui("vbar_stats")[0]["models"]
    waiting = {"class_type": "ProbeWaitForFile", "inputs": {"path": str(tmp_path / "go")}}
    prompt_id = server.queue({"1": graph.nodes["1"], "2": waiting})  # the loader keeps the model cached
    try:
        wait_for_model(server, lambda _: (tmp_path / "go.waiting").exists())
        assert server.post(f"/paged_quant/release/{model['id']}", {}) == {"status": "queued"}
        assert server.stats()["models"][0]["command"] == {
            "action": "release",
            "status": "queued",
            "error": None,
        }
    finally:
        (tmp_path / "go").touch()
    server.wait(prompt_id)
    assert wait_for_model(server, lambda model: model["command"]["status"] == "done")["resident_bytes"] == 0


def test_a_swap_leaves_a_file_that_only_the_stock_loader_may_read(server, models):
    (models.root / "diffusion_models" / "zipped.safetensors").write_bytes(b"PK\x03\x04" + bytes(range(200)))
    prompt = {"1": {"class_type": "UNETLoader", "inputs": {"unet_name": "zipped.safetensors"}}}
    swapped = server.post("/paged_quant/workflow/paged", prompt)
    assert swapped["workflow"] == prompt and "does not read zipped.safetensors" in swapped["notes"][0]


def test_doctor_is_refused_while_a_prompt_runs(server, tmp_path):
    prompt_id = server.queue(
        {"1": {"class_type": "ProbeWaitForFile", "inputs": {"path": str(tmp_path / "go")}}}
    )
    try:
        with pytest.raises(HTTPError) as refusal:
            server.post("/paged_quant/doctor", {})
    finally:
        (tmp_path / "go").touch()
    server.wait(prompt_id)
    assert refusal.value.code == 409 and "queue is empty" in json.load(refusal.value)["error"]


def test_models_from_one_file_have_titles_of_their_own(harness, server, models):
    parts = {
        "model.diffusion_model.": ("flux_tiny", "fp8"),
        "text_encoders.clip_l.transformer.": ("clip_l", "fp8"),
    }
    name, graph = models.checkpoint("flux.safetensors", parts), harness.Graph()
    for kernels in ("auto", "torch"):
        graph.stats(graph.add("LoadQuantizedCheckpoint", ckpt_name=name, kernels=kernels))
    server.run(graph)
    titles = [
        f"{name} ({part}){copy}" for copy in ("", ", copy 2") for part in ("diffusion model", "text encoder")
    ]
    assert [model["title"] for model in server.stats()["models"]] == titles
