"""Compare with stock in a real server: its routes, the command, and the panel."""

import importlib.util
import io
import json
import shutil
import signal
import subprocess
import sys
import time
import wave
from urllib.error import HTTPError
from urllib.parse import urlparse
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import safetensors.torch

from paged_quant.cli.main import main
from paged_quant.nodes.compare.words import unsteadiness
from paged_quant.tests.web.driving import PANEL_TAB, PROMPT, load, set_setting
from paged_quant.tests.web.examples import ROOT, blueprints, ui_form
from paged_quant.tests.web.pack_server import painting, server_with

pytestmark = pytest.mark.comfy

Image = pytest.importorskip("PIL.Image")

ROUTE = "/paged_quant/compare"
SECRET = "a lighthouse"


@pytest.fixture(scope="module")
def server(comfy_path, models, tmp_path_factory):
    with server_with([], comfy_path, models, tmp_path_factory.mktemp("compare")) as running:
        yield running


def state_when(server, condition):
    deadline = time.monotonic() + 300
    while not condition(state := server.get(ROUTE)):
        assert time.monotonic() < deadline, state
        time.sleep(0.1)
    return state


def finished(server):
    return state_when(server, lambda state: state["status"] != "running")


def compare(server, graph, **request):
    server.post(ROUTE, {"prompt": graph.nodes, **request})
    state = finished(server)
    assert state["status"] == "done", (state, server.log()[-4000:])
    return state


def refusal(server, route, body):
    with pytest.raises(HTTPError) as caught:
        server.post(route, body)
    return caught.value.code, json.load(caught.value)["error"]


def media(server, state, side, result=0, frame=0):
    url = f"{server.url}{ROUTE}/{state['id']}/{side}/{result}/{frame}"
    return io.BytesIO(build_opener(ProxyHandler({})).open(url).read())


def save(graph, picture):
    graph.add("SaveImage", images=picture, filename_prefix="compared")
    return graph


def endless(models):
    graph, picture = painting(models)
    return save(graph, graph.add("ProbeUntilInterrupted", image=picture))


def is_in_the_endless_node(state):
    return state and state["progress"] and state["progress"]["value"] == 3


def leaves_nothing(server):
    queue = server.get("/queue")
    return not (queue["queue_running"] or queue["queue_pending"] or server.get("/history"))


def test_both_sides_run_past_the_cache_and_show_what_a_run_would_save(server, models):
    folder = models.root / "diffusion_models" / "private"
    folder.mkdir()
    shutil.copy(folder.parent / models.model("flux_tiny", "int8"), folder / "model.safetensors")
    (name,) = [each for each in server.get("/models/diffusion_models") if "private" in each]
    graph, picture = painting(models, unet_name=name)
    graph.nodes[picture.node]["_meta"] = {"title": SECRET}
    passed_on = graph.add("SaveImage", images=picture, filename_prefix="halfway")
    file, _ = server.run(save(graph, passed_on)).ui("images")
    server.post("/history", {"clear": True})
    files, switch = sorted(server.output_folder.rglob("*")), server.get("/paged_quant/switch")

    state = compare(server, graph)
    stock, ours = state["sides"]
    for side in (stock, ours):
        first, later = (
            {node["type"]: node["stage"] for node in side[run]["nodes"]} for run in ("first", "next")
        )
        assert later == {"KSampler": "Sampling", "VAEDecode": "VAE"}
        assert first.items() >= (later | {"UNETLoader": "Loading", "VAELoader": "Loading"}).items()
        assert side["next"]["seconds"] in side["next"]["all_seconds"] and side["next"]["ram_bytes"] > 0
        assert side["warnings"] == unsteadiness(side["label"], side["first"], side["next"])
        assert side["results"][0]["repeat"]["level"] == "same"
    assert ours["ratio"] == stock["next"]["seconds"] / ours["next"]["seconds"]
    expected, shown = Image.open(server.output_folder / file["filename"]), Image.open(media(server, state, 0))
    assert np.array_equal(shown, expected)
    error = np.square(np.asarray(Image.open(media(server, state, 1)), float) - shown).mean()
    assert ours["distance"]["psnr"] == pytest.approx(10 * np.log10(255**2 / error))

    assert leaves_nothing(server) and sorted(server.output_folder.rglob("*")) == files
    assert server.get("/paged_quant/switch") == switch
    assert ours["verdict"] in state["report"] and "model.safetensors" in state["report"]
    assert not any(word in state["report"] for word in (SECRET, "private", "/", "\\"))

    offers = {offer["label"]: offer["settings"] for offer in state["offers"]}
    assert offers["exact"] == {"matmul": "exact", "attention": "exact"} and "auto" not in offers
    server.post(f"{ROUTE}/{state['id']}/try", {"settings": offers["exact"]})
    tried = finished(server)
    assert tried["sides"][:2] == state["sides"] and tried["sides"][2]["label"] == "PagedQuant, exact"
    assert [offer["label"] for offer in tried["offers"]] == [label for label in offers if label != "exact"]
    # Each try has a table of its own, so that the report never grows wider than the panel.
    assert tried["report"].count("Next run") == 2
    layers = server.get(f"/paged_quant/layers/{server.stats()['models'][-1]['id']}")["layers"]
    assert any("matmul is exact" in layer["reason"] for layer in layers)

    server.post(f"{ROUTE}/{state['id']}/try", {"settings": offers["sparse attention"]})
    sparse = finished(server)["sides"][3]
    assert sparse["settings"] == {"matmul": "auto", "attention": "sparse"}
    assert any("made no layer sparse: the first fifth" in warning for warning in sparse["warnings"])

    assert server.post(f"{ROUTE}/{state['id']}/discard", {}) is None
    assert not list((server.base / "temp").rglob("*.npy"))


