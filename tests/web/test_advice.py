import pytest

from paged_quant.nodes.advice import advise, advise_run
from paged_quant.tests.web.samples import GIB, NOW, model, step

FILL = step(index=0, seconds=4, stall=3.8, disk=8 * GIB)
HIDDEN = step(stall=0.004, ram=4 * GIB)
WAITING = step(stall=0.08, ram=4 * GIB)
READING = step(stall=0.05, ram=8 * GIB, disk=2 * GIB, uncached=GIB)
FALLBACK = {"fallback_layers": 12, "fallback_reason": "NVRTC is missing."}


@pytest.mark.parametrize(
    ("entry", "limit", "words"),
    [
        (model(), "unknown", "queue a prompt"),
        (model(owner="comfy"), "unknown", "keeps no timings"),
        (
            model(steps=[WAITING]),
            "link",
            "40% of a step waits for 4.0 GiB from RAM; about 1.6 GiB more free VRAM",
        ),
        (model(steps=[WAITING], cap_pages=24), "link", "1.6 GiB more in watermark_gb"),
        (model(steps=[WAITING], cap_pages=30), "link", "more free VRAM"),
        (model(steps=[step(stall=0.1, ram=2 * GIB, disk=GIB)]), "disk", "1.0 GiB from RAM that is not"),
        (model(steps=[READING], disk_bytes_per_second=2 * GIB), "disk", "1.0 GiB from disk, at 2.0 GiB/s"),
        (model(steps=[READING]), "disk", "about 256.0 MiB more free RAM, or more free VRAM, would remove"),
        (model(steps=[step(seconds=0, ram=GIB)]), "unknown", "cannot time"),
        (model(steps=[FILL, HIDDEN]), "nothing", "4.0 GiB and waits 2%"),
        # A first step that compiles kernels waits for a smaller share of its time than the next.
        (model(steps=[{**FILL, "stall_seconds": 0.8}, WAITING]), "link", "40% of a step"),
        (model(steps=[{**FILL, "stall_seconds": 0.2}, WAITING]), "link", "40% of a step"),
        (model(steps=[{**FILL, "index": 8, "stall_seconds": 0.2}, WAITING]), "link", "40% of a step"),
        (model(steps=[FILL], resident=40), "nothing", "no weight is streamed"),
        (model(steps=[FILL]), "unknown", "first step"),
        (model(steps=[step(seconds=0)]), "nothing", "Nothing"),
        (model(steps=[HIDDEN], **FALLBACK), "kernel", "12 layers run in plain torch (NVRTC is missing)"),
        (model(steps=[WAITING], **FALLBACK), "link", "link"),
    ],
)
def test_names_the_limit_and_the_remedy(entry, limit, words):
    advice = advise(entry)
    assert advice["limit"] == limit
    assert words in advice["text"] and entry["name"] in advice["text"]


def test_the_run_is_judged_by_the_model_that_ran_last():
    earlier, later = model(steps=[{**FILL, "time": NOW - 9}]), model(steps=[WAITING])
    assert advise_run([later, earlier, model(owner="comfy")])["limit"] == "link"
    assert advise_run([])["limit"] == "unknown"


def test_only_the_last_run_in_this_prompt_is_judged():
    resident = [step(index, time=NOW - 9 + index) for index in range(4)]
    entry = model(resident=0, steps=[*resident, WAITING], title="flux (diffusion model)")
    for starts in ([NOW - 1], [NOW - 10, NOW - 1], [NOW - 1, NOW + 5]):
        assert "limits this run of flux (diffusion model): 40%" in advise_run([entry], starts)["text"]
    for starts in ([], [NOW + 5]):
        assert advise_run([entry], starts)["text"] == "No paged model has run a step in this prompt."
        assert advise(entry, starts)["limit"] == "unknown"
