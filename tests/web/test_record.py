"""What a saved picture says of its making, and other packs beside the switch."""

import json
import os
import re
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

from paged_quant.cli.versions import own_version
from paged_quant.tests.web.pack_server import painting, server_with
from paged_quant.workflows.other_packs import EQUIVALENTS

pytestmark = pytest.mark.comfy

Image = pytest.importorskip("PIL.Image")

FOLDER = os.environ.get("PAGED_QUANT_OTHER_PACKS")
PACKS = [path.parent for path in Path(FOLDER).glob("*/__init__.py")] if FOLDER else []
RECORD = {"version": own_version(), "matmul": "auto", "attention": "auto", "card": "cpu"}
KJ_OPTIONS = {
    "weight_dtype": "default",
    "compute_dtype": "default",
    "patch_cublaslinear": False,
    "sage_attention": "disabled",
    "enable_fp16_accumulation": False,
}
KJ_GGUF_OPTIONS = {
    "extra_model_name": "none",
    "dequant_dtype": "default",
    "patch_dtype": "default",
    "patch_on_device": False,
    "enable_fp16_accumulation": False,
    "attention_override": "none",
}


@pytest.fixture(scope="module")
def server(comfy_path, models, tmp_path_factory):
    with server_with(PACKS, comfy_path, models, tmp_path_factory.mktemp("packs")) as running:
        yield running


@pytest.fixture(scope="module")
def gguf_file(models):
    models.draft("flux_tiny", "q4_0")()
    return models.path("flux_tiny", "q4_0").name


def need(server, node_type, pack):
    if node_type not in server.get("/object_info"):
        assert not any(pack.lower() in path.name.lower() for path in PACKS), server.log()[-4000:]
        pytest.skip(f"needs {pack} in the folder that PAGED_QUANT_OTHER_PACKS names")


def outputs_of(server, graph, texts=None, **settings):
    extra_data = {"paged_quant": {"take_over": True, **settings}}
    if texts is not None:
        extra_data["extra_pnginfo"] = texts
    prompt_id = server.post("/prompt", {"prompt": graph.nodes, "extra_data": extra_data})["prompt_id"]
    while not (history := server.get(f"/history/{prompt_id}")):
        time.sleep(0.05)
    assert history[prompt_id]["status"]["completed"], history[prompt_id]["status"]["messages"][-1]
    return {key: value for output in history[prompt_id]["outputs"].values() for key, value in output.items()}


def saved(server, graph, picture, texts=None, **settings):
    """The texts of the picture."""
    graph.add("SaveImage", images=graph.rerun(picture), filename_prefix="record")
    return Image.open(
        server.output_folder / outputs_of(server, graph, texts, **settings)["images"][0]["filename"]
    ).info


@pytest.mark.parametrize("attention", ["host", "sparse"])
def test_a_picture_names_the_settings_beside_its_stock_workflow(server, models, attention):
    graph, picture = painting(models)
    texts = saved(server, graph, picture, {"workflow": {"nodes": []}}, matmul="exact", attention=attention)
    assert json.loads(texts["paged_quant"]) == RECORD | {"matmul": "exact", "attention": attention}
    assert json.loads(texts["workflow"]) == {"nodes": []}
    assert json.loads(texts["prompt"])["1"] == graph.nodes["1"]


def test_a_clip_has_the_record_too(server, models):
    av = pytest.importorskip("av")
    graph, picture = painting(models)
    video = graph.add("CreateVideo", images=picture, fps=8.0)
    graph.add("SaveVideo", video=video, filename_prefix="record", format="auto", codec="auto")
    with av.open(server.output_folder / outputs_of(server, graph)["images"][0]["filename"]) as clip:
        assert json.loads(clip.metadata["paged_quant"]) == RECORD


def test_a_stock_run_has_no_record_even_if_its_request_brings_an_old_one(server, models):
    assert "paged_quant" not in saved(server, *painting(models), {"paged_quant": RECORD}, take_over=False)


def test_a_loader_that_leads_nowhere_leaves_no_record(server, models):
    graph, picture = painting(models)
    graph.model(models.model("flux_tiny"))
    assert "paged_quant" not in saved(server, graph, picture, take_over=False)