def test_our_own_nodes_get_a_stock_form_and_a_clip_keeps_its_frames_and_sound(server, models):
    graph, picture = painting(
        models, "LoadQuantizedModel", unet_name=models.model("flux_tiny"), matmul="exact"
    )
    (sampler,) = [node for node in graph.nodes.values() if node["class_type"] == "KSampler"]
    sampler["inputs"]["model"] = graph.watermark(sampler["inputs"]["model"], gb=0)
    frames = graph.add("RepeatImageBatch", image=graph.stats(picture), amount=3)
    sound = graph.add("EmptyAudio", duration=0.5, sample_rate=8000, channels=2)
    clip = graph.add("CreateVideo", images=frames, fps=6.0, audio=sound)
    graph.add("SaveVideo", video=clip, filename_prefix="compared", format="auto", codec="auto")

    state = compare(server, graph)
    stock, ours = state["sides"]
    assert {node["type"] for node in stock["first"]["nodes"]} & {"UNETLoader", "SetVRAMWatermark"} == {
        "UNETLoader"
    }
    assert ours["label"] == "PagedQuant, exact matmul" and "Watermark" in str(ours["first"]["nodes"])
    kinds = [(result["kind"], result["shape"], result["rate"]) for result in ours["results"]]
    assert kinds == [("clip", [3, 32, 32, 3], 6), ("sound", [1, 2, 4000], 8000)]
    assert ours["distance"]["level"] in ("same", "invisible")
    assert Image.open(media(server, state, 1, 0, 2)).size == (32, 32)
    with wave.open(media(server, state, 1, 1)) as heard:
        assert heard.getparams()[:4] == (2, 2, 8000, 4000)
    with pytest.raises(HTTPError, match="404"):
        media(server, state, 1, 0, 3)


@pytest.mark.parametrize("last", ["ImageToMask", "GetImageSize"])
def test_a_mask_is_compared_as_a_picture_and_of_other_things_only_the_times_are(server, models, last):
    graph, picture = painting(models)
    is_mask = last == "ImageToMask"
    graph.add(last, image=picture, **({"channel": "red"} if is_mask else {}))
    state = compare(server, graph)
    ours = state["sides"][1]
    assert [result["shape"] for result in ours["results"]] == [[1, 32, 32, 1]] * is_mask
    assert ours["ratio"] and ("Only the times are compared" in state["report"]) != is_mask
    if is_mask:
        assert Image.open(media(server, state, 1)).mode == "L"


