"""What the real frontend shows stays true with several tabs, slow answers and hasty hands."""

import re

import pytest

from paged_quant.tests.web.driving import SET_WIDGETS, add_alone, exported, load, run
from paged_quant.tests.web.examples import api_form, blueprints, ui_form

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = pytest.mark.comfy

TAB_COUNT = "app.extensionManager.workflow.openWorkflows.length"


def keep_tab(page, name):
    page.evaluate("name => void (window[name] = app.extensionManager.workflow.activeWorkflow)", name)


def return_to(page, name):
    page.evaluate(
        """async name => {
            const tab = window[name];
            await app.loadGraphData(JSON.parse(JSON.stringify(tab.activeState)), true, true, tab);
        }""",
        name,
    )


def inspect(page, file):
    """A new tab. Its node has the same id as that of any other such tab."""
    add_alone(page, "InspectCheckpoint")
    page.evaluate(SET_WIDGETS, ["InspectCheckpoint", {"file": f"diffusion_models/{file}"}])


def test_a_report_that_arrives_before_the_prompts_answer_is_shown(page, server, small_files, vue_nodes):
    def answer_late(route):
        answer = route.fetch()
        while not server.get(f"/history/{answer.json()['prompt_id']}"):
            page.wait_for_timeout(50)
        page.wait_for_timeout(300)
        route.fulfill(response=answer)

    inspect(page, small_files["flux1-dev.safetensors"])
    page.route("**/api/prompt", answer_late, times=1)
    run(page)
    expect(page.locator(".pq-report:visible")).to_contain_text("takes this file")
    expect(page.locator(".pq-age:visible")).to_have_count(0)


@pytest.mark.parametrize("fails", [False, True], ids=["a report", "an error"])
def test_a_result_goes_to_the_tab_that_queued_it(page, server, models, small_files, tmp_path, fails):
    report, own = page.locator(".pq-report:visible"), small_files["flux1-dev.safetensors"]
    inspect(page, own)
    run(page)
    expect(report).to_contain_text(own)
    keep_tab(page, "earlier")

    other = models.root / "diffusion_models" / "other.safetensors"
    other.write_bytes(b"")
    inspect(page, other.name)
    keep_tab(page, "queueing")
    blocker = server.queue(
        {"1": {"class_type": "ProbeWaitForFile", "inputs": {"path": str(tmp_path / "go")}}}
    )
    try:
        with page.expect_response("**/api/prompt") as queued:
            run(page)
        return_to(page, "earlier")
        if fails:
            other.unlink()
    finally:
        (tmp_path / "go").touch()
    server.wait(blocker)
    while not server.get(f"/history/{queued.value.json()['prompt_id']}"):
        page.wait_for_timeout(50)
    page.wait_for_timeout(500)
    expect(report).to_contain_text(own)
    expect(page.locator(".pq-age:visible")).to_have_count(0)
    return_to(page, "queueing")
    expect(report).to_contain_text("is not in models" if fails else "the file is empty")
    return_to(page, "earlier")
    expect(report).to_contain_text(own)
    page.keyboard.press("Escape")


def test_a_damaged_file_is_named_at_once_and_in_the_panel(page, panel, server, models, small_files):
    (models.root / "diffusion_models" / "damaged.safetensors").write_bytes(b"")
    load(page, ui_form("conversion"), small_files)
    page.evaluate(SET_WIDGETS, ["LoadQuantizedModel", {"unet_name": "damaged.safetensors"}])
    run(page)
    message = "damaged.safetensors: the file is empty"
    expect(panel.locator(".pq-callout:visible")).to_contain_text(message)
    expect(page.get_by_text("PagedQuant cannot use a file").first).to_be_visible()
    page.keyboard.press("Escape")


def test_a_prefix_may_quote_a_date_and_a_widget(page, small_files):
    load(page, ui_form("conversion"), small_files)
    page.evaluate(
        SET_WIDGETS, ["SaveQuantizedModel", {"filename_prefix": "%date:yyyy%-%LoadQuantizedModel.matmul%"}]
    )
    (saver,) = [node for node in exported(page).values() if node["class_type"] == "SaveQuantizedModel"]
    assert re.fullmatch(r"\d{4}-auto", saver["inputs"]["filename_prefix"])


def test_a_double_click_inside_a_subgraph_opens_one_true_copy(page, panel, server, comfy_path):
    server.post("/paged_quant/switch", {"take_over": True, "matmul": "fast"})
    page.evaluate("async prompt => void (await app.loadApiJson(prompt, 'from a script'))", api_form("video"))
    page.wait_for_timeout(500)
    load(page, blueprints(comfy_path)["Text to Image (Flux.1 Dev)"])
    stock, tabs = exported(page), page.evaluate(TAB_COUNT)
    page.evaluate("app.canvas.openSubgraph(app.graph.nodes[0].subgraph, app.graph.nodes[0])")
    panel.get_by_role("button", name="Swap Loaders to PagedQuant").dblclick()
    expect(page.get_by_text("loaders swapped, in a new tab").first).to_be_visible()
    page.wait_for_timeout(1500)
    paged = exported(page)
    assert paged.keys() == stock.keys() and page.evaluate(TAB_COUNT) == tabs + 1
    assert [node["inputs"]["matmul"] for node in paged.values() if "Quantized" in node["class_type"]] == [
        "fast"
    ] * 3


def test_typing_in_a_menu_fires_no_shortcut(page, panel, server):
    server.post("/paged_quant/switch", {"take_over": True})
    menu = panel.get_by_role("combobox", name="attention")
    # Elsewhere these open the assets, the workflows, the nodes and the models, in the panel's place.
    for key in "awnm":
        menu.press(key)
    page.wait_for_timeout(1200)
    with page.expect_response("**/paged_quant/switch"):
        menu.press("e")
    assert server.get("/paged_quant/switch")["attention"] == "exact"
