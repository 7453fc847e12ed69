"""The example workflows, the headless script and the help pages, against a real server."""

import json
import subprocess
import sys
import time

import pytest

from paged_quant.tests.web.examples import NAMES, ROOT, api_form, skip_if_too_new

pytestmark = pytest.mark.comfy


@pytest.mark.parametrize("name", NAMES)
def test_the_server_accepts_it(cpu_server, small_files, name):
    skip_if_too_new(cpu_server, name)
    text = json.dumps(api_form(name))
    for published, small in small_files.items():
        text = text.replace(json.dumps(published), json.dumps(small))
    workflow = json.loads(text)
    # `queue` raises if any node is invalid. Running at full size is no job for a test, so it is stopped.
    prompt_id = cpu_server.queue(workflow)
    while cpu_server.get("/prompt")["exec_info"]["queue_remaining"]:
        cpu_server.interrupt()
        time.sleep(0.1)
    _, _, accepted, _, outputs = cpu_server.get(f"/history/{prompt_id}")[prompt_id]["prompt"]
    assert accepted.keys() == workflow.keys()
    assert len(outputs) == 2


def run_script(server, workflow, tmp_path, *options):
    path = tmp_path / "workflow.json"
    path.write_text(json.dumps(workflow))
    command = [
        sys.executable,
        ROOT / "examples" / "queue_workflow.py",
        path,
        "--server",
        server.url,
        *options,
    ]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_script_prints_the_statistics(harness, server, models, tmp_path):
    name = models.model("flux_tiny", "fp8")
    graph = harness.Graph()
    graph.stats(graph.sample(graph.watermark(graph.model(name), gb=2**-8), harness.Sampling()))
    assert f"{name}: 64 of" in run_script(server, graph.nodes, tmp_path).stdout

    graph.nodes.popitem()
    graph.record(harness.Link(str(len(graph.nodes))))
    without_the_node = json.loads(run_script(server, graph.nodes, tmp_path, "--json").stdout)
    assert [model["name"] for model in without_the_node["models"]] == [name]


@pytest.mark.parametrize(
    ("workflow", "words"), [({"nodes": []}, "Export (API)"), (api_form("image"), "ae.safetensors")]
)
def test_the_script_says_why_a_workflow_cannot_run(cpu_server, tmp_path, workflow, words):
    done = run_script(cpu_server, workflow, tmp_path)
    assert done.returncode == 1
    assert words in done.stderr


def test_every_input_has_a_tooltip_and_a_line_on_its_help_page(cpu_server):
    nodes = {name: n for name, n in cpu_server.get("/object_info").items() if n["category"] == "paged_quant"}
    assert set(nodes) == {page.stem for page in (ROOT / "web" / "docs").glob("*.md")}
    for name, node in nodes.items():
        page = (ROOT / "web" / "docs" / f"{name}.md").read_text(encoding="utf-8")
        assert node["description"], name
        for key, (_, options) in {**node["input"]["required"], **node["input"].get("optional", {})}.items():
            assert options.get("tooltip"), (name, key)
            assert f"`{key}`" in page, (name, key)