def test_a_workflow_that_does_not_repeat_itself_is_told_so_and_paid_nodes_need_consent(server, models):
    graph, picture = painting(models)
    save(graph, graph.add("ProbeChance", image=graph.add("ProbePaid", image=picture)))
    before = server.get(ROUTE)
    code, words = refusal(server, ROUTE, {"prompt": graph.nodes})
    assert code == 402 and "ProbePaid (node" in words and server.get(ROUTE) == before
    state = compare(server, graph, allow_paid=True)
    assert "Stock does not repeat itself" in state["report"]
    assert refusal(server, f"{ROUTE}/{state['id']}/try", {"settings": {"matmul": "fast"}})[0] == 402


def test_a_failure_of_stock_is_a_finding_whose_message_stays_out_of_the_report(server, models):
    graph, picture = painting(models)
    state = compare(server, save(graph, graph.add("ProbeOnlyPaged", image=picture, model=["1", 0])))
    stock, ours = state["sides"]
    assert (
        SECRET in stock["error"]["message"] and ours["verdict"] == "PagedQuant finished, and stock did not."
    )
    assert "MemoryError in ProbeOnlyPaged" in state["report"] and SECRET not in state["report"]
    assert Image.open(media(server, state, 1)).size == (32, 32) and leaves_nothing(server)


def test_a_gguf_file_without_its_pack_has_no_stock_run_and_the_missing_node_is_named(server, models):
    models.draft("flux_tiny", "q4_0")()
    name = models.path("flux_tiny", "q4_0").name
    stock, ours = compare(server, save(*painting(models, "LoadQuantizedModel", unet_name=name)))["sides"]
    assert "UnetLoaderGGUF" in stock["error"]["message"] and ours["next"] and ours["ratio"] is None


@pytest.mark.parametrize("how", ["its own button", "the host's button"])
def test_cancelling_stops_the_comparison_and_spares_the_users_prompt(server, models, how):
    server.post(ROUTE, {"prompt": endless(models).nodes})
    state = state_when(server, is_in_the_endless_node)
    expected = {"side": "PagedQuant", "activity": "First run", "node": "ProbeUntilInterrupted", "max": 10}
    assert state["progress"].items() >= expected.items()
    assert refusal(server, ROUTE, {"prompt": endless(models).nodes})[0] == 409
    users = server.queue({"1": {"class_type": "ProbeIdle", "inputs": {"nonce": how}}})
    server.post(f"{ROUTE}/{state['id']}/cancel" if how == "its own button" else "/interrupt", {})
    assert finished(server)["status"] == "cancelled"
    server.wait(users)
    assert list(server.get("/history")) == [users]
    server.post("/history", {"clear": True})


def test_what_cannot_be_compared_is_refused_before_anything_is_unloaded(server, models):
    graph, picture = painting(models, "LoadQuantizedModel", unet_name=models.model("flux_tiny"))
    server.run(save(graph, picture))
    server.post("/history", {"clear": True})
    absent = save(*painting(models, "LoadQuantizedModel", unet_name="absent.safetensors"))
    for body, words in [
        ([], "must be objects"),
        ({}, "no workflow"),
        ({"prompt": ui_form("image")}, "Export (API)"),
        ({"prompt": {"1": {"inputs": {}}}}, "Node 1 has no class_type"),
        ({"prompt": graph.nodes | {"99": {"class_type": "Absent"}}}, "has no Absent (node 99)"),
        ({"prompt": {"1": graph.nodes["1"]}}, "makes nothing"),
        (
            {"prompt": save(*painting(models, unet_name="absent.safetensors")).nodes},
            "does not list its unet_name",
        ),
        ({"prompt": absent.nodes}, "LoadQuantizedModel (node 1): Value not in list"),
        ({"prompt": graph.nodes, "settings": {"matmul": "quick"}}, "Choose one of"),
        ({"prompt": graph.nodes, "settings": {"take_over": False}}, "Leave it out"),
    ]:
        code, error = refusal(server, ROUTE, body)
        assert code == 400 and words in error
    assert refusal(server, f"{ROUTE}/unknown/cancel", {})[0] == 404
    assert any(model["resident_bytes"] for model in server.stats()["models"])


