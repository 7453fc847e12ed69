"""The panel and the nodes in the real ComfyUI frontend."""

import io
import json
from urllib.parse import quote

import pytest

from paged_quant.tests.released.releases import RELEASES, label, recorded
from paged_quant.tests.web.driving import (
    PANEL_TAB,
    PROMPT,
    SAVED,
    SET_WIDGETS,
    add_alone,
    close_toasts,
    exported,
    load,
    run,
    set_setting,
)
from paged_quant.tests.web.examples import (
    NAMES,
    ROOT,
    api_form,
    blueprints,
    skip_if_too_new,
    ui_form,
)
from paged_quant.tests.web.samples import BLOCKS
from paged_quant.tests.web.samples import model as sample_model
from paged_quant.workflows import swap_loaders
from paged_quant.workflows.loaders import DEFAULTS

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = pytest.mark.comfy

Image = pytest.importorskip("PIL.Image")


def without_defaults(prompt):
    for node in prompt.values():
        node["inputs"] = {key: value for key, value in node["inputs"].items() if value != DEFAULTS.get(key)}
    return prompt


@pytest.mark.parametrize("name", NAMES)
def test_an_examples_two_forms_are_one_workflow_with_a_thumbnail(page, cpu_server, name):
    skip_if_too_new(cpu_server, name)
    load(page, ui_form(name))
    assert exported(page) == api_form(name)
    thumbnail = page.request.get(
        f"{cpu_server.url}/api/workflow_templates/{quote(f'{ROOT.name}/{NAMES[name]}')}.jpg"
    )
    assert Image.open(io.BytesIO(thumbnail.body())).size == (400, 400)


@pytest.mark.parametrize(
    "path", [path for release in RELEASES for path in sorted(release.glob("workflows/*.json"))], ids=label
)
def test_a_released_example_still_opens_as_the_prompt_that_it_was(page, path):
    """test_released.py runs those prompts. An input that is newer than the workflow has its default."""
    load(page, recorded(path))
    prompts = [without_defaults(recorded(other)) for other in path.parent.glob("api/*")]
    assert without_defaults(exported(page)) in prompts


def test_a_stock_blueprint_runs_on_the_pack_after_one_click_and_is_saved_unchanged(
    page, panel, server, comfy_path, small_files
):
    blueprint = blueprints(comfy_path)["Text to Image (Z-Image-Turbo)"]
    load(page, blueprint, small_files | {1024: 32, 8: 1, "randomize": "fixed"})
    page.evaluate("""() => {
        const [blueprint] = app.graph.nodes;
        const save = LiteGraph.createNode("SaveImage");
        app.graph.add(save);
        blueprint.connect(0, save, 0);
    }""")
    before, prompt = json.loads(page.evaluate(SAVED)), json.loads(page.evaluate(PROMPT))
    panel.get_by_role("button", name="Run my workflows on PagedQuant").click()
    page.wait_for_function("app.extensionManager.setting.get('PagedQuant.take_over')")

    server.post("/history", {"clear": True})
    run(page)
    names = [small_files["z_image_turbo_bf16.safetensors"], small_files["qwen_3_4b.safetensors"]]
    for name in names:
        expect(page.locator(".pq-model", has_text=name).locator(".pq-resident").first).to_be_visible(
            timeout=120_000
        )
    page.wait_for_function("Object.values(app.nodeOutputs).some((output) => output.images)")
    (saved,) = page.evaluate("Object.values(app.nodeOutputs).flatMap((output) => output.images ?? [])")
    picture = Image.open(server.output_folder / saved["filename"]).info
    assert json.loads(picture["prompt"]) == prompt
    assert "UNETLoader" in picture["workflow"] and "Quant" not in picture["workflow"]
    after = json.loads(page.evaluate(SAVED))
    assert after["definitions"] == before["definitions"] and after["nodes"][0] == before["nodes"][0]

    set_setting(page, "PagedQuant.take_over", False)
    expect(page.locator(".pq-switch").get_by_role("switch")).not_to_be_checked()
    assert not server.get("/paged_quant/switch")["take_over"]


