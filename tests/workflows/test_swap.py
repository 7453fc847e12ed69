"""Swapping loaders in workflows of both forms."""

import copy
import json

import pytest

from paged_quant.tests.web.examples import NAMES, api_form, blueprints, nodes_of, ui_form
from paged_quant.workflows import OTHER_LOADERS, PAGED_LOADERS, STOCK_LOADERS, WorkflowError, swap_loaders

TWO = {"clip_name1": "a.safetensors", "clip_name2": "b.safetensors"}
OUR_TWO = {"clip_name": "a.safetensors", "clip_name2": "b.safetensors"}


def api(node_type, **inputs):
    return {"7": {"class_type": node_type, "inputs": inputs}}


@pytest.mark.parametrize(
    ("stock", "paged"),
    [
        (
            api("UNETLoader", unet_name=["3", 0], weight_dtype="fp8_e5m2"),
            api("LoadQuantizedModel", unet_name=["3", 0], weight_dtype="fp8_e5m2"),
        ),
        (
            api("DualCLIPLoader", **TWO, type="sdxl", device="cpu"),
            api("LoadQuantizedCLIP", **OUR_TWO, type="sdxl", device="cpu"),
        ),
        (
            api("TripleCLIPLoader", **TWO, clip_name3="c"),
            api("LoadQuantizedCLIP", **OUR_TWO, clip_name3="c", type="stable_diffusion"),
        ),
        (api("CheckpointLoaderSimple", ckpt_name="c"), api("LoadQuantizedCheckpoint", ckpt_name="c")),
        (
            api("LTXAVTextEncoderLoader", text_encoder="g", ckpt_name="c", device="default"),
            api("LoadQuantizedLTXEncoder", text_encoder="g", ckpt_name="c", device="default"),
        ),
    ],
)
def test_an_api_prompt_goes_there_and_back(stock, paged):
    before = copy.deepcopy(stock)
    there, back = swap_loaders(stock, "paged"), swap_loaders(paged, "stock")
    assert (there.workflow, there.count, there.notes) == (paged, 1, [])
    assert (back.workflow, back.count, back.notes) == (before, 1, [])
    assert stock == before
    assert swap_loaders({"prompt": stock, "client_id": "x"}, "paged").workflow["prompt"] == paged


@pytest.mark.parametrize(
    "prompt",
    [
        api("UnetLoaderGGUF", unet_name=["3", 0]),
        api("UnetLoaderGGUFAdvanced", unet_name="m.gguf", dequant_dtype="target", patch_on_device=True),
        api("DualCLIPLoaderGGUF", **TWO, type="flux"),
    ],
)
def test_a_gguf_loader_comes_back_as_it_was(prompt):
    paged = swap_loaders(prompt, "paged").workflow
    assert paged["7"]["class_type"] in PAGED_LOADERS
    assert swap_loaders(paged, "stock").workflow == prompt


@pytest.mark.parametrize(
    ("paged", "stock", "note"),
    [
        (
            api("LoadQuantizedModel", unet_name="m.safetensors", matmul="auto", quantize="nvfp4"),
            api("UNETLoader", unet_name="m.safetensors", weight_dtype="default"),
            "its quantize (nvfp4) has no stock form, and is dropped",
        ),
        (
            api("LoadQuantizedCheckpoint", ckpt_name="m.safetensors", attention="exact"),
            api("CheckpointLoaderSimple", ckpt_name="m.safetensors"),
            "its attention (exact) has no stock form, and is dropped",
        ),
        (
            api("LoadQuantizedModel", unet_name="m.GGUF"),
            api("UnetLoaderGGUF", unet_name="m.GGUF"),
            "needs ComfyUI-GGUF",
        ),
        (
            api("LoadQuantizedCLIP", clip_name="q.gguf", clip_name2="q-mmproj.gguf", type="krea2"),
            api("CLIPLoaderGGUF", clip_name="q.gguf", type="krea2"),
            "(q-mmproj.gguf) has no stock form",
        ),
        (
            api("LoadQuantizedCLIP", clip_name="with mmproj\\q.gguf", type="krea2"),
            api("CLIPLoaderGGUF", clip_name="with mmproj\\q.gguf", type="krea2"),
            "needs ComfyUI-GGUF",
        ),
        (
            api(
                "LoadQuantizedCLIP", clip_name="a", clip_name2="none", clip_name4="b", type="stable_diffusion"
            ),
            api("DualCLIPLoader", clip_name1="a", clip_name2="b", type="sdxl"),
            "",
        ),
    ],
)
def test_our_loader_takes_the_stock_form_that_fits_its_files(paged, stock, note):
    swapped = swap_loaders(paged, "stock")
    assert swapped.workflow == stock
    assert note in " ".join(swapped.notes) and bool(note) == bool(swapped.notes)