def test_the_command_prints_the_report_and_writes_each_sides_picture(server, models, tmp_path, capsys):
    (path := tmp_path / "portrait.json").write_text(json.dumps({"prompt": save(*painting(models)).nodes}))
    command = ["compare", str(path), "--server", server.url, "--output", str(tmp_path / "sides")]
    assert main([*command, "--try", "quick"]) == 1
    assert "Choose from: auto, " in capsys.readouterr().err
    assert main([*command, "--try", "fast", "--try", "fast"]) == 0
    printed = capsys.readouterr()
    assert printed.out == server.get(ROUTE)["report"] + "\n"
    assert printed.err.count("--try fast was left out") == 1
    sizes = {file.name: Image.open(file).size for file in (tmp_path / "sides").iterdir()}
    assert sizes == dict.fromkeys(
        ["1-stock.png", "1-pagedquant.png", "1-pagedquant-fast-matmul.png"], (32, 32)
    )
    assert main(command) == 1 and "never overwritten" in capsys.readouterr().err


def test_the_command_fails_if_the_pack_does_and_says_why(server, models, tmp_path, capsys):
    source = models.root / "diffusion_models" / models.model("flux_tiny")
    tensors = safetensors.torch.load_file(source)
    del tensors["single_blocks.1.linear2.bias"], tensors["single_blocks.1.linear2.weight"]
    safetensors.torch.save_file(tensors, source.with_name("gappy.safetensors"))
    graph = save(*painting(models, unet_name="gappy.safetensors"))
    (path := tmp_path / "portrait.json").write_text(json.dumps(graph.nodes))
    assert main(["compare", str(path), "--server", server.url, "--json"]) == 1
    printed = capsys.readouterr()
    assert (
        json.loads(printed.out)["sides"][1]["outcome"] == "failed"
        and "single_blocks.1.linear2" in printed.err
    )
    assert main(["compare", str(path), "--server", f"{server.url}/elsewhere"]) == 1
    assert "check --server" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="needs a signal to one process")
def test_ctrl_c_in_the_command_cancels_on_the_server(server, models, tmp_path):
    (path := tmp_path / "endless.json").write_text(json.dumps(endless(models).nodes))
    command = [sys.executable, ROOT, "compare", path, "--server", server.url]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline().startswith(b"PagedQuant: ")
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130
    assert finished(server)["status"] == "cancelled" and leaves_nothing(server)


@pytest.fixture(scope="module")
def page(browser, server):
    if not importlib.util.find_spec("comfyui_frontend_package"):
        pytest.skip("needs the frontend")
    server.post("/settings", {"Comfy.TutorialCompleted": True})
    page = browser.new_page(
        viewport={"width": 1600, "height": 1000}, permissions=["clipboard-read", "clipboard-write"]
    )
    page.set_default_timeout(120_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error.stack or ""))
    page.route(lambda url: urlparse(url).hostname != "127.0.0.1", lambda route: route.abort())
    page.goto(server.url)
    page.wait_for_function(
        "window.app?.extensionManager?.workflow.activeWorkflow && !app.extensionManager.spinner"
    )
    page.click(PANEL_TAB)
    yield page
    page.close()
    assert [error for error in errors if "/extensions/" in error] == []


def expect(locator):
    return importlib.import_module("playwright.sync_api").expect(locator)


def click(page, name):
    page.locator(".pq-compare").get_by_role("button", name=name, exact=True).click()