def test_doctor_runs_from_the_panel_with_the_switchs_matmul_and_fits_it(panel, server):
    server.post("/paged_quant/switch", {"take_over": True, "matmul": "exact"})
    doctor = panel.locator(".pq-doctor")
    doctor.get_by_role("button").click()
    report = doctor.locator(".pq-report")
    expect(report).to_contain_text("a trial page was mapped", timeout=300_000)
    expect(report).to_contain_text("Kernels, with matmul=exact")
    expect(doctor.locator("p").first).to_have_text("Not run: the kernels' times (there is no NVIDIA card).")
    assert report.evaluate("it => it.scrollWidth <= it.clientWidth")


@pytest.mark.parametrize("name", ["Text to Image (Flux.1 Dev)", "Canny to Video (LTX 2.0)"])
def test_the_commands_swap_the_open_graph_in_a_new_tab_and_back(page, comfy_path, name):
    def swap(to):
        page.evaluate("id => app.extensionManager.command.execute(id)", f"PagedQuant.SwapTo.{to}")
        assert page.evaluate("app.extensionManager.workflow.activeWorkflow.filename").endswith(f"-{to}")
        return exported(page)

    load(page, blueprints(comfy_path)[name])
    stock, tabs = exported(page), page.evaluate("app.extensionManager.workflow.openWorkflows.length")
    paged, expected = swap("paged"), swap_loaders(stock, "paged")
    assert expected.count >= 2 and paged.keys() == stock.keys()
    for key, node in expected.workflow.items():
        assert paged[key]["class_type"] == node["class_type"]
        assert node["inputs"].items() <= paged[key]["inputs"].items()
    assert swap("stock") == stock
    assert page.evaluate("app.extensionManager.workflow.openWorkflows.length") == tabs + 2
    close_toasts(page)


