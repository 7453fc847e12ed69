"""The panel's rendering, in a real browser with no ComfyUI: the test answers its requests."""

import io
import itertools
import re
from pathlib import Path
from urllib.parse import urlparse

import pytest

from paged_quant.nodes.advice import advise, advise_run
from paged_quant.nodes.host.options import ATTENTION_MODES
from paged_quant.quant import MATMUL_MODES
from paged_quant.tests.web.samples import (
    BLOCKS,
    CARD,
    GIB,
    MIB,
    NOW,
    SWITCH,
    attention_row,
    layer,
    model,
    step,
)

expect = pytest.importorskip("playwright.sync_api").expect
Image = pytest.importorskip("PIL.Image")

HERE = Path(__file__).parent
WEB = HERE.parents[1] / "web"
ORIGIN = "http://127.0.0.1"  # every request is intercepted, so nothing connects to it


class Bench:
    """A page that holds the panel, and the answers that it gets."""

    def __init__(self, page):
        self.page = page
        self.requests, self.errors = [], []
        self.models, self.layers, self.changes = [], [], {}
        self.online = True
        self.switch = dict(SWITCH)
        self.layout = 1
        self.command_answer = (200, {"status": "done"})
        page.on("pageerror", self.errors.append)
        page.route("**/*", self._answer)

    def open(self, *models):
        self.models = list(models)
        self.page.goto(f"{ORIGIN}/")
        expect(self.page.locator(".pq-status")).not_to_have_text("Connecting")
        return self.page

    def count(self, path):
        return sum(url.endswith(path) for _, url in self.requests)

    def polls(self, count):
        for _ in range(count):
            self.page.wait_for_event("requestfinished", lambda request: request.url.endswith("/stats"))

    def _answer(self, route):
        self.requests.append((route.request.method, route.request.url))
        path = urlparse(route.request.url).path
        if not path.startswith("/paged_quant/"):
            route.fulfill(path=HERE / "panel.html" if path == "/" else WEB / path[1:])
        elif not self.online:
            route.abort()
        elif path.endswith("/stats"):
            route.fulfill(json=self._snapshot())
        elif "/layers/" in path:
            route.fulfill(json={"layers": self.layers, "layout": self.layout})
        elif path.endswith("/switch") and self.command_answer[0] == 200:
            self.switch |= route.request.post_data_json
            route.fulfill(json=self.switch)
        else:
            route.fulfill(status=self.command_answer[0], json=self.command_answer[1])

    def _snapshot(self):
        return {
            "schema": 1,
            "time": NOW,
            "advice": advise_run(self.models),
            "devices": [CARD],
            "models": [{**entry, "advice": advise(entry, self.models)} for entry in self.models],
            "unpaged_models": [],
            "switch": self.switch,
            **self.changes,
        }


@pytest.fixture
def bench(browser):
    page = browser.new_page(viewport={"width": 380, "height": 900})
    bench = Bench(page)
    yield bench
    page.unroute_all(behavior="ignoreErrors")
    page.close()
    assert bench.errors == []
    assert [url for _, url in bench.requests if not url.startswith(f"{ORIGIN}/")] == []


def cells(page):
    return page.locator(".pq-grid > i")


def mixed_model(**changes):
    return {**model(pages=6, resident=4, floor_pages=1), "pages": [1, 3, 1, 0, 0, 0], **changes}


def test_grid_shows_each_state_the_watermark_and_the_floor(bench):
    page = bench.open(mixed_model())
    states = ["resident pq-floor", "pinned", "resident", "absent", "streamed pq-watermark", "streamed"]
    expect(cells(page)).to_have_class([f"pq-page pq-{state}" for state in states])
    expect(page.locator(".pq-marks li")).to_have_text(["Watermark128 MiB (automatic)", "Floor32 MiB"])

    bench.models = [mixed_model(pages=[0] * 6, loaded=False)]
    expect(page.locator(".pq-grid .pq-absent")).to_have_count(6)


def test_streamed_pages_show_their_tier_and_the_disk_its_rate(bench):
    page = bench.open(model(pages=4, resident=1, page_tiers=[0, 2, 1, 0], disk_bytes_per_second=1.5 * GIB))
    states = ["resident", "streamed pq-watermark", "cached", "disk"]
    expect(cells(page)).to_have_class([f"pq-page pq-{state}" for state in states])
    expect(page.locator(".pq-marks li").last).to_have_text("Disk1.5 GiB/s")