@pytest.mark.parametrize(
    ("prompt", "to", "why"),
    [
        (api("SetVRAMWatermark", model=["1", 0]), "stock", "it has no stock form"),
        (
            api("LoadQuantizedModel", unet_name="m", matmul=["1", 0]),
            "stock",
            "UNETLoader has no input matmul",
        ),
        (api("LoadQuantizedModel", unet_name="m-00001-of-00003.safetensors"), "stock", "in shards"),
        (api("LoadQuantizedLTXEncoder", text_encoder="g.gguf", ckpt_name="c"), "stock", "reads these files"),
        (api("UNETLoader", unet_name="m", novelty=1), "paged", "has no input novelty"),
        (api("UNETLoader", unet_name="m.PTH"), "paged", "GGUF files, and not m.PTH"),
        (api("DualCLIPLoader", **TWO | {"clip_name2": "b.bin"}), "paged", "and not b.bin"),
        (
            api("CheckpointLoaderSimple", ckpt_name=["3", 0])
            | {"3": {"class_type": "A", "inputs": {"a": "c.ckpt"}}},
            "paged",
            "and not c.ckpt",
        ),
        (api("ImageOnlyCheckpointLoader", ckpt_name="c"), "paged", "CLIP_VISION"),
    ],
)
def test_what_has_no_other_form_stays_and_is_named(prompt, to, why):
    swapped = swap_loaders(prompt, to)
    assert (swapped.workflow, swapped.count) == (prompt, 0)
    (note,) = swapped.notes
    assert note.startswith(f"Node 7 ({prompt['7']['class_type']}) stays: ") and why in note


def subgraph_with_two_encoders():
    """As a picture holds it: only the linked input is listed."""
    slot = {"name": "clip_name2", "type": "COMBO", "widget": {"name": "clip_name2"}, "link": 9}
    loader = {
        "id": 4,
        "type": "DualCLIPLoader",
        "inputs": [slot],
        "properties": {"cnr_id": "comfy-core", "Node name for S&R": "DualCLIPLoader"},
        "widgets_values": ["a", "b", "flux"],
    }
    link = {"id": 9, "origin_id": -10, "origin_slot": 0, "target_id": 4, "target_slot": 0}
    instance = {
        "id": 1,
        "type": "inner",
        "properties": {"proxyWidgets": [["4", "clip_name1"], ["5", "seed"]]},
    }
    subgraph = {"id": "inner", "name": "Encode", "nodes": [loader], "links": [link]}
    return {"nodes": [instance], "links": [], "definitions": {"subgraphs": [subgraph]}}


def test_links_and_exposed_widgets_follow_their_inputs():
    stock = subgraph_with_two_encoders()
    paged = swap_loaders(stock, "paged").workflow
    (subgraph,) = paged["definitions"]["subgraphs"]
    (loader,), (link,) = subgraph["nodes"], subgraph["links"]
    assert loader["widgets_values"] == ["a", "flux", "auto", "auto", "none", "b", "none", "none", "default"]
    assert loader["inputs"][link["target_slot"]]["name"] == "clip_name2"
    assert "cnr_id" not in loader["properties"]
    assert paged["nodes"][0]["properties"]["proxyWidgets"] == [["4", "clip_name"], ["5", "seed"]]
    assert swap_loaders(paged, "stock").workflow == stock

    loader["widgets_values"][-1] = "cpu"
    *_, edited = nodes_of(swap_loaders(paged, "stock").workflow)
    assert edited["widgets_values"] == ["a", "b", "flux", "cpu"]

    paged["nodes"][0]["widgets_values"] = ["t5.gguf"]
    (note,) = swap_loaders(paged, "stock").notes
    assert 'in subgraph "Encode" stays: its subgraph is given t5.gguf' in note