def test_the_search_finds_the_loader_and_no_stand_in(page):
    add_alone(page, "Note")
    # The canvas ignores a double click whose two presses have one time stamp, as a script's can.
    page.evaluate("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
    search = page.get_by_role("dialog")
    for words in ("paged", "gguf", "fp8", "unet", "Load Diffusion Model"):
        search.get_by_placeholder("Add a node").fill("zzzzzz")
        expect(search.get_by_role("option")).to_have_count(0)
        search.get_by_placeholder("Add a node").fill(words)
        expect(search.get_by_role("option").filter(has_text="Load Quantized Model")).to_have_count(1)
        expect(search).not_to_contain_text("(PagedQuant)")
    page.keyboard.press("Escape")
    # While it fades, its mask would take the next test's clicks.
    expect(search).to_have_count(0)


def test_a_size_is_kept_as_typed_and_the_arrows_skip_the_gap_below_zero(page, vue_nodes):
    add_alone(page, "SetVRAMWatermark")
    field = page.locator(".lg-node")

    def click(part):
        if vue_nodes:
            field.get_by_test_id(part).first.click()
            return
        page.wait_for_function("node.widgets[0].last_y")
        across = {"decrement": "22", "middle": "node.size[0] / 2", "increment": "node.size[0] - 22"}[part]
        point = (
            f"app.canvasPosToClientPos([node.pos[0] + {across}, node.pos[1] + node.widgets[0].last_y + 10])"
        )
        page.mouse.click(*page.evaluate(point))

    def value():
        return next(iter(exported(page).values()))["inputs"]["watermark_gb"]

    for part, expected in (("increment", 0), ("decrement", -1)):
        click(part)
        assert value() == expected
    if not vue_nodes:
        click("middle")
    box = field.locator("input").first if vue_nodes else page.locator(".graphdialog input")
    box.fill("0.125")
    box.press("Enter")
    assert value() == 0.125
    for expected in (0, -1):
        click("decrement")
        assert value() == expected


def test_the_map_on_the_node_says_which_blocks_are_fused(page):
    add_alone(page, "VBARStats")
    snapshot = {"models": [sample_model(blocks=BLOCKS)], "advice": {"limit": "unknown", "text": ""}}
    page.evaluate("snapshot => void (app.nodeOutputs = { [node.id]: { vbar_stats: [snapshot] } })", snapshot)
    blocks = page.locator(".pq-compact .pq-blocks:visible")
    expect(blocks).to_contain_text("22 of 23 blocks fused")
    expect(blocks).to_contain_text("single_blocks.3 (another pack has replaced or skipped it)")


def test_the_panel_and_the_map_name_the_attention_that_the_loader_chose(page, panel, small_files):
    load(page, ui_form("image"), small_files)
    page.evaluate(SET_WIDGETS, ["LoadQuantizedModel", {"attention": "int8"}])
    page.evaluate(SET_WIDGETS, ["LoadQuantizedCLIP", {"type": "stable_diffusion"}])
    page.evaluate(SET_WIDGETS, ["EmptySD3LatentImage", {"width": 512, "height": 512}])
    page.evaluate(SET_WIDGETS, ["KSampler", {"steps": 1}])
    page.evaluate(
        "for (const type of ['SaveImage', 'VAEDecode']) app.graph.findNodesByType(type)[0].mode = 2"
    )
    run(page)
    for place in (".pq-compact", ".pq-model"):
        attention = page.locator(f"{place} .pq-attention", has_text="int8 in 6 layers")
        expect(attention).to_contain_text(
            "int8 twin: double_blocks.0-1, single_blocks.0-3 (error", timeout=120_000
        )


def test_a_map_in_a_subgraph_survives_a_change_of_tab_and_its_tip_is_whole(
    page, server, small_files, vue_nodes
):
    add_alone(page, "VBARStats")
    page.evaluate(
        """name => {
            const loader = LiteGraph.createNode("LoadQuantizedModel");
            app.graph.add(loader);
            loader.widgets[0].value = name;
            loader.connect(0, node, 0);
            app.graph.convertToSubgraph(new Set([loader, node]));
        }""",
        small_files["flux1-dev-fp8.safetensors"],
    )
    run(page)
    page.wait_for_function("Object.values(app.nodeOutputs).some((output) => output.vbar_stats)")
    page.evaluate("""async () => {
        const tab = app.extensionManager.workflow.activeWorkflow;
        await app.extensionManager.command.execute("Comfy.NewBlankWorkflow");
        await app.loadGraphData(JSON.parse(JSON.stringify(tab.activeState)), true, true, tab);
        app.canvas.openSubgraph(app.graph.nodes[0].subgraph, app.graph.nodes[0]);
    }""")
    cells = page.locator(".pq-compact:visible .pq-grid > i")
    cells.first.hover()
    tip = page.locator(".pq-tip:visible")
    expect(tip.locator(".pq-layer").first).to_be_visible()
    assert tip.evaluate("""tip => {
        tip.style.pointerEvents = "auto";
        const { left, right, top, bottom } = tip.getBoundingClientRect();
        const corners = [left + 9, right - 9].flatMap((x) => [top + 9, bottom - 9].map((y) => [x, y]));
        return corners.every((corner) => tip.contains(document.elementFromPoint(...corner)));
    }""")


def test_pages_fill_and_go_when_the_watermark_is_lowered(page, panel, server, small_files):
    server.post("/history", {"clear": True})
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
            expect(place.locator(".pq-grid :is(.pq-streamed, .pq-cached)")).to_have_count(
                pages - (resident or pages)
            )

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


def test_the_conversion_examples_reports_fit_and_stay_true(page, server, small_files, vue_nodes):
    load(page, ui_form("conversion"), small_files)
    run(page)
    views = page.locator(".pq-node:visible")
    saved = views.filter(has_text="flux1-dev-int8_0000").locator(".pq-report")
    expect(saved).to_contain_text("int8_convrot", timeout=120_000)
    expect(views.filter(has_text=small_files["flux1-dev.safetensors"])).to_contain_text("bfloat16")
    assert saved.inner_text().startswith("Wrote ")
    assert saved.evaluate("it => it.scrollWidth <= it.clientWidth && it.scrollHeight > it.clientHeight")
    scale = page.evaluate("app.canvas.ds.scale")
    saved.hover()
    page.mouse.wheel(0, 120)
    page.wait_for_function("it => it.scrollTop > 0", arg=saved.element_handle(), timeout=30_000)
    assert page.evaluate("app.canvas.ds.scale") == scale
    expect(views.locator(".pq-age:visible")).to_have_count(0)

    page.evaluate(SET_WIDGETS, ["SaveQuantizedModel", {"skip_layers": "misspelt"}])
    page.evaluate(SET_WIDGETS, ["InspectCheckpoint", {"file": "diffusion_models/deleted.safetensors"}])
    run(page)
    expect(views.filter(has_text="matches no layer")).not_to_contain_text("Wrote")
    expect(views.filter(has_text="bfloat16").locator(".pq-age")).to_be_visible()
    page.keyboard.press("Escape")