@pytest.mark.parametrize("is_vue", [False, True], ids=["canvas", "Nodes 2.0"])
def test_one_click_compares_a_stock_blueprint_and_equal_runs_are_called_the_same(
    page, server, comfy_path, models, is_vue
):
    set_setting(page, "Comfy.VueNodes.Enabled", is_vue)
    blueprint = blueprints(comfy_path)["Text to Image (Z-Image-Turbo)"]
    small = {
        "z_image_turbo_bf16.safetensors": models.model("flux_tiny"),
        "qwen_3_4b.safetensors": models.model("clip_l"),
        "ae.safetensors": models.model("vae_flux"),
        1024: 32,
        8: 1,
    }
    load(page, blueprint, small)
    before, view = page.evaluate(PROMPT), page.locator(".pq-compare")

    click(page, "Compare with stock")
    expect(view).to_contain_text("PagedQuant (1 of 2)")
    state = finished(server)
    stock, ours = state["sides"]
    expect(view.locator(".pq-callout")).to_contain_text(ours["verdict"])
    expect(view.locator("img")).to_have_count(2)
    assert view.locator("img").evaluate_all("all => all.map((image) => image.naturalWidth)") == [32, 32]
    assert np.array_equal(*(Image.open(media(server, state, side)) for side in (0, 1)))
    expect(view.locator(".pq-compare-distance")).to_have_text("The same picture, pixel for pixel.")
    cells = view.get_by_role("row", name="Next run").get_by_role("cell").all_inner_texts()
    shown = [float(number) / (1000 if unit == "ms" else 1) for number, unit in map(str.split, cells)]
    assert shown == pytest.approx([stock["next"]["seconds"], ours["next"]["seconds"]], abs=0.006)
    assert set(view.get_by_role("rowheader").all_inner_texts()) >= {
        "First run",
        "Text",
        "Sampling",
        "Peak RAM",
    }
    expect(view.get_by_role("rowheader", name="Sampling").first).to_have_css("padding-left", "10px")
    assert page.evaluate(PROMPT) == before and page.evaluate("app.nodeOutputs") == {}

    view.get_by_text("For a bug report").click()
    click(page, "Copy the report")
    assert page.evaluate("navigator.clipboard.readText()").splitlines() == state["report"].splitlines()
    click(page, "fast matmul")
    expect(view.get_by_role("button", name="Cancel")).to_be_visible()
    finished(server)
    expect(view.get_by_label("Settings", exact=True)).to_have_value("PagedQuant, fast matmul")
    click(page, "Close")
    expect(view.locator("img")).to_have_count(0)


def test_the_panel_asks_before_paid_nodes_and_plays_both_clips_under_the_slider(page, server, models):
    graph, picture = painting(models)
    frames = graph.add("RepeatImageBatch", image=graph.add("ProbePaid", image=picture), amount=4)
    graph.add("CreateVideo", images=graph.add("ProbeChance", image=frames), fps=8.0)
    page.evaluate("prompt => app.loadApiJson(prompt, 'paid')", graph.nodes)
    before, view = server.get(ROUTE), page.locator(".pq-compare")
    click(page, "Compare with stock")
    expect(view.locator(".pq-compare-consent")).to_contain_text("may cost money")
    click(page, "Do not run")
    assert server.get(ROUTE) == before
    click(page, "Compare with stock")
    click(page, "Run them anyway")
    expect(view.get_by_role("button", name="Cancel")).to_be_visible()
    state = finished(server)

    click(page, "Enlarge")
    view.get_by_label("Frame", exact=True).fill("1")
    expect(view.locator("dialog")).to_contain_text("2 of 4")
    stage = view.locator(".pq-compare-stage")
    stage.evaluate("stage => (stage.style.imageRendering = 'pixelated')")
    side = stage.bounding_box()["width"]
    stage.click(position={"x": side / 4, "y": side / 2})
    screen = Image.open(io.BytesIO(stage.screenshot())).convert("RGB").resize((32, 32), Image.NEAREST)
    left, right = (np.asarray(Image.open(media(server, state, each, 0, 1))) for each in (0, 1))
    assert np.array_equal(screen, np.concatenate([left[:, :8], right[:, 8:]], axis=1))

    click(page, "Play")
    page.wait_for_function(
        "[...document.querySelectorAll('.pq-compare img')].every(({ src }) => src.endsWith('/3'))"
    )
    page.keyboard.press("Escape")
    expect(view.locator("dialog")).to_be_hidden()
    expect(stage).to_be_visible()


@pytest.mark.parametrize(("palette", "blue"), [("light", "rgb(36, 112, 219)"), ("dark", "rgb(76, 154, 255)")])
def test_the_colours_follow_the_frontends_palette(page, palette, blue):
    set_setting(page, "Comfy.ColorPalette", palette)
    expect(page.locator(".pq-compare")).to_have_css("accent-color", blue)