def test_a_pickle_that_comes_through_a_link_keeps_its_loader():
    from_outside, from_a_node = subgraph_with_two_encoders(), subgraph_with_two_encoders()
    from_outside["nodes"][0]["widgets_values"] = ["t5.pth"]
    (subgraph,) = from_a_node["definitions"]["subgraphs"]
    subgraph["nodes"].append({"id": 6, "type": "PrimitiveString", "widgets_values": ["t5.pth"]})
    subgraph["links"][0]["origin_id"] = 6
    for stock in (from_outside, from_a_node):
        swapped = swap_loaders(stock, "paged")
        assert swapped.workflow == stock and swapped.notes[0].endswith("and not t5.pth.")


def test_the_inputs_of_an_app_follow_their_widgets():
    stock = subgraph_with_two_encoders()
    stock["extra"] = {"linearData": {"inputs": [["inner:4:clip_name1", "clip_name1"]]}}
    paged = swap_loaders(stock, "paged").workflow
    assert paged["extra"]["linearData"]["inputs"] == [["inner:4:clip_name", "clip_name"]]


def test_a_copy_takes_the_switchs_settings_and_gives_them_back():
    options = {"matmul": "fast", "attention": "exact"}
    stock = api("UNETLoader", unet_name="m", weight_dtype="default")
    stock["8"] = api("CLIPLoader", clip_name="c", type="wan")["7"]
    paged = swap_loaders(stock, "paged", options).workflow
    assert paged["7"]["inputs"] == stock["7"]["inputs"] | options
    assert paged["8"]["inputs"] == stock["8"]["inputs"] | {"matmul": "fast"}
    back = swap_loaders(paged, "stock", options)
    assert (back.workflow, back.notes) == (stock, [])


def test_a_file_name_that_quotes_the_loader_keeps_working():
    stock = subgraph_with_two_encoders()
    stock["nodes"].append({"id": 2, "type": "SaveImage", "widgets_values": ["%DualCLIPLoader.type%"]})
    *_, loader = nodes_of(swap_loaders(stock, "paged").workflow)
    assert loader["properties"]["Node name for S&R"] == "DualCLIPLoader"


@pytest.mark.parametrize("name", NAMES)
def test_both_forms_of_an_example_lose_the_same_loaders(name):
    ui, prompt = swap_loaders(ui_form(name), "stock"), swap_loaders(api_form(name), "stock")
    assert ui.count > 0 and sorted(ui.notes) == sorted(prompt.notes)
    types = {str(node["id"]): node["type"] for node in ui.workflow["nodes"]}
    assert types == {key: node["class_type"] for key, node in prompt.workflow.items()}
    assert not PAGED_LOADERS.keys() & types.values()


@pytest.mark.comfy
def test_every_blueprint_goes_to_paged_and_back_to_an_equal_workflow(comfy_path):
    total = 0
    for name, stock in blueprints(comfy_path).items():
        types = [node["type"] for node in nodes_of(stock)]
        paged = swap_loaders(stock, "paged")
        assert paged.count == sum(kind in STOCK_LOADERS for kind in types), name
        assert len(paged.notes) == sum(kind in OTHER_LOADERS for kind in types), name
        assert not any(node["type"] in STOCK_LOADERS for node in nodes_of(paged.workflow)), name
        back = swap_loaders(json.loads(json.dumps(paged.workflow)), "stock")
        assert (back.workflow, back.notes) == (stock, []), name
        total += paged.count
    assert total > 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([1, 2], "holds no workflow"),
        ({"theme": "dark"}, "holds no workflow"),
        ({"nodes": [{}]}, "is missing"),
    ],
)
def test_other_json_is_refused_with_its_cause(content, cause):
    with pytest.raises(WorkflowError, match=cause):
        swap_loaders(content, "paged")
