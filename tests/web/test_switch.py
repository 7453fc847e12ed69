"""The switch in a real server."""

import io
import json
from urllib.error import HTTPError

import pytest
import safetensors.torch
import torch

from paged_quant.tests.web.examples import blueprints, nodes_of
from paged_quant.workflows import OTHER_LOADERS, PAGED_LOADERS, STOCK_LOADERS

pytestmark = pytest.mark.comfy

ROUTE = "/paged_quant/switch"


@pytest.fixture
def on(server):
    server.post(ROUTE, {"take_over": True})


@pytest.fixture
def sampling(harness):
    def sampling(loader, **inputs):
        graph = harness.Graph()
        graph.record(graph.sample(graph.add(loader, **inputs), harness.Sampling(32, 32, steps=1)))
        return graph

    return sampling


def paged_names(server):
    return [model["name"] for model in server.stats()["models"]]


def last_history(server):
    (entry,) = server.get("/history?max_items=1").values()
    return entry


def post_prompt(server, prompt, **extra_data):
    """The answer, whether the prompt is accepted or not. Returns once it has run."""
    try:
        answer = server.post("/prompt", {"prompt": prompt, "extra_data": extra_data})
    except HTTPError as refusal:
        return json.load(refusal)
    while server.get("/prompt")["exec_info"]["queue_remaining"]:
        server.stats()
    return answer


def test_off_by_default_and_then_stock_loaders_run_as_ours(server, models, sampling):
    name = models.model("flux_tiny", "fp8")
    stock = sampling("UNETLoader", unet_name=name, weight_dtype="default")
    assert server.get(ROUTE) == {"take_over": False, "matmul": "auto", "attention": "auto"}
    server.run(stock)
    assert paged_names(server) == [] and server.stats()["switch"]["loaders"] is None

    server.post(ROUTE, {"take_over": True})
    switched = server.run(stock).tensor
    assert paged_names(server) == [name]
    assert last_history(server)["prompt"][2] == json.loads(json.dumps(stock.nodes))
    # Renaming is enough, and gives the same bits.
    renamed = sampling("LoadQuantizedModel", unet_name=name, weight_dtype="default")
    assert server.run(renamed).tensor.equal(switched)


def test_the_loader_is_cached_under_its_own_id_until_an_option_changes(server, models, sampling, on):
    def cached():
        server.run(sampling("UNETLoader", unet_name=models.model("flux_tiny", "fp8"), weight_dtype="default"))
        return "1" in dict(last_history(server)["status"]["messages"])["execution_cached"]["nodes"]

    assert [cached(), cached()] == [False, True]
    server.post(ROUTE, {"matmul": "exact"})
    assert [cached(), cached()] == [False, True]
    layers = server.get(f"/paged_quant/layers/{server.stats()['models'][-1]['id']}")["layers"]
    assert any("matmul is exact" in layer["reason"] for layer in layers)
    server.post(ROUTE, {"attention": "host"})
    assert [cached(), cached()] == [False, True]
    assert server.stats()["models"][-1]["attention"][0]["reason"] == "attention is host"


def test_a_change_of_attention_keeps_the_encoder_and_its_text(harness, server, models, on):
    graph = harness.Graph()
    clip = graph.clip(models.model("clip_l", "fp8"), type="stable_diffusion", paged=False)
    text = graph.add("CLIPTextEncode", clip=clip, text="a lighthouse")
    graph.stats(text)

    def cached_after(**changes):
        server.post(ROUTE, changes)
        server.run(graph)
        return set(dict(last_history(server)["status"]["messages"])["execution_cached"]["nodes"])

    assert cached_after() == set()
    assert cached_after(attention="exact") == {clip.node, text.node}
    assert cached_after(matmul="fast") == set()


def test_a_prompts_own_choice_outranks_the_switch(server, models, sampling):
    name = models.model("flux_tiny", "fp8")
    server.post(ROUTE, {"take_over": True})
    for take_over, paged in ((False, []), (True, [name])):
        prompt = sampling("UNETLoader", unet_name=name, weight_dtype="default").nodes
        post_prompt(server, prompt, paged_quant={"take_over": take_over})
        assert paged_names(server) == paged
        server.post(ROUTE, {"take_over": False})


def test_a_failure_in_the_hook_leaves_the_prompt_as_it_came(server, models, sampling, on):
    prompt = sampling("UNETLoader", unet_name=models.model("flux_tiny"), weight_dtype="default").nodes
    post_prompt(server, prompt, paged_quant={"matmul": "quick"})
    assert 'matmul is "quick"' in server.stats()["switch"]["error"]
    # The hook asks this node for its outputs after it has dealt with the loader. The host never does.
    post_prompt(server, prompt | {"99": {"class_type": "ProbeFaultyOutputs", "inputs": {}}})
    assert "not iterable" in server.stats()["switch"]["error"]
    statuses = [entry["status"]["status_str"] for entry in server.get("/history?max_items=2").values()]
    assert statuses == ["success"] * 2 and paged_names(server) == []