def test_ram_stands_beside_a_card_but_not_beside_itself(bench):
    parts = {"locked_bytes": 12 * GIB, "other_bytes": 6 * GIB, "free_bytes": 14 * GIB}
    bench.changes = {"ram": {"total_bytes": 32 * GIB, **parts}}
    page = bench.open(model())
    expect(page.locator(".pq-ram .pq-number")).to_have_text(
        ["18 of 32 GiB used", "12 GiB", "6 GiB", "14 GiB"]
    )
    bench.changes["devices"] = [{**CARD, "device": "cpu"}]
    expect(page.locator(".pq-ram")).to_have_count(0)


def test_card_bar_is_split_in_proportion(bench):
    page = bench.open(model())
    expect(page.locator(".pq-parts .pq-number")).to_have_text(
        ["4 GiB", "512 MiB", "2 GiB", "1 GiB", "512 MiB"]
    )
    bench.polls(2)
    widths = [part.bounding_box()["width"] for part in page.locator(".pq-bar > i").all()]
    assert [8 * width / sum(widths) for width in widths] == pytest.approx([4, 0.5, 2, 1, 0.5], abs=0.06)


def test_history_lists_steps_and_evictions_under_the_advice(bench):
    steps = [step(index, seconds=0.5, stall=0.25, ram=3 * GIB) for index in range(50)]
    eviction = {"time": NOW - 130, "bytes": 64 * MIB, "cause": "another program"}
    page = bench.open(model(steps=steps, evictions=2, recent_evictions=[eviction]))
    expect(page.locator(".pq-callout strong")).to_have_text(
        "The link to the card limits this run of flux-fp8.safetensors:"
    )
    expect(page.locator(".pq-chart > div")).to_have_count(32)
    expect(page.locator("tbody tr").first.locator("td")).to_have_text(
        ["49", "500 ms", "250 ms", "3 GiB", "0"]
    )
    expect(page.locator(".pq-evictions li span")).to_have_text(["64 MiB", "another program", "2 min ago"])


def test_pointer_and_keys_name_the_layers_of_a_page(bench):
    bench.layers = [layer("first", 0, 2), layer("second", 2, 0.5), layer("third", 2.5, 1)]
    page = bench.open(model())
    names = page.locator(".pq-tip .pq-layer")
    assert bench.count("/layers/1") == 0

    cells(page).nth(2).hover()
    expect(names).to_have_text(["second", "third"])
    expect(page.locator(".pq-tip")).to_contain_text("nvfp4 · native decode · 16 MiB")
    page.mouse.move(0, 0)
    expect(page.locator(".pq-tip")).to_be_hidden()
    page.locator(".pq-grid").focus()
    page.keyboard.press("ArrowRight")
    expect(names).to_have_text(["first"])
    assert bench.count("/layers/1") == 1

    bench.layers, bench.layout, bench.models = [layer("moved", 0, 2)], 3, [model(layout=2)]
    expect(page.locator(".pq-tip")).to_contain_text("have moved since")
    bench.models = [model(layout=3)]
    expect(names).to_have_text(["moved"])


def test_names_stay_text(bench):
    name = '<b class="markup">bold</b> & "quoted"'
    bench.layers = [layer(name, 0, 1)]
    bench.changes = {"unpaged_models": [{"title": name, "device": "cpu", "loaded_bytes": MIB}]}
    eviction = {"time": NOW, "bytes": MIB, "cause": name}
    slow = {"steps": [step()], "fallback_layers": 50, "fallback_reason": name}
    page = bench.open(model(name=name, recent_evictions=[eviction], **slow))
    cells(page).first.hover()
    for place in (".pq-model h3", ".pq-layer", ".pq-evictions", ".pq-callout", ".pq-unpaged"):
        expect(page.locator(place)).to_contain_text(name)
    assert page.locator(".markup").count() == 0


@pytest.mark.parametrize(
    ("button", "answer", "notice"),
    [
        ("Release", (200, {"status": "done"}), "Released."),
        ("Prioritize", (202, {"status": "queued"}), "Queued"),
        ("Release", (404, {"error": "No loaded model has id 7."}), "No loaded model has id 7."),
    ],
)
def test_buttons_post_and_report_the_answer(bench, button, answer, notice):
    bench.command_answer = answer
    page = bench.open(model(id=7))
    page.get_by_role("button", name=button).click()
    expect(page.locator(".pq-notice")).to_contain_text(notice)
    posts = [url for method, url in bench.requests if method == "POST"]
    assert posts == [f"{ORIGIN}/paged_quant/{button.lower()}/7"]