def test_our_own_loaders_give_their_own_options_whatever_the_switch_says(server, models):
    graph, picture = painting(
        models, "LoadQuantizedModel", unet_name=models.model("flux_tiny"), matmul="fast"
    )
    encoder = graph.clip(models.model("clip_l", "fp8"), type="stable_diffusion", matmul="exact")
    graph.record(graph.encode(encoder, "a lighthouse"))
    texts = saved(server, graph, picture, take_over=False, attention="host")
    expected = {"matmul": "fast", "loaders": {encoder.node: {"matmul": "exact"}}}
    assert json.loads(texts["paged_quant"]) == RECORD | expected


def test_a_file_that_stock_had_to_load_is_named_also_when_it_comes_from_the_cache(server, models):
    source = models.root / "diffusion_models" / models.model("flux_tiny")
    torch.save(safetensors.torch.load_file(source), source.with_name("pickled.pth"))
    for _ in range(2):
        texts = saved(server, *painting(models, unet_name="pickled.pth"))
        assert json.loads(texts["paged_quant"]) == RECORD | {"left_to_stock": ["pickled.pth"]}


def test_another_packs_node_sees_the_prompt_that_was_sent(server, models):
    """It would fail on an `extra_pnginfo` that the record had made, since that has no workflow."""
    server.free()
    graph, picture = painting(models)
    graph.add("ProbeReadsPrompt", image=picture)
    ((seen, workflow),) = outputs_of(server, graph)["seen"]
    assert seen == json.loads(json.dumps(graph.nodes)) and workflow is None
    assert {model["part"] for model in server.stats()["models"]} == {"diffusion model", "VAE"}


def test_it_sees_a_class_that_exists_whether_or_not_the_loaders_pack_does(server, models, gguf_file):
    graph, picture = painting(models, "UnetLoaderGGUF", unet_name=gguf_file)
    graph.add("ProbeReadsPrompt", image=picture)
    assert outputs_of(server, graph)["seen"][0][0]["1"]["class_type"].startswith("UnetLoaderGGUF")


def test_a_stand_ins_class_has_the_name_of_its_loaders(server, models):
    graph, picture = painting(models)
    graph.add("ProbeClassNames", image=picture)
    (names,) = outputs_of(server, graph)["names"]
    originals = {loader: names[loader] for loader in EQUIVALENTS if loader in names}
    assert "UNETLoader" in originals
    assert {loader: names[f"{loader} (PagedQuant)"] for loader in originals} == originals


def test_another_packs_loader_is_listed_with_a_linked_input_and_a_patch_of_a_model_is_not(server, models):
    graph, picture = painting(models)
    first = graph.add("ProbeOwnLoader", name=graph.add("PrimitiveString", value="a"))
    second = graph.add("ProbeOwnLoader", name=first.output(1))
    graph.add("ModelSamplingSD3", model=graph.add("ProbeRerun", value=first, nonce=""), shift=1.0)
    saved(server, graph, picture)
    left = [each["node"] for each in server.stats()["switch"]["loaders"] if each["reason"]]
    assert left == [first.node, second.node]


@pytest.fixture
def checkpoint(models):
    return models.checkpoint("bare-flux.safetensors", {"model.diffusion_model.": ("flux_tiny", "fp8")})


@pytest.mark.parametrize("loader", ["UNETLoader", "CheckpointLoaderSimple"])
def test_the_metadata_pack_writes_the_same_name_and_hash_with_the_switch_on(
    server, models, checkpoint, loader
):
    need(server, "SaveImageWithMetaData", "image_metadata_extension")

    def name_and_hash(take_over):
        server.free()
        graph, picture = painting(
            models, loader, **({} if loader == "UNETLoader" else {"ckpt_name": checkpoint})
        )
        inputs = {"filename_prefix": "metadata", "subdirectory_name": "", "output_format": "png"}
        graph.add("SaveImageWithMetaData", images=picture, metadata_scope="full", **inputs)
        (file,) = outputs_of(server, graph, {"workflow": {"nodes": []}}, take_over=take_over)["images"]
        texts = Image.open(server.output_folder / file["filename"]).info
        assert len(server.stats()["models"]) == take_over == ("paged_quant" in texts)
        return dict(re.findall(r"\b(Model|Model hash): ([^,\n]+)", texts["parameters"]))

    stock = name_and_hash(False)
    assert "flux" in stock["Model"] and re.fullmatch("[0-9a-f]{10}", stock["Model hash"])
    assert name_and_hash(True) == stock