@pytest.mark.parametrize(
    ("file", "weight_dtype", "formats"),
    [
        ("bf16", "default", {"bfloat16"}),
        ("bf16", "fp8_e5m2", {"bfloat16", "float8_e5m2"}),
        ("bf16", "fp8_e4m3fn_fast", {"bfloat16", "float8_e4m3fn"}),
        ("fp8", "fp8_e5m2", {"bfloat16", "float8_e4m3fn"}),
    ],
)
def test_weight_dtype_keeps_its_meaning(server, models, sampling, on, file, weight_dtype, formats):
    server.run(sampling("UNETLoader", unet_name=models.model("flux_tiny", file), weight_dtype=weight_dtype))
    (model,) = server.stats()["models"]
    layers = server.get(f"/paged_quant/layers/{model['id']}")["layers"]
    assert {layer["format"] for layer in layers} == formats
    leaves_activations = any("matmul is exact" in layer["reason"] for layer in layers)
    assert leaves_activations == ((file, weight_dtype) == ("bf16", "fp8_e5m2"))


@pytest.mark.parametrize(("generation", "expected"), [(86, "int8"), (89, "int8"), (90, "float")])
def test_fp8_as_weight_dtype_takes_int8_but_never_fp8_inputs(harness, server, models, generation, expected):
    def plan_for(generation):
        graph = harness.Graph()
        graph.plan_for(0, generation)
        server.run(graph)

    plan_for(generation)
    try:
        graph = harness.Graph()
        graph.stats(
            graph.add("LoadQuantizedModel", unet_name=models.model("flux_tiny"), weight_dtype="fp8_e4m3fn")
        )
        (model,) = server.run(graph).ui("vbar_stats")[0]["models"]
        layers = server.get(f"/paged_quant/layers/{model['id']}")["layers"]
    finally:
        plan_for(0)
    assert {layer["kernel"].split()[-2] for layer in layers if layer["format"] == "float8_e4m3fn"} == {
        expected
    }


def test_an_encoder_on_the_cpu_is_left_to_its_loader(harness, server, models, on):
    name, graph = models.model("clip_l", "fp8"), harness.Graph()
    for device in ("default", "cpu"):
        clip = graph.add("CLIPLoader", clip_name=name, type="stable_diffusion", device=device)
        graph.record(graph.encode(clip, "a lighthouse"))
    server.run(graph)
    assert paged_names(server) == [name]
    reason = "its device is cpu, where there is nothing to page"
    assert server.stats()["switch"]["declined"] == [{"name": name, "loader": "CLIPLoader", "reason": reason}]


def test_a_pickle_runs_on_the_original_loader_and_the_reason_outlasts_the_cache(server, models, sampling, on):
    source = models.root / "diffusion_models" / models.model("flux_tiny")
    torch.save(safetensors.torch.load_file(source), source.with_name("flux.pth"))
    for _ in range(2):
        switched = server.run(sampling("UNETLoader", unet_name="flux.pth", weight_dtype="default")).tensor
        (declined,) = server.stats()["switch"]["declined"]
        assert declined["name"] == "flux.pth" and "only safetensors and GGUF" in declined["reason"]
    server.post(ROUTE, {"take_over": False})
    assert server.run(sampling("UNETLoader", unet_name=source.name, weight_dtype="default")).tensor.equal(
        switched
    )
    server.free()
    assert server.stats()["switch"]["declined"] == []


def test_where_nothing_can_be_paged_the_original_loader_runs(server, models, sampling, on):
    def hide(hidden):
        server.run({"1": {"class_type": "ProbeHideInternal", "inputs": {"hidden": hidden}}})

    hide(True)
    try:
        server.run(sampling("UNETLoader", unet_name=models.model("flux_tiny"), weight_dtype="default"))
        (declined,) = server.stats()["switch"]["declined"]
    finally:
        hide(False)
    assert "get_combined_hook_patches" in declined["reason"]


def test_a_model_that_only_stock_takes_for_a_checkpoint_still_runs(server, models, sampling, on):
    source = models.root / "diffusion_models" / models.model("flux_tiny")
    (models.root / "checkpoints" / "bare.safetensors").symlink_to(source)
    assert (
        server.run(sampling("CheckpointLoaderSimple", ckpt_name="bare.safetensors")).tensor.isfinite().all()
    )


def test_a_damaged_file_is_refused_at_the_users_node(harness, server, models, sampling, on):
    source = models.root / "diffusion_models" / models.model("flux_tiny")
    tensors = safetensors.torch.load_file(source)
    del tensors["single_blocks.1.linear2.weight"]  # stock would run on without it
    safetensors.torch.save_file(tensors, source.with_name("holed.safetensors"))
    with pytest.raises(harness.PromptError, match=r"holed\.safetensors.*single_blocks\.1\.linear2") as error:
        server.run(sampling("UNETLoader", unet_name="holed.safetensors", weight_dtype="default"))
    assert error.value.node.startswith("UNETLoader")
    assert dict(last_history(server)["status"]["messages"])["execution_error"]["node_id"] == "1"