def test_doctors_report_is_shown_as_text_and_outlives_a_refusal_which_goes(bench):
    report = f"Device\n  FAILED            <b>模型</b>\n{' ' * 20}and more\nResult\n  Failed: Device.\n"
    bench.command_answer = (200, {"report": report, "passed": False, "summary": "Failed: Device."})
    bench.page.clock.install()
    doctor = bench.open().locator(".pq-doctor")
    doctor.get_by_role("button").click()
    expect(doctor.locator(".pq-problem:visible")).to_have_text("Failed: Device.")
    with bench.page.expect_download() as saved:
        doctor.get_by_role("link").click()
    assert Path(saved.value.path()).read_text(encoding="utf-8") == report

    bench.command_answer = (409, {"error": "Doctor is running already."})
    doctor.get_by_role("button").click()
    expect(doctor.get_by_role("alert")).to_have_text("Doctor is running already.")
    expect(doctor.locator(".pq-report > *")).to_have_text(["Device", "FAILED", "<b>模型</b> and more"])
    bench.page.clock.fast_forward(11_000)
    expect(doctor).not_to_contain_text("already")


def test_a_failure_takes_the_verdicts_place_which_outlives_the_models(bench):
    bench.changes = {"advice": {"limit": "link", "text": "It was slow."}}
    callout = bench.open().locator(".pq-callout:visible p")
    expect(callout).to_have_text("It was slow.")
    bench.changes["failure"] = {"node": "Loader (node 1)", "text": "b.gguf: it is cut off."}
    expect(callout).to_have_text("The last prompt failed in Loader (node 1): b.gguf: it is cut off.")


def test_the_matmul_in_effect_is_shown_and_the_menus_explain_each_value(bench):
    bench.switch |= {"take_over": True, "loaders": [], "has_own_loaders": True}
    page = bench.open(model(matmul="exact"))
    expect(page.locator(".pq-model header")).to_contain_text("matmul exact")
    for name, values in (("matmul", MATMUL_MODES), ("attention", ATTENTION_MODES)):
        options = page.get_by_role("combobox", name=name).locator("option")
        expect(options).to_have_text([re.compile(f"^{value}: .") for value in values])
    expect(page.locator(".pq-left li")).to_have_text([re.compile("own loaders: they follow their inputs")])


def test_a_queued_command_is_shown_for_as_long_as_it_waits(bench):
    command = {"action": "release", "status": "queued", "error": None}
    bench.page.clock.install()
    page = bench.open(model(command=command))
    page.clock.fast_forward(60_000)
    expect(page.locator(".pq-notice")).to_contain_text("Release: Queued")
    bench.models = [model(command={**command, "status": "done"})]
    expect(page.locator(".pq-notice")).to_have_text("Released.")


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"resident": 0, "loaded": False, "cap_pages": 64}, "2 GiB (your cap)"),
        ({"resident": 0, "loaded": False}, "automatic"),
        ({"cap_pages": 24}, "768 MiB (your cap)"),
        ({"cap_pages": 32}, "768 MiB (your cap is 1 GiB)"),
        ({"resident": 40, "cap_pages": 64}, "above the last page (your cap is 2 GiB)"),
    ],
)
def test_the_cap_is_shown_wherever_the_watermark_is(bench, changes, text):
    expect(bench.open(model(**changes)).locator(".pq-marks li")).to_have_text([f"Watermark{text}"])


def test_models_show_their_titles_and_their_order(bench):
    page = bench.open(model(title="one", place=2), model(id=2, title="two", place=1))
    expect(page.locator(".pq-model header")).to_have_text(
        [re.compile("^one.*2nd in"), re.compile("^two.*1st in")]
    )


def test_blocks_say_which_are_fused_and_why_not(bench):
    page = bench.open(model(blocks=BLOCKS), model(id=2, blocks=[]), model(id=3))
    expect(page.locator(".pq-blocks:visible :is(p, li)")).to_have_text(
        [
            "22 of 23 blocks fused",
            "Fused: double_blocks.0-18, single_blocks.0-2",
            "Fused up to and after sort in NAG's attend: single_blocks.0-2",
            "Not fused: single_blocks.3 (another pack has replaced or skipped it)",
        ]
    )