@pytest.mark.parametrize("extension", ["png", "jpeg", "webp"])
def test_image_saver_writes_the_same_hash_and_the_record_in_each_format(server, models, extension):
    need(server, "Image Saver", "Image-Saver")

    def written(take_over):
        loader = "UNet loader with Name (Image Saver)"
        graph, picture = painting(models, loader, unet_name=models.model("flux_tiny"), weight_dtype="default")
        inputs = {"filename": f"saver-{take_over}", "path": "", "extension": extension, "modelname": ["1", 1]}
        graph.add("Image Saver", images=picture, download_civitai_data=False, **inputs)
        outputs = outputs_of(server, graph, {"workflow": {"nodes": []}}, take_over=take_over)
        content = (server.output_folder / outputs["images"][0]["filename"]).read_bytes().replace(b"\0", b"")
        assert (b'"matmul":"auto"' in content) == take_over
        return re.findall(rb"Model hash: (\w+), Model: ([^,]+)", content)

    assert written(True) == written(False) != []


@pytest.mark.parametrize(
    ("loader", "pack", "file_input", "options"),
    [
        ("DiffusionModelLoaderKJ", "KJNodes", "model_name", KJ_OPTIONS),
        ("CheckpointLoaderKJ", "KJNodes", "ckpt_name", KJ_OPTIONS),
        ("GGUFLoaderKJ", "KJNodes", "model_name", KJ_GGUF_OPTIONS),
        ("UNet loader with Name (Image Saver)", "Image-Saver", "unet_name", {"weight_dtype": "default"}),
        ("Checkpoint Loader with Name (Image Saver)", "Image-Saver", "ckpt_name", {}),
    ],
)
def test_a_popular_packs_loader_runs_as_ours(
    server, models, checkpoint, gguf_file, loader, pack, file_input, options
):
    need(server, loader, pack)
    name = checkpoint if file_input == "ckpt_name" else models.model("flux_tiny")
    if "GGUF" in loader:
        need(server, "UnetLoaderGGUF", "ComfyUI-GGUF")
        name = gguf_file
    declared = server.get("/object_info")[loader]["output"]

    def run(take_over):
        server.free()
        graph, picture = painting(models, loader, **{file_input: name}, **options)
        graph.record(picture)
        if "STRING" in declared:
            graph.add("PreviewAny", source=["1", len(declared) - 1])
        outputs = outputs_of(server, graph, take_over=take_over, matmul="exact")
        assert [model["name"] for model in server.stats()["models"]] == [name] * take_over
        return outputs.get("text"), safetensors.torch.load_file(server.output_folder / outputs["recorded"][0])

    (stock_text, stock), (text, ours) = run(False), run(True)
    assert text == stock_text == ([name] if "STRING" in declared else None)
    torch.testing.assert_close(ours, stock, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "changed",
    [
        {"compute_dtype": "fp32"},
        {"weight_dtype": "bf16"},
        {"extra_state_dict": None},
        {"sage_attention": "auto"},
    ],
    ids=lambda changed: next(iter(changed)),
)
def test_an_option_that_stock_lacks_keeps_the_packs_loader(server, models, changed):
    need(server, "DiffusionModelLoaderKJ", "KJNodes")
    graph, picture = painting(models)
    ((option, value),) = changed.items()
    inputs = KJ_OPTIONS | {option: value or graph.add("PrimitiveString", value="more.safetensors")}
    graph.add("DiffusionModelLoaderKJ", model_name=models.model("flux_tiny"), **inputs)
    saved(server, graph, picture)
    assert option in server.stats()["switch"]["loaders"][-1]["reason"]


@pytest.mark.parametrize(("pack", "mark"), [("KJNodes", "KJ"), ("Image-Saver", "(Image Saver)")])
def test_the_table_has_every_input_and_output_of_the_real_loaders(server, pack, mark):
    loaders = {name: each for name, each in EQUIVALENTS.items() if name.endswith(mark)}
    need(server, next(iter(loaders)), pack)
    known = server.get("/object_info")
    for name, equivalent in loaders.items():
        assert set(known[name]["input"]["required"]) == {*equivalent.names, *equivalent.only}
        assert known[f"{name} (PagedQuant)"]["output"] == known[name]["output"]