def test_a_file_that_neither_loader_takes_gets_our_words(harness, server, models, sampling, on):
    vae = {"decoder.conv_in.weight": torch.ones(4, 4)}
    safetensors.torch.save_file(vae, models.root / "diffusion_models" / "vae.safetensors")
    with pytest.raises(harness.PromptError, match=r"vae\.safetensors: this is a VAE"):
        server.run(sampling("UNETLoader", unet_name="vae.safetensors", weight_dtype="default"))


def test_a_missing_file_gets_the_hosts_own_error(server, sampling):
    prompt = sampling("UNETLoader", unet_name="absent.safetensors", weight_dtype="default").nodes
    off, on = (post_prompt(server, prompt, paged_quant={"take_over": value}) for value in (False, True))
    assert on == off and on["node_errors"]["1"]["errors"][0]["type"] == "value_not_in_list"


def test_a_gguf_loader_runs_as_ours_even_without_its_pack(server, models, sampling, on):
    gguf = pytest.importorskip("gguf")
    folder = models.root / "diffusion_models"
    writer = gguf.GGUFWriter(folder / "flux.gguf", "flux")
    for key, tensor in safetensors.torch.load_file(folder / models.model("flux_tiny")).items():
        writer.add_tensor(key, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert server.run(sampling("UnetLoaderGGUF", unet_name="flux.gguf")).tensor.isfinite().all()
    assert paged_names(server) == ["flux.gguf"]


def test_pictures_keep_the_stock_prompt(harness, server, models, sampling, on):
    image = pytest.importorskip("PIL.Image")
    graph = sampling("UNETLoader", unet_name=models.model("flux_tiny", "fp8"), weight_dtype="default")
    pixels = graph.add("EmptyImage", width=8, height=8, batch_size=1, color=0)
    graph.add("SaveImage", images=pixels, filename_prefix="switched")
    (saved,) = server.run(graph).ui("images")
    picture = image.open(io.BytesIO((server.output_folder / saved["filename"]).read_bytes()))
    assert paged_names(server) != []
    assert json.loads(picture.info["prompt"])["1"] == graph.nodes["1"]


def test_every_loader_of_every_blueprint_is_taken_over_or_has_a_reason(cpu_server, comfy_path, models):
    folders = {"unet_name": "diffusion_models", "ckpt_name": "checkpoints", "vae_name": "vae"}
    prompt, placeholders = {}, set()
    for node in (node for workflow in blueprints(comfy_path).values() for node in nodes_of(workflow)):
        if node["type"] in STOCK_LOADERS or node["type"] in OTHER_LOADERS:
            names = STOCK_LOADERS[node["type"]].widgets if node["type"] in STOCK_LOADERS else ["ckpt_name"]
            inputs = dict(zip(names, node["widgets_values"], strict=True))
            prompt[str(len(prompt))] = {"class_type": node["type"], "inputs": inputs}
            files = {name: value for name, value in inputs.items() if value.endswith(".safetensors")}
            placeholders |= {models.root / folders.get(name, "text_encoders") / files[name] for name in files}
    for path in placeholders:
        path.touch()
    # With no output node, the prompt passes the hook and never runs.
    post_prompt(cpu_server, prompt, paged_quant={"take_over": True})
    for path in placeholders:
        path.unlink()
    expected = [
        {"node": key, "loader": node["class_type"], "reason": OTHER_LOADERS.get(node["class_type"])}
        for key, node in prompt.items()
    ]
    assert expected and cpu_server.stats()["switch"]["loaders"] == expected


def test_the_table_of_loaders_matches_the_servers_nodes(cpu_server):
    known = cpu_server.get("/object_info")
    stock = {name: loader.widgets for name, loader in STOCK_LOADERS.items() if "GGUF" not in name}
    for name, widgets in {**PAGED_LOADERS, **stock}.items():
        order = known[name]["input_order"]
        assert (*order["required"], *order.get("optional", ())) == widgets
    for name in stock:
        assert known[f"{name} (PagedQuant)"]["output"] == known[name]["output"]
        assert known[f"{name} (PagedQuant)"]["dev_only"]


@pytest.mark.parametrize(
    ("body", "words"),
    [({"take_over": "yes"}, "true or false"), ({"speed": 1}, "no setting"), ([], "an object")],
)
def test_a_wrong_setting_is_refused_and_changes_nothing(cpu_server, body, words):
    before = cpu_server.get(ROUTE)
    with pytest.raises(HTTPError) as refusal:
        cpu_server.post(ROUTE, body)
    assert refusal.value.code == 400 and words in json.load(refusal.value)["error"]
    assert cpu_server.get(ROUTE) == before


def test_the_switch_survives_a_restart_and_ids_do_not_come_back(server, models, sampling):
    def run():
        server.run(sampling("UNETLoader", unet_name=models.model("flux_tiny", "fp8"), weight_dtype="default"))
        return server.stats()["models"][0]["id"]

    settings = server.post(ROUTE, {"take_over": True, "matmul": "fast"})
    old_id = run()
    server.stop()
    server.start()
    server.wait_ready()
    assert server.get(ROUTE) == settings
    assert run() > old_id
    with pytest.raises(HTTPError, match="404"):
        server.get(f"/paged_quant/layers/{old_id}")