def test_attention_names_each_kernel_its_error_and_why_a_layer_is_exact(bench):
    layers = [
        attention_row("b.0-3.cross", 4, "ComfyUI's pytorch", "it is short"),
        attention_row("b.0-1.self", 2, "int8 mma", first=0.012, second=0.016),
        attention_row("b.2.self", 1, "cuDNN", "it failed", third=0.07),
        attention_row("b.3.self", 1, "int8 mma", fourth=0.011),
    ]
    whole = [attention_row("all layers", None, "ComfyUI's choice", "a flag") | {"advice": "Drop the flag."}]
    page = bench.open(model(attention=layers), model(id=2, attention=whole), model(id=3))
    expect(page.locator(".pq-attention:visible :is(p, li)")).to_have_text(
        [
            "Attention: int8 in 3 layers",
            "int8 mma: b.0-1.self, b.3.self (error up to 1.6%, worst head 3.2%, worst row 4.8%)",
            "ComfyUI's pytorch: b.0-3.cross (it is short)",
            "cuDNN: b.2.self (it failed: error 7.0%, worst head 14.0%, worst row 21.0%)",
            "Attention: ComfyUI's choice (a flag)",
            "Drop the flag.",
        ]
    )
    expect(page.get_by_text("b.0-1.self", exact=True)).to_have_attribute("title", "first: 1.2%\nsecond: 1.6%")


def test_the_advice_on_attention_has_a_button_where_the_switch_loaded_the_model(bench):
    whole = [attention_row("all layers", None, "ComfyUI's choice", "a flag") | {"advice": "Drop the flag."}]
    bench.switch |= {"take_over": True, "loaders": [], "has_own_loaders": True}
    page = bench.open(model(attention=whole))
    button = page.get_by_role("button", name="Set attention to int8")
    expect(page.get_by_text("Drop the flag.")).to_be_visible()
    expect(button).to_have_count(0)
    bench.switch |= {
        "loaders": [{"node": "1", "loader": "UNETLoader", "reason": None}],
        "has_own_loaders": False,
    }
    button.click()
    expect(page.get_by_role("combobox", name="attention")).to_have_value("int8")
    expect(button).to_have_count(0)
    assert bench.switch["attention"] == "int8"


def test_sparse_layers_show_their_density_or_why_there_are_none(bench):
    dense = attention_row("b.0-1", 2, "int8 mma", first=0.012, second=0.016)
    sparse = attention_row("b.0-1", 2, "sparse mma", first=0.11, second=0.27)
    sparse |= {"density": 0.14, "layer_densities": {"first": 0.12, "second": 0.14}}
    page = bench.open(
        model(attention=[dense, sparse]), model(id=2, attention=[dense | {"why_dense": "short"}])
    )
    in_int8 = "int8 mma: b.0-1 (error up to 1.6%, worst head 3.2%, worst row 4.8%)"
    expect(page.locator(".pq-attention:visible :is(p, li)")).to_have_text(
        [
            "Attention: sparse in 2 layers, int8 in 2 layers",
            "sparse mma: b.0-1 (density up to 14.0%, error up to 27.0%, worst head 54.0%, worst row 81.0%)",
            in_int8,
            "Attention: int8 in 2 layers",
            in_int8,
            "No layer is sparse: short.",
        ]
    )
    figures = "first: density 12.0%, error 11.0%\nsecond: density 14.0%, error 27.0%"
    expect(page.get_by_text("b.0-1", exact=True).first).to_have_attribute("title", figures)


def test_layers_that_erred_too_much_in_int8_are_named(bench):
    failed = [{"name": name, "kernel": "native decode", "ratio": 3.456} for name in ("b.0.up", "b.1.up")]
    reports = {"kept": 38, "ratio": 1.123, "failed": failed}, {"kept": 1, "ratio": 1.0, "failed": []}, None
    page = bench.open(*(model(id=number, rewrites=each) for number, each in enumerate(reports)))
    expect(page.locator(".pq-rewrites:visible :is(p, li)")).to_have_text(
        [
            "Matmuls: int8 in 38 of 40 checked layers (up to 1.12x stock's error)",
            "On a slower route: b.0.up, b.1.up (erred too much in int8)",
            "Matmuls: int8 in 1 of 1 checked layer (up to 1.00x stock's error)",
        ]
    )
    expect(page.get_by_text("b.1.up", exact=True)).to_have_attribute(
        "title", "3.46x stock's error in int8. It runs on native decode."
    )


