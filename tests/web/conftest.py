"""COMFYUI_ARGS adds to the server's command line, as in COMFYUI_ARGS="--front-end-root FOLDER"."""

import importlib
import itertools
import os
import shlex
import shutil
from pathlib import Path
from urllib.parse import urlparse

import pytest

from paged_quant.tests.web.driving import PANEL_TAB, close_toasts, set_setting

# Without these Chromium calls home at every start.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        pytest.skip("needs Chromium: put it on PATH or set CHROMIUM")
    with playwright.sync_playwright() as driver:
        playwright.expect.set_options(timeout=30_000)
        chromium = driver.chromium.launch(executable_path=executable, args=QUIET)
        yield chromium
        chromium.close()


@pytest.fixture(scope="session")
def harness():
    pytest.importorskip("aiohttp")
    return importlib.import_module("paged_quant.harness")


@pytest.fixture(scope="session")
def models(harness, comfy_path, tmp_path_factory):
    return harness.ModelFolder(comfy_path, tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def cpu_server(harness, comfy_path, models, tmp_path_factory):
    base = tmp_path_factory.mktemp("server")
    # Small pages, so that a 10 MB model has a grid to look at.
    env = {"PAGED_QUANT_PAGE_SIZE": "65536"}
    args = shlex.split(os.environ.get("COMFYUI_ARGS", ""))
    server = harness.Server(comfy_path, base, models.root, cpu=True, args=args, env=env)
    for nodes in (Path(__file__).with_name("probes.py"), Path(__file__).parents[1] / "cpu_savings.py"):
        shutil.copy(nodes, base / "custom_nodes")
    with server:
        yield server


@pytest.fixture
def server(cpu_server):
    """A real ComfyUI on the CPU with nothing loaded, and the switch off."""
    cpu_server.free()
    yield cpu_server
    cpu_server.post("/paged_quant/switch", {"take_over": False, "matmul": "auto", "attention": "auto"})


@pytest.fixture(scope="session")
def small_files(harness, models):
    """A small file for each one that the examples name. Only those of the Flux examples are run."""
    model, float_model = models.model("flux_tiny", "fp8"), models.model("flux_tiny")
    encoder, vae = models.model("clip_l", "fp8"), models.model("vae_flux")
    lora = harness.write_adapter(models, "flux_tiny")
    return {
        "flux1-dev-fp8.safetensors": model,
        "flux1-dev.safetensors": float_model,
        "diffusion_models/flux1-dev.safetensors": f"diffusion_models/{float_model}",
        "wan2.2_t2v_high_noise_14B_fp8_scaled.safetensors": model,
        "wan2.2_t2v_low_noise_14B_fp8_scaled.safetensors": model,
        "z_image_turbo_bf16.safetensors": model,
        "krea2_turbo_fp8_scaled.safetensors": model,
        "minimax_h3_fl2va_pruned_int8_convrot.safetensors": model,
        "qwen_3_4b.safetensors": encoder,
        "qwen3vl_4b_fp8_scaled.safetensors": encoder,
        "qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors": encoder,
        "qwen_image_vae.safetensors": vae,
        "minimax_h3_video_vae_fp16.safetensors": vae,
        "minimax_h3_audio_vae_fp32.safetensors": vae,
        "clip_l.safetensors": encoder,
        "t5xxl_fp8_e4m3fn_scaled.safetensors": "none",
        "umt5_xxl_fp8_e4m3fn_scaled.safetensors": encoder,
        "ae.safetensors": vae,
        "wan_2.1_vae.safetensors": vae,
        "style_lora.safetensors": lora,
        "detail_lora.safetensors": lora,
    }


@pytest.fixture(scope="module")
def frontend(browser, cpu_server):
    pytest.importorskip("comfyui_frontend_package", reason="needs the frontend")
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


@pytest.fixture
def panel(page, server):
    """The open panel, which shows this test's server and not what the last test left on the screen."""
    # A poll starts only when the one before it has been shown.
    polls = itertools.count(1)
    with page.expect_request(lambda request: "/paged_quant/stats" in request.url and next(polls) == 2):
        page.click(PANEL_TAB)
    panel = page.locator(".pq-panel")
    yield panel
    close_toasts(page)
    if panel.count():
        page.click(PANEL_TAB)


@pytest.fixture(params=[False, True], ids=["canvas", "Nodes 2.0"])
def vue_nodes(page, request):
    set_setting(page, "Comfy.VueNodes.Enabled", request.param)
    yield request.param
    set_setting(page, "Comfy.VueNodes.Enabled", False)
