import pytest

from paged_quant.nodes.advice import advise, advise_run
from paged_quant.runtime.fusing.payoff import TOO_SMALL
from paged_quant.tests.web.samples import BLOCKS, GIB, model, step

FILL = step(index=0, seconds=4, stall=3.8, disk=8 * GIB)
HIDDEN = step(stall=0.004, ram=4 * GIB)
WAITING = step(stall=0.08, ram=4 * GIB)
READING = step(stall=0.05, ram=8 * GIB, disk=2 * GIB, uncached=GIB)
FALLBACK = {"fallback_layers": 12, "fallback_reason": "NVRTC is missing."}
CAPPED = {"pages": 200, "cap_pages": 24, "watermark_node": "Limit (node 5)"}
UNFUSED = [{**group, "fused": False, "reason": "another pack has changed it"} for group in BLOCKS]


def holder(setting, priority):
    return [
        {"name": "t5", "bytes": 3 * GIB, "setting": setting, "priority": priority, "node": "Its (node 9)"}
    ]


@pytest.mark.parametrize(
    ("entry", "limit", "words"),
    [
        (model(), "unknown", "queue a prompt"),
        (model(owner="comfy"), "unknown", "keeps no timings"),
        (
            model(steps=[WAITING]),
            "link",
            "40% of a step waits for 4.0 GiB from RAM. It needs about 2.2 GiB more V",
        ),
        (model(steps=[WAITING], device="cpu"), "link", "4.0 GiB more RAM"),
        (model(steps=[WAITING], node="KSampler (node 3)"), "link", "safetensors in KSampler (node 3): 40%"),
        (model(steps=[WAITING], **CAPPED), "link", "Raise watermark_gb to 3 on Limit (node 5)."),
        (model(steps=[WAITING], **CAPPED, free_bytes=GIB), "link", "(node 5), and free 1.2 GiB of VRAM."),
        (model(steps=[WAITING], cap_pages=30), "link", "more VRAM"),
        (model(steps=[WAITING], holders=holder("keep_gb", "low")), "link", "keep_gb to 0 on Its (node 9)"),
        (model(steps=[WAITING], holders=holder("priority", "high")), "link", "to normal on Its (node 9)"),
        (
            model(steps=[WAITING], holders=holder("priority", "normal"), watermark_node="Own (node 5)"),
            "link",
            "t5 keeps 3.0 GiB: set priority to normal on Own (node 5)",
        ),
        (model(steps=[step(stall=0.1, ram=2 * GIB, disk=GIB)]), "disk", "1.0 GiB from RAM that is not"),
        (model(steps=[READING], disk_bytes_per_second=2 * GIB), "disk", "1.0 GiB from disk, at 2.0 GiB/s"),
        (model(steps=[READING]), "disk", "1.0 GiB more free RAM, or a smaller format, would help too"),
        (model(steps=[READING], pages=88, page_tiers=[0] * 88), "disk", "2.0 GiB more free RAM"),
        (model(steps=[{**READING, "index": 0}], resident=0), "unknown", "first step"),
        (model(steps=[step(seconds=0, ram=GIB)]), "unknown", "cannot time"),
        (model(steps=[FILL, HIDDEN]), "nothing", "4.0 GiB and waits 2%"),
        # A first step that compiles kernels waits for a smaller share of its time than the next.
        (model(steps=[{**FILL, "stall_seconds": 0.8}, WAITING]), "link", "40% of a step"),
        (model(steps=[{**FILL, "index": 8, "stall_seconds": 0.2}, WAITING]), "link", "40% of a step"),
        (model(steps=[FILL], resident=40), "nothing", "no weight is streamed"),
        (model(steps=[FILL]), "unknown", "first step"),
        (model(steps=[step(seconds=0)]), "nothing", "Nothing"),
        (
            model(steps=[HIDDEN], **FALLBACK),
            "kernel",
            "12 layers run in plain torch (NVRTC is missing). Run doc",
        ),
        (
            model(steps=[HIDDEN], **FALLBACK, kernels="torch", loader="L (node 1)"),
            "kernel",
            "auto on L (node 1)",
        ),
        (model(steps=[WAITING], **FALLBACK), "link", "link"),
        (
            model(steps=[HIDDEN], blocks=UNFUSED),
            "kernel",
            "23 of 23 are not fused (another pack has changed it)",
        ),
        (model(steps=[HIDDEN], blocks=BLOCKS), "nothing", "Nothing"),
        (model(steps=[HIDDEN], blocks=[{**UNFUSED[0], "reason": TOO_SMALL}]), "nothing", "Nothing"),
        (model(steps=[step(stall=0.022, ram=GIB)], blocks=UNFUSED), "kernel", "Unfused"),
    ],
)
def test_names_the_limit_and_the_remedy(entry, limit, words):
    advice = advise(entry, [entry])
    assert advice["limit"] == limit
    assert words in advice["text"] and entry["name"] in advice["text"]


def test_the_prompt_is_judged_by_the_cause_that_cost_the_most_time():
    def named(*turns):
        first, second = (advise_run(order) for order in (turns, turns[::-1]))
        assert first == second
        return first["limit"], first["text"].partition(" run of ")[2].partition(":")[0]

    fast = model(name="fast", steps=[step()], step_count=20)
    slow = model(name="slow", steps=[WAITING], step_count=20)
    encoder = model(name="encoder", steps=[step(stall=0.19, ram=GIB)])
    assert named(slow, fast) == named(slow, fast, encoder) == ("link", "slow")
    assert named(fast, encoder) == ("link", "encoder")
    assert named({**fast, "step_count": 500}, encoder) == ("nothing", "fast")
    assert named(slow, {**fast, "blocks": UNFUSED, "step_count": 100}) == ("kernel", "fast")
    assert advise_run([])["limit"] == "unknown"


def test_a_model_is_judged_by_its_own_turns():
    idle, ran = model(steps=[WAITING]), model(id=2, steps=[WAITING])
    assert advise(idle, [ran]) == {
        "limit": "unknown",
        "text": f"{idle['name']} has run no step in this prompt.",
    }