def test_the_empty_panel_offers_the_switch_which_shows_the_servers_state(bench):
    page = bench.open()
    toggle, offer = page.get_by_role("switch"), page.locator(".pq-empty button")
    offer.click()
    expect(toggle).to_be_checked()
    expect(offer).to_be_hidden()
    with page.expect_response("**/switch"):
        page.get_by_role("combobox", name="matmul").select_option("fast")
    assert bench.switch == SWITCH | {"take_over": True, "matmul": "fast"}

    bench.command_answer = (500, {"error": "The disk is full."})
    toggle.click()
    expect(page.get_by_role("alert")).to_have_text("The disk is full.")
    expect(toggle).to_be_checked()
    bench.switch["take_over"] = False
    expect(offer).to_be_visible()


def test_the_panel_says_why_a_loader_was_left_alone(bench):
    loaders = [
        {"node": "5:2", "loader": "A", "reason": "it is odd"},
        {"node": "3", "loader": "B", "reason": None},
    ]
    declined = [{"name": "x.pth", "loader": "B", "reason": "this is a pickle"}]
    bench.switch |= {"take_over": True, "loaders": loaders, "declined": declined}
    expect(bench.open().locator(".pq-left li")).to_have_text(
        ["A (node 5:2) is not taken over: it is odd.", "x.pth is left to B: this is a pickle."]
    )


def test_empty_and_disconnected_states_say_what_to_do_and_recover(bench):
    page = bench.open()
    expect(page.locator(".pq-empty")).to_contain_text("Load Quantized Model")

    bench.online = False
    expect(page.locator(".pq-status")).to_have_text("Disconnected")
    expect(page.locator(".pq-callout")).to_contain_text("Is it still running?")

    bench.online, bench.models = True, [model()]
    expect(cells(page)).to_have_count(40)
    expect(page.locator(".pq-status")).to_have_text("Live")
    expect(page.locator(".pq-empty")).to_be_hidden()

    bench.changes = {"schema": 2}
    expect(page.locator(".pq-callout")).to_contain_text("Reload this page.")


@pytest.mark.parametrize(
    "hide",
    [
        "hidden => { document.body.hidden = hidden; }",
        """value => {
            Object.defineProperty(document, 'hidden', { value, configurable: true });
            document.dispatchEvent(new Event('visibilitychange'));
        }""",
    ],
    ids=["tab closed", "window in the background"],
)
def test_asks_for_nothing_while_hidden(bench, hide):
    page = bench.open(model())
    page.evaluate(hide, True)
    page.wait_for_timeout(700)
    before = len(bench.requests)
    page.wait_for_timeout(1600)
    assert len(bench.requests) == before

    bench.models = [model(pages=50)]
    page.evaluate(hide, False)
    expect(cells(page)).to_have_count(50)


def test_with_3000_pages_a_poll_touches_only_the_cells_that_changed(bench):
    page = bench.open(model(pages=3000, resident=1000, watermark_pages=3000))
    expect(cells(page)).to_have_count(3000)
    grid = page.locator(".pq-grid")
    assert grid.bounding_box()["height"] < 400
    grid.evaluate("""grid => {
        window.changes = 0;
        new MutationObserver((records) => (window.changes += records.length))
            .observe(grid, { subtree: true, childList: true, attributeFilter: ["class", "style"] });
    }""")
    bench.models = [model(pages=3000, resident=1007, watermark_pages=3000)]
    expect(grid.locator(".pq-resident")).to_have_count(1007)
    bench.polls(2)
    assert page.evaluate("window.changes") == 7


@pytest.mark.parametrize("dark", [False, True], ids=["light", "dark"])
def test_follows_the_theme_and_states_differ_without_colour(bench, dark):
    page = bench.open(mixed_model(floor_pages=0, watermark_pages=4))
    page.evaluate("dark => document.body.classList.toggle('dark-theme', dark)", dark)

    def grey(locator):
        return Image.open(io.BytesIO(locator.screenshot())).convert("L")

    background = grey(page.locator(".pq-panel")).getpixel((2, 2))
    assert (background < 128) == dark

    def shape(index):
        """Where a cell has ink, whatever its colour."""
        pixels = grey(cells(page).nth(index)).resize((16, 16)).tobytes()
        return [abs(pixel - background) > 50 for pixel in pixels]

    for one, other in itertools.combinations([shape(index) for index in (2, 1, 5, 3)], 2):
        assert sum(a != b for a, b in zip(one, other, strict=True)) >= 25
