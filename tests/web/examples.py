"""The example workflows, and the host's blueprints."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# The name of each in API form, and in the template browser.
NAMES = {
    "conversion": "Convert a model to int8",
    "h3": "MiniMax H3 - text to video with sound",
    "image": "Flux - text to image",
    "krea2": "Krea 2 Turbo - text to image",
    "lora": "Flux - stacked LoRAs",
    "video": "Wan 2.2 - text to video",
    "z_image": "Z-Image Turbo - text to image",
}


def ui_form(name):
    return json.loads((ROOT / "example_workflows" / f"{NAMES[name]}.json").read_bytes())


def api_form(name):
    return json.loads((ROOT / "example_workflows" / "api" / f"{name}.json").read_bytes())


def skip_if_too_new(server, name):
    (loader,) = server.get("/object_info/CLIPLoader").values()
    needed = {"h3": "minimax", "krea2": "krea2"}.get(name)
    if needed and needed not in loader["input"]["required"]["type"][0]:
        pytest.skip(f"this ComfyUI is older than {NAMES[name]}")


def blueprints(comfy_path):
    return {path.stem: json.loads(path.read_bytes()) for path in sorted(comfy_path.glob("blueprints/*.json"))}


def nodes_of(workflow):
    """Those of the root graph, then those of its subgraphs."""
    graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", ())]
    return [node for graph in graphs for node in graph["nodes"]]
