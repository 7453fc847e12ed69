"""The panel and the nodes in the real ComfyUI frontend."""

import importlib.util
import json
from urllib.parse import urlparse

import pytest

from paged_quant.tests.web.examples import NAMES, api_form, ui_form

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = [
    pytest.mark.comfy,
    pytest.mark.skipif(not importlib.util.find_spec("comfyui_frontend_package"), reason="needs the frontend"),
]

PANEL_TAB = ".paged-quant-tab-button"
SET_WIDGETS = """([type, values]) => {
    for (const widget of app.graph.findNodesByType(type)[0].widgets) {
        if (widget.name in values) widget.value = values[widget.name];
    }
}"""


@pytest.fixture(scope="module")
def frontend(browser, cpu_server):
    cpu_server.post("/settings", {"Comfy.TutorialCompleted": True})
    page = browser.new_page(viewport={"width": 1600, "height": 1000})
    page.set_default_timeout(120_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(f"{error} {error.stack}"))
    page.on("console", lambda line: line.type == "error" and errors.append(f"{line.text} {line.location}"))
    page.route(lambda url: urlparse(url).hostname != "127.0.0.1", lambda route: route.abort())
    page.goto(cpu_server.url)
    page.wait_for_selector(PANEL_TAB)
    # The frontend opens a workflow of its own, which would replace one loaded too early.
    page.wait_for_function("app.extensionManager.workflow.activeWorkflow && !app.extensionManager.spinner")
    yield page, errors
    page.close()


@pytest.fixture
def page(frontend):
    page, errors = frontend
    yield page
    ours = [error for error in errors if any(mark in error for mark in ("/extensions/", "paged_quant"))]
    errors.clear()
    assert ours == []


def load(page, workflow, files=None):
    for node in workflow["nodes"] if files else ():
        node["widgets_values"] = [files.get(value, value) for value in node.get("widgets_values", [])]
    page.evaluate("workflow => app.loadGraphData(workflow).then(() => null)", workflow)


@pytest.mark.parametrize("name", NAMES)
def test_an_examples_two_forms_are_one_workflow(page, name):
    load(page, ui_form(name))
    exported = json.loads(page.evaluate("async () => JSON.stringify((await app.graphToPrompt()).output)"))
    for node in exported.values():
        del node["_meta"]
    assert exported == api_form(name)


def test_pages_fill_and_go_when_the_watermark_is_lowered(page, server, small_files):
    server.post("/history", {"clear": True})
    page.click(PANEL_TAB)
    panel = page.locator(".pq-panel")
    expect(panel.locator(".pq-empty")).to_be_visible()

    load(page, ui_form("image"), small_files)
    page.evaluate(SET_WIDGETS, ["LoadQuantizedCLIP", {"type": "stable_diffusion"}])
    page.evaluate(SET_WIDGETS, ["EmptySD3LatentImage", {"width": 32, "height": 32}])
    page.evaluate(SET_WIDGETS, ["KSampler", {"steps": 2}])
    name = small_files["flux1-dev-fp8.safetensors"]
    model = panel.locator(".pq-model", has_text=name)
    on_node = page.locator(".pq-compact", has_text=name)

    def run_and_expect(resident):
        page.get_by_test_id("queue-button").click()
        expect(on_node).to_be_visible(timeout=120_000)
        pages = on_node.locator(".pq-grid > i").count()
        for place in (model, on_node):
            expect(place.locator(".pq-grid .pq-resident")).to_have_count(resident or pages)
            expect(place.locator(".pq-grid .pq-streamed")).to_have_count(pages - (resident or pages))

    run_and_expect(resident=None)
    page.evaluate(SET_WIDGETS, ["SetVRAMWatermark", {"watermark_gb": 32 * 65536 / 2**30}])
    run_and_expect(resident=32)
    expect(model.locator(".pq-marks")).to_contain_text("2 MiB (your cap)")
    expect(model.locator(".pq-evictions li").first).to_contain_text("watermark")

    model.locator(".pq-grid > i").nth(60).hover()
    expect(model.locator(".pq-tip")).to_contain_text("_blocks.")
    expect(model.locator(".pq-tip")).to_contain_text("float8_e4m3fn")

    model.get_by_role("button", name="Release").click()
    expect(model.locator(".pq-grid > :not(.pq-absent)")).to_have_count(0)
    assert {entry["status"]["status_str"] for entry in server.get("/history").values()} == {"success"}

    page.click(PANEL_TAB)
    expect(panel).to_have_count(0)
    page.wait_for_timeout(700)
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.wait_for_timeout(1600)
    assert [url for url in asked if "/paged_quant/stats" in url] == []


def test_the_conversion_example_shows_its_reports(page, server, small_files):
    load(page, ui_form("conversion"), small_files)
    page.get_by_test_id("queue-button").click()
    reports = page.locator(".pq-report:visible")
    expect(reports.filter(has_text="flux1-dev-int8_00001_")).to_contain_text("int8_convrot", timeout=120_000)
    expect(reports.filter(has_text=small_files["flux1-dev.safetensors"])).to_contain_text("bfloat16")
